"""The example configs for other tasks, and for a student, run."""

import csv
import json

import pytest

import polymt as api
from polymt.config.load import load_config
from tests.support import ROOT, SMALL_MODEL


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


def test_a_student_is_distilled_and_exported_in_int8(trained_run, toy_folder, tmp_path):
    changes = [f"stages.taught.teacher={trained_run}", "stages.taught.lines=200", "stages.student.steps=3"]
    run = api.run(ROOT / "configs/multi30k_student.yaml", [f"run_dir={tmp_path}", f"data={toy_folder}", *changes])
    assert (run / "release/ctranslate2/model.bin").exists()
