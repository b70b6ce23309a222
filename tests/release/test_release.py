"""What a release began, today's code finishes; and what was written against it still runs."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile

import pytest
import torch

import polymt as api
from polymt.core.config.section import current_defaults
from polymt.core.files import checkpoint_folders
from polymt.core.migrations import ADDED_KEYS
from polymt.pipeline.evaluation.results import saved_scores
from tests.support import ROOT, SMALL_MODEL, assert_same_training, first_attempts, metrics, polymt, saved_as, weights

FIRST, SECOND = "d0f7311", "d789326"

# A user's program, which every version must run.
PROGRAM = """
import inspect, json, sys, typer, polymt
from polymt.cli import app

translator, lines = polymt.Translator.load(sys.argv[1], device="cpu"), ["3 May 2020", "", "Germany and France"]
searches = [{"beam": 1}, {"beam": 3, "length_penalty": 0.5}, {"sample": True, "top_k": 3, "seed": 5}, {"mbr": 3},
            {"no_repeat_ngram": 2}, {"contrast": 0.1, "source": "en"}, {"pivot": "fr", "split": False}]
functions = [polymt.run, polymt.Translator.load, polymt.Translator.translate, polymt.Translator.n_best]
commands = typer.main.get_command(app).commands
answers = {
    "languages": translator.languages,
    "translations": [translator.translate(lines, "de", **search) for search in searches],
    "n_best": [[text for text, _ in best] for best in translator.n_best(lines, "de", 3)],
    "scores": [score for best in translator.n_best(lines, "de", 3) for _, score in best],
    "names": polymt.__all__ + [
        *(f"{f.__name__} {p.name} {p.kind} {p.default!r} {at if p.kind == p.POSITIONAL_OR_KEYWORD else ''}"
          for f in functions for at, p in enumerate(inspect.signature(f).parameters.values())),
        *(f"{name} {flag}" for name, command in commands.items() for p in command.params for flag in p.opts),
    ],
}
"""
# The release runs its job to the end, and then the program.
RELEASES_PART = f"""
import polymt, polymt.cli, sys
polymt.run("job.yaml")
polymt.cli.app(["evaluate", "run", "--test", "en=run/data/test/cldr/en.txt", "de=run/data/test/cldr/de.txt",
                "--beam", "1", "--out", "evaluation"], standalone_mode=False)
{PROGRAM}
json.dump(answers, open("answers.json", "w"))
"""


def environment_of(release, folder):
    """In it, Python imports that release's code."""
    archive = subprocess.run(["git", "archive", release, "polymt"], cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks {release}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as code:
        code.extractall(folder / "code", filter="tar")
    return os.environ | {"PYTHONPATH": str(folder / "code")}


@pytest.fixture(scope="session", params=[FIRST, SECOND])
def released(request, once, toy_recipe):
    """A folder with the release's `run`, `evaluation` and `answers.json`."""

    def make(folder):
        environment = environment_of(request.param, folder)
        search = {"sample": True, "top_k": 2}
        job = {
            "run_dir": "run",
            "data": str(toy_recipe),
            "model": SMALL_MODEL | {"dropout": 0.1},
            "train": {"batch_tokens": 400, "lr": 0.01, "epsilon": 1e-6, "log_every": 1, "keep_checkpoints": 9},
            "stages": {
                "first": {"kind": "train", "tasks": {"translate": 3, "denoise": 1}, "steps": 60},
                "made": {"kind": "backtranslate", "lines": 60, "filter": False, "search": search},
                "early": {"kind": "evaluate", "lines": 5, "directions": ["en-de"]},
                "main": {"kind": "train", "steps": 12, "lr": 0.002, "checkpoint_every": 4, "consistency": 0.25},
                "scores": {"kind": "evaluate", "lines": 10, "directions": ["en-de"]},
                "release": {"kind": "export"},
            },
        }
        saved_as(folder / "job.yaml", job)
        subprocess.run([sys.executable, "-c", RELEASES_PART, "run"], cwd=folder, env=environment, check=True)

    return once(request.param, make)


def test_a_run_that_the_release_began_finishes_with_the_same_losses(released, tmp_path, capsys):
    run = shutil.copytree(released / "run", tmp_path / "run")
    for later in [run / "scores", run / "release", *checkpoint_folders(run / "main")[1:]]:
        shutil.rmtree(later)
    record = json.loads((run / "main/stage.json").read_text())
    (run / "main/stage.json").write_text(json.dumps(record | {"result": None}))

    api.run(released / "job.yaml", [f"run_dir={run}"])
    assert capsys.readouterr().err.count("already finished") == 3
    assert [row["step"] for row in metrics(run) if row["stage"] == "main"] == list(range(1, 13))
    assert_same_training(run, released / "run", 1e-4)
    (row,), (expected,) = saved_scores(run / "scores"), saved_scores(released / "run/scores")
    assert (row["lines"], row["references"]) == (10, expected["references"])
    assert (run / "release/hf/model.safetensors").exists()
    api.run(run / "config.yaml")


def test_a_program_written_against_the_release_runs_and_its_model_searches_alike(released, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["program", str(released / "run")])
    exec(PROGRAM, names := {})
    found, expected = names["answers"], json.loads((released / "answers.json").read_text())
    assert set(expected.pop("names")) <= set(found.pop("names"))
    assert found["languages"] == expected["languages"] and all(len(own) == 3 for own in found["translations"])
    # The search is the same. What is then mended, and a seed's samples, are not.
    lines, searches = names["lines"], names["searches"]
    for search, own in zip(searches, expected["translations"], strict=True):
        if not search.keys() & {"sample", "mbr", "pivot"}:
            options = {key: value for key, value in search.items() if key != "source"}
            assert first_attempts(released / "run", lines, search.get("source"), "de", **options) == own


def test_the_releases_export_and_evaluation_open(released, tmp_path):
    polymt("import", released / "run/release/hf", tmp_path / "imported")
    torch.testing.assert_close(weights(tmp_path / "imported"), weights(released / "run"), atol=0, rtol=0)
    out, test = shutil.copytree(released / "evaluation", tmp_path / "evaluation"), released / "run/data/test/cldr"
    polymt("evaluate", released / "run", "--test", f"en={test}/en.txt", f"de={test}/de.txt", "--beam", 1, "--out", out)
    assert [row["chrf"] for row in saved_scores(out)] == [row["chrf"] for row in saved_scores(released / "evaluation")]


def test_every_key_of_the_release_remains_and_every_later_one_says_what_the_release_did(released):
    then, now = json.loads((released / "run/run.json").read_text())["defaults"], current_defaults()
    assert all(keys.keys() <= now[section].keys() for section, keys in then.items())
    added = {key for section in then for key in now[section].keys() - then[section].keys()}
    assert added <= {key for keys in ADDED_KEYS.values() for key in keys}


def test_data_that_the_release_prepared_is_taken_for_its_recipe(released, toy_recipe, tmp_path):
    data = shutil.copytree(released / "run/data", tmp_path / "data")
    polymt("prepare", toy_recipe, data)
    assert (data / "manifest.json").read_bytes() == (released / "run/data/manifest.json").read_bytes()


def test_a_train_folder_of_the_second_release_continues_elsewhere(toy_recipe, tmp_path):
    arguments = [f"{code}={toy_recipe.parent}/test.{code}" for code in ("en", "de")]
    arguments += ["stages.main.steps=4", "stages.after.lines=2", "--minutes", "5", "--out"]
    command = [sys.executable, "-m", "polymt", "train", *arguments, "old", "--dry-run"]
    subprocess.run(command, cwd=tmp_path, env=environment_of(SECOND, tmp_path), check=True)
    chosen = (tmp_path / "old/held-out/de-en/test.en").read_text()
    (tmp_path / "old").rename(tmp_path / "new")
    assert "copying the source" in polymt("train", *arguments, tmp_path / "new").stdout
    assert (tmp_path / "new/data/test/de-en/en.txt").read_text() == chosen
