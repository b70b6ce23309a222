"""The example configs for other tasks, and for a student, run."""

import csv
import json
from dataclasses import replace

import pytest

import polymt as api
from polymt.core.config.load import load_config
from polymt.models.io.find import find_model
from polymt.models.io.saved import SavedModel
from polymt.models.weights import parameter_sizes
from tests.support import ROOT, SMALL_MODEL, polymt, refusal


@pytest.mark.parametrize("name", ["summaries", "data_to_text", "dialogue"])
def test_a_text_to_text_example_runs_on_the_file_that_it_describes(name, tmp_path):
    (entry,) = load_config(config := ROOT / f"configs/{name}.yaml").data.corpora
    rows = [
        dict(zip(entry.columns.values(), (f"item {n}, size {n % 7}", f"it is {n}"), strict=True)) for n in range(200)
    ]
    with (tmp_path / entry.file).open("w") as file:
        if entry.file.endswith("jsonl"):
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            writer = csv.DictWriter(file, rows[0], delimiter="," if entry.file.endswith("csv") else "\t")
            writer.writeheader()
            writer.writerows(rows)
    small = [f"model={SMALL_MODEL}", "stages.main.steps=2", "data.valid.holdout=5", "data.tokenizer.vocab_size=400"]
    run = api.run(config, [f"run_dir={tmp_path}/run", f"data.root={tmp_path}", *small])
    assert [row["target"] for row in json.loads((run / "scores/scores.json").read_text())] == list(entry.columns)[1:]


def test_a_student_starts_as_its_teachers_first_layers_and_is_exported_in_int8(trained_run, toy_folder, tmp_path):
    changes = [f"model.init={trained_run}", f"stages.taught.teacher={trained_run}", f"data={toy_folder}"]
    changes += [f"run_dir={tmp_path}", "stages.taught.lines=200", "stages.student.steps=3"]
    command = ["run", ROOT / "configs/multi30k_student.yaml", *changes]
    assert "keeps 1 of the 2 decoder layers" in polymt(*command).stderr
    assert (tmp_path / "release/ctranslate2/model.bin").exists()

    teacher, start = find_model(trained_run), SavedModel.open(tmp_path / "initial.model")
    names = [name for names in start.weights.names_by_file().values() for name in names]
    assert sorted(names) == sorted(parameter_sizes(replace(teacher.config, decoder_layers=1)))
    assert all(start.weights(name).equal(teacher.weights(name)) for name in names)
    assert "sets the decoder_layers to 3" in refusal(*command, f"run_dir={tmp_path}/deeper", "model.decoder_layers=3")
