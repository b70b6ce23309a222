import re
import subprocess
import sys

import pytest

from tests.support import ROOT, polymt, refusal, saved_as, shared, small_job


def test_help_imports_nothing_heavy():
    imports = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "polymt", "--help"], capture_output=True, text=True
    )
    assert "translate" in imports.stdout
    assert not re.search(r"\| +(torch|ray|numpy|pydantic)$", imports.stderr, re.MULTILINE)


def test_init_copies_the_examples_and_keeps_edits(tmp_path):
    polymt("init", tmp_path)
    for folder in ("configs", "data_recipes", "slurm"):
        assert {path.name for path in (tmp_path / folder).iterdir()} == {
            path.name for path in (ROOT / folder).iterdir()
        }
    (tmp_path / "slurm/gpu.yaml").write_text("mine")
    polymt("init", tmp_path)
    assert (tmp_path / "slurm/gpu.yaml").read_text() == "mine"


def test_a_missing_file_is_one_line(tmp_path):
    assert "absent.yaml: No such file" in refusal("run", tmp_path / "absent.yaml")


def test_check_shows_shares_epochs_size_and_memory_and_writes_nothing(toy_folder, tmp_path):
    shown = polymt("check", saved_as(tmp_path / "job.yaml", small_job(toy_folder, tmp_path / "run"))).stdout
    assert sum(map(float, re.findall(r"([\d.]+)% +[\d.]+", shown))) == pytest.approx(100, abs=0.5)
    assert all(word in shown for word in ("epochs", "parameters", "ZeRO-3", "4 pipeline stages", "Producers needed: 1"))
    assert not (tmp_path / "run").exists()


def test_the_benchmark_keeps_to_its_token_budget(tmp_path):
    shown = polymt("check", ROOT / "configs/multi30k.yaml", f"data.root={shared('data/multi30k')}", cwd=tmp_path).stdout
    stages = re.findall(r"(\d+) steps of (\d+) target tokens", shown.replace(",", ""))
    assert 7_900_000 < sum(int(steps) * int(tokens) for steps, tokens in stages) <= 8_000_000


def test_mbart25_is_planned_without_its_data(tmp_path, monkeypatch):
    monkeypatch.setenv("POLYMT_CACHE", str(tmp_path))
    shown = polymt("check", ROOT / "configs/mbart25.yaml", cwd=tmp_path).stdout
    assert re.search(r"Model: 6\d\d,\d\d\d,\d\d\d parameters", shown)
    assert re.search(r"\(this config\) +256", shown)


def test_the_demo_runs_every_stage_and_its_printed_command_works(tmp_path):
    shorter = [
        "stages.pretrain.steps=5",
        "stages.bitext.steps=150",
        "stages.synthetic.lines=200",
        "stages.synthetic.filter=false",
        "stages.final.steps=5",
    ]
    narrower = [f"stages.{name}.directions=[de-fr]" for name in ("before", "after")]
    done = polymt("demo", tmp_path / "my demo", *shorter, *narrower)
    assert "generated" in done.stderr
    assert re.search(r"before +zero-shot.*\nafter +synthetic", done.stdout)
    assert subprocess.check_output(done.stdout.splitlines()[-1], shell=True).strip()
