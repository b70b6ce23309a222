import os
import subprocess
import sys

os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side

from pathlib import Path

import filelock
import pytest
from hypothesis import settings

from polymt.core.config.load import to_yaml
from polymt.data.shards.manifest import PreparedData
from polymt.pipeline.demo import write_demo_corpus
from tests.support import POLYMT, ROOT, SMALL_MODEL, descendants, polymt, saved_as, small_job

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """`once(name, make)` gives a folder that `make(folder)` filled for all test processes.

    Runs with the same POLYMT_TEST_FIXTURES share those folders, so the slow tests need not build them again.
    """
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    base = Path(os.environ.get("POLYMT_TEST_FIXTURES", base))

    def folder_for(name, make):
        with filelock.FileLock(base / f"{name}.lock"):
            if not (base / f"{name}.made").exists():
                (base / name).mkdir(exist_ok=True)
                make(base / name)
                (base / f"{name}.made").touch()
        return base / name

    return folder_for


@pytest.fixture(scope="session")
def toy_recipe(once):
    """The demo's text: English paired with German and French, and all three on their own."""

    def make(folder):
        write_demo_corpus(folder)
        recipe = {
            "corpora": [
                {"files": {"en": "en-de.en", "de": "en-de.de"}, "lines": "1-4000"},
                {"files": {"en": "en-fr.en", "fr": "en-fr.fr"}, "lines": "1-1500"},
                *(
                    {"files": {code: f"mono.{code}"}, "lines": f"1-{n}"}
                    for code, n in (("en", 3000), ("de", 1000), ("fr", 300))
                ),
            ],
            "valid": [
                {"name": "cldr", "files": {code: f"valid.{code}" for code in ("en", "de", "fr")}, "lines": "1-30"}
            ],
            "test": [{"name": "cldr", "files": {code: f"test.{code}" for code in ("en", "de", "fr")}, "lines": "1-50"}],
            "tokenizer": {"vocab_size": 701},
        }
        (folder / "recipe.yaml").write_text(to_yaml(recipe))

    return once("text", make) / "recipe.yaml"


@pytest.fixture(scope="session")
def toy_folder(once, toy_recipe):
    return once("data", lambda folder: polymt("prepare", toy_recipe, folder))


@pytest.fixture(scope="session")
def toy_data(toy_folder):
    return PreparedData.load(toy_folder)


@pytest.fixture(scope="session")
def trained_run(once, toy_folder):
    """Every kind of stage, run until the toy task is learnt."""

    def make(folder):
        job = {
            "run_dir": str(folder / "run"),
            "data": str(toy_folder),
            "model": SMALL_MODEL | {"width": 64, "feed_forward": 128, "heads": 4, "dropout": 0},
            "train": {"batch_tokens": 512, "lr": 0.006},
            "stages": {
                "bitext": {"kind": "train", "tasks": {"translate": 0.9, "denoise": 0.1}, "steps": 600},
                "before": {"kind": "evaluate"},
                "synthetic": {
                    "kind": "backtranslate",
                    "lines": 4500,
                    "directions": ["de-fr", "fr-de"],
                    "search": {"beam": 1},
                },
                "final": {"kind": "train", "steps": 250, "lr": 0.003},
                "after": {"kind": "evaluate"},
            },
        }
        polymt("run", saved_as(folder / "job.yaml", job))

    return once("trained", make) / "run"


@pytest.fixture(scope="session")
def untrained_run(once, toy_folder):
    def make(folder):
        job = small_job(toy_folder, folder / "run", train={"lr": 1e-9}, stages={"main": {"steps": 1}})
        polymt("run", saved_as(folder / "job.yaml", job))

    return once("untrained", make) / "run"


RAY_CLUSTER = """
import sys
from polymt.distributed.ray.node import local_cluster

with local_cluster(cpus=4, gpus=0):
    import ray

    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""
RAY_ENVIRONMENT = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "a" * 64, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@pytest.fixture(scope="session")
def _ray_cluster():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | RAY_ENVIRONMENT | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "-c", RAY_CLUSTER], env=environment, **pipes) as owner:
        yield owner.stdout.readline().strip()


@pytest.fixture
def ray_address(_ray_cluster, monkeypatch):
    """Of a cluster with four CPUs, which this process's tests share."""
    for name, value in RAY_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    return _ray_cluster


@pytest.fixture
def start(tmp_path):
    """Start `polymt` in the background. Its output goes to `process.log`."""
    started = []

    def start_polymt(*arguments, **options):
        log = tmp_path / f"process-{len(started)}.log"
        with log.open("w") as file:
            command = [*POLYMT, *map(str, arguments)]
            started.append(subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True, **options))
        started[-1].log = log
        return started[-1]

    yield start_polymt
    for process in started:
        if process.poll() is None:
            for each in [*descendants(process.pid), process]:
                each.kill()
            process.wait()
