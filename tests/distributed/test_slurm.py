"""Jobs on a real two-node SLURM. With POLYMT_LONG_TESTS=1, a job also runs into its real time limit."""

import os
import re
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil
import pytest

from polymt.data.shards.manifest import PreparedData
from polymt.training.logging.metrics import read_metrics
from tests.support import (
    LONG,
    POLYMT,
    ROOT,
    assert_same_training,
    descendants,
    metrics,
    polymt,
    refusal,
    saved_as,
    shared,
    slow,
    small_job,
    wait_for,
)

SITE = {"nodes": 2, "cpus": 2, "time": "20", "grace": 30, "interface": "eth0"}
SCORES = {"kind": "evaluate", "directions": ["en-de"], "search": {"beam": 1}}


@pytest.fixture
def slurm():
    """Runs a command on the login node, and returns what it printed."""
    tool = shared("slurm-cluster")
    if os.geteuid() or not shutil.which("slurmctld", path=f"{os.environ['PATH']}:/usr/sbin"):
        pytest.skip("needs root, and Debian's slurmctld, slurmd, slurm-client and munge")
    environment = os.environ | {"POLYMT_SLURM_DIR": tempfile.mkdtemp(prefix="slurm")}

    def on_login(*command, check=True):
        done = subprocess.run([tool, "exec", *map(str, command)], env=environment, capture_output=True, text=True)
        assert not check or done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    subprocess.run([tool, "up"], env=environment, check=True)
    yield on_login
    subprocess.run([tool, "down"], env=environment, check=True)


def job(data, folder, steps, **stages):
    folder.mkdir(exist_ok=True)
    changes = {
        "model": {"dropout": 0.1},
        "cluster": {"workers": 2, "zero": 2},
        "stages": {"main": {"steps": steps}} | stages,
    }
    return saved_as(folder / "job.yaml", small_job(data, folder / "run", **changes))


def submit(slurm, config, **site):
    printed = slurm(*POLYMT, "submit", config, "--site", saved_as(config.with_name("site.yaml"), SITE | site))
    return dict(re.findall(r"(\w+): job (\d+)", printed))


def show(slurm, job, key="JobState"):
    return re.search(rf"{key}=(\S+)", slurm("scontrol", "show", "job", job))[1]


def wait_for_state(slurm, job, state, seconds=300):
    ended = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"}
    wait_for(lambda: show(slurm, job) in {state, *ended}, seconds, pause=1)
    assert show(slurm, job) == state


def trains_on(run):
    before = len(metrics(run))
    wait_for(lambda: len(metrics(run)) > before + 2)


def processes_of(run):
    """Every process of the run's jobs has inherited this variable."""
    found = []
    for process in psutil.process_iter(["environ"]):
        found += [process] * ((process.info["environ"] or {}).get("TEST_RUN") == str(run))
    return found


@slow
def test_a_job_outlives_its_time_limit_and_preemption_beside_another_that_is_cancelled(slurm, toy_folder, tmp_path):
    run, neighbour = tmp_path / "a/run", tmp_path / "b/run"
    other = job(toy_folder, tmp_path / "b", 10**6, scores=SCORES)
    beside = submit(slurm, other, env={"TEST_RUN": str(neighbour)})
    trains_on(neighbour)
    assert "already has jobs" in slurm(*POLYMT, "submit", other, "--site", other.with_name("site.yaml"), check=False)
    assert re.search(rf"main +running +step .* {beside['main']} running", slurm(*POLYMT, "status", neighbour))

    # Enough steps to be interrupted twice, however fast this machine is.
    per_second = median(row["tokens_per_s"] for row in read_metrics(neighbour) if "loss" in row) / 300
    steps = 200 + round(per_second * (130 if LONG else 15))
    site = {"time": "3" if LONG else "20", "env": {"TEST_RUN": str(run)}, "stages": {"evaluate": {"nodes": 1}}}
    jobs = submit(slurm, job(toy_folder, tmp_path / "a", steps, scores=SCORES), **site)
    trains_on(run)
    if not LONG:
        slurm("scancel", "--batch", "--signal=USR1", jobs["main"])  # what SLURM sends before the time limit
    wait_for(lambda: show(slurm, jobs["main"], "Restarts") == "1", pause=1)
    trains_on(neighbour)
    slurm("scancel", beside["main"])
    wait_for_state(slurm, beside["scores"], "CANCELLED")

    trains_on(run)
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    wait_for_state(slurm, jobs["scores"], "COMPLETED", seconds=900)
    log = (run / "slurm/main.log").read_text()
    assert (
        log.count("Stopped by a signal") == log.count("Requeueing") == int(show(slurm, jobs["main"], "Restarts")) >= 2
    )
    assert (run / "scores/scores.json").exists()
    assert (show(slurm, beside["main"]), show(slurm, beside["main"], "Restarts")) == ("CANCELLED", "0")
    assert not processes_of(run) and not processes_of(neighbour)

    polymt("run", job(toy_folder, tmp_path / "whole", steps), own_process=True)
    assert_same_training(run, tmp_path / "whole/run", tolerance=0)


@slow
def test_ranks_span_the_nodes_and_a_real_error_fails_the_job_and_cancels_the_rest(slurm, toy_recipe, tmp_path):
    config, run = job(toy_recipe, tmp_path, 100, scores=SCORES), tmp_path / "run"
    config.write_text(config.read_text().replace("lr: 0.002", "lr: 1.0e+30"))
    jobs = submit(slurm, config, env={"TEST_RUN": str(run)}, launcher="env LAUNCHED=1", python=POLYMT[0])

    def networks_of_ranks():
        with suppress(psutil.NoSuchProcess, FileNotFoundError):
            ranks = [rank for task in processes_of(run) for rank in descendants(task.pid, "ray::WorkerActor")]
            return {Path(f"/proc/{rank.pid}/ns/net").stat().st_ino for rank in ranks}
        return set()

    wait_for_state(slurm, jobs["data"], "COMPLETED")
    wait_for(lambda: len(networks_of_ranks()) == 2, pause=0.5)
    wait_for_state(slurm, jobs["main"], "FAILED")
    wait_for_state(slurm, jobs["scores"], "CANCELLED")
    assert "main diverged" in slurm(*POLYMT, "status", run)


@slow
def test_one_large_corpus_is_prepared_on_both_nodes_as_on_one(slurm, toy_folder, tmp_path):
    for code, word in (("en", "dog"), ("de", "Hund")):
        (tmp_path / code).write_text("".join(f"{word} number {n % 290_000}\n" for n in range(300_000)))
    # The filter notes the network that each of its processes is in, and each node has its own.
    (tmp_path / "noting.py").write_text(
        f"import os\nopen(f\"{tmp_path}/node-{{os.stat('/proc/self/ns/net').st_ino}}\", 'w')\nkeep = bool\n"
    )
    corpus = {"files": {"en": "en", "de": "de"}}
    recipe = {"root": str(tmp_path), "corpora": [corpus], "tokenizer": {"path": str(toy_folder)}}
    polymt("prepare", saved_as(tmp_path / "recipe.yaml", recipe), tmp_path / "alone")
    corpus["clean"] = {"function": "noting:keep"}
    config = saved_as(tmp_path / "job.yaml", small_job("", tmp_path / "run") | {"data": recipe})
    jobs = submit(slurm, config, cpus=1, env={"PYTHONPATH": str(tmp_path)}, stages={"data": {"nodes": 2}})
    slurm("scancel", jobs["main"])
    wait_for_state(slurm, jobs["data"], "COMPLETED")
    assert len(list(tmp_path.glob("node-*"))) == 2
    alone, spread = (PreparedData.load(tmp_path / name).corpora[0] for name in ("alone", "run/data"))
    assert (spread.shards, spread.examples) == (alone.shards, 290_000)


def test_scripts_keep_awkward_text_as_text_and_fit_each_stage(toy_folder, tmp_path):
    folder = tmp_path / "it's 100% $(odd)"
    site = {
        "nodes": 4,
        "gpus": 8,
        "cpus": 64,
        "env": {"NOTE": "$(touch hacked) 'a'"},
        "stages": {"scores": {"nodes": 1}},
    }
    config, site_file = job(toy_folder, folder, 5, scores=SCORES), saved_as(tmp_path / "site.yaml", site)
    shown = polymt("submit", config, "cluster.device=auto", "--site", site_file, "--dry-run").stdout
    assert re.findall(r"cluster.workers=(\d+)", shown) == ["32", "8"]
    assert "100%% $(odd)" in shown
    script = (folder / "run/slurm/main.sbatch").read_text()
    start = script[: script.index("mkdir")] + 'echo "$NOTE"; echo "$meeting"'
    assert subprocess.check_output(["bash", "-c", start], text=True, cwd=tmp_path).splitlines() == [
        site["env"]["NOTE"],
        f"{folder}/run/slurm/meeting--0",
    ]
    assert "multiple of pipeline_stages" in refusal(
        "submit", config, "cluster={workers: 3, pipeline_stages: 3}", "--site", site_file, "--dry-run"
    )


def test_submit_refuses_until_the_data_is_fetched(tmp_path, monkeypatch):
    monkeypatch.setenv("POLYMT_CACHE", str(tmp_path))
    assert "polymt fetch" in refusal(
        "submit", ROOT / "configs/multi30k.yaml", "--site", ROOT / "slurm/cpu.yaml", cwd=tmp_path
    )
    for name in ("multi30k", "nllb_new_language"):
        config = ROOT / f"configs/{name}.yaml"
        done = polymt("submit", config, "--site", ROOT / "slurm/gpu.yaml", "--dry-run", cwd=tmp_path)
        assert "polymt fetch" in done.stderr and "--gres" not in done.stdout.split("==>")[1]
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]


@slow
def test_a_sweep_runs_as_an_array(slurm, toy_folder, tmp_path):
    config, out = saved_as(tmp_path / "job.yaml", small_job(toy_folder, tmp_path / "alone")), tmp_path / "sweep"
    site = saved_as(tmp_path / "site.yaml", SITE | {"nodes": 1})
    slurm(*POLYMT, "sweep", config, "train.lr=0.002,0.01", "--out", out, "--site", site)
    assert "already has jobs" in slurm(*POLYMT, "sweep", config, "train.lr=0.002,0.01", "--out", out, check=False)
    wait_for(lambda: not slurm("squeue", "--noheader").strip(), pause=1)
    assert "not yet" not in (out / "results.csv").read_text()
    polymt("run", config)
    assert_same_training(out / "lr-0.002", tmp_path / "alone", 1e-4)
