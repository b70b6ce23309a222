"""What the second release added to stored files: it begins a run of each kind, and today's code finishes it."""

import json
import shutil
import subprocess
import sys

import pytest

import polymt as api
from polymt.core.files import checkpoint_folders
from tests.convert.test_families import family  # noqa: F401
from tests.multimodal.conftest import world  # noqa: F401
from tests.release.test_release import SECOND, environment_of
from tests.support import assert_same_training, first_attempts, small_job

LINES = ["3 May 2020", "Germany and France"]
RELEASES_PART = f"""
import json, polymt
from polymt.convert.from_transformers import import_model
from pathlib import Path

jobs, t5 = json.load(open("jobs.json"))
import_model(t5, Path("imported").resolve())
for job in jobs.values():
    polymt.run(job)
found = {{name: polymt.Translator.load(name, device="cpu").translate({LINES}, "de", source="en", beam=2)
         for name in ("imported", "phrases", "lora", "lstm", "conv")}}
json.dump(found, open("translations.json", "w"))
"""
MEDIA_TASKS = dict.fromkeys(["translate", "w2v_bert", "ctc"], 1)
CHANGES = {
    "muon": {"train": {"optimizer": "muon"}, "model": {"dropout": 0.1, "window": 3}},
    "lora": {"train": {"lora": {"rank": 2}}},
    "lstm": {"model": {"architecture": "lstm", "attention": "bahdanau", "dropout": 0.1}},
    "conv": {"model": {"architecture": "conv", "dropout": 0.1}},
    "encoder": {"model": {"decoder_layers": 0}, "stages": {"main": {"tasks": {"span_boundary": 1}}}},
    "t5": {"stages": {"main": {"tasks": {"translate": 1}, "directions": ["en-de"]}}},
    "media": {"train": {"batch_tokens": 60}, "model": {"dropout": 0.1}, "stages": {"main": {"tasks": MEDIA_TASKS}}},
}


@pytest.fixture(scope="session")
def begun(once, toy_recipe, family, world):  # noqa: F811
    def make(folder):
        text = {"files": {"en": "en-de.en", "de": "en-de.de"}, "lines": "1-300"}
        recipe = {"root": str(toy_recipe.parent), "corpora": [text], "tokenizer": {"vocab_size": 500}}
        recipe["valid"] = {"holdout": 10}
        jobs = {name: small_job("", name, **changes) | {"data": recipe} for name, changes in CHANGES.items()}
        for job in jobs.values():
            job["train"] |= {"checkpoint_every": 4, "epsilon": 1e-6}
        jobs["lora"]["model"], jobs["t5"]["model"] = {"init": str(folder / "muon")}, {"init": str(folder / "imported")}
        entries = [
            {"name": "heard", "file": "valid.csv", "audio": {"en": "clip"}, "languages": ["en", "de"]},
            {"name": "seen", "file": "valid.csv", "image": "photo", "languages": ["en"]},
        ]
        jobs["media"]["data"] = {"root": str(world), "corpora": entries, "valid": entries}
        jobs["media"]["data"]["corpora"] = [entry | {"file": "train.csv", "lines": "1-40"} for entry in entries]
        jobs["media"]["data"]["tokenizer"] = {"vocab_size": 500}
        jobs["media"]["model"] |= {"speech": {"layers": 1}, "image": {"init": str(world / "resnet"), "size": 64}}
        jobs["phrases"] = {"run_dir": "phrases", "data": recipe, "stages": {"main": {"kind": "baseline"}}}
        (folder / "jobs.json").write_text(json.dumps([jobs, str(family("t5") / "theirs")]))
        environment = environment_of(SECOND, folder)
        subprocess.run([sys.executable, "-c", RELEASES_PART], cwd=folder, env=environment, check=True)

    return once("second-release", make)


@pytest.mark.parametrize("name", CHANGES)
def test_its_run_finishes_with_the_same_losses(begun, name, tmp_path):
    run = shutil.copytree(begun / name, tmp_path / name)
    shutil.rmtree(checkpoint_folders(run / "main")[-1])
    record = json.loads((run / "main/stage.json").read_text())
    (run / "main/stage.json").write_text(json.dumps(record | {"result": None}))
    api.run(json.loads((begun / "jobs.json").read_text())[0][name], [f"run_dir={run}"])
    assert_same_training(run, begun / name, 1e-4)


def test_its_models_translate_alike(begun):
    for name, expected in json.loads((begun / "translations.json").read_text()).items():
        if name == "phrases":
            assert api.Translator.load(begun / name).translate(LINES, "de", source="en") == expected
        else:
            assert first_attempts(begun / name, LINES, "en", "de", beam=2) == expected, name
