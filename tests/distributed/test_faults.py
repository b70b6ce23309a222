"""Real processes are killed and frozen under a real run."""

import os

import psutil
import pytest

from polymt.core.config.model import ModelSpec
from polymt.models.config import ModelConfig
from polymt.models.pipeline import cut_into_stages, layers_of
from tests.support import (
    assert_same_training,
    descendants,
    metrics,
    polymt,
    refusal,
    saved_as,
    slow,
    small_job,
    wait_for,
)

# Loaded by every Python process of a run. It blocks, and reports, any attempt to leave loopback.
WATCHER = """
import os, sys

def watch(event, arguments):
    host = {"socket.getaddrinfo": lambda: arguments[0], "socket.connect": lambda: arguments[1]}.get(event, str)()
    host = host[0] if isinstance(host, tuple) else "" if event == "socket.connect" else host
    if host and not str(host).startswith(("127.", "localhost", "::1")):
        with open(os.environ["CONTACTS"], "a") as file:
            print(host, sys.argv, file=file)
        raise OSError("blocked by the test")

sys.addaudithook(watch)
"""


def job(data, folder, **cluster):
    train = {"batch_tokens": 3000, "micro_batch_tokens": 4000, "checkpoint_every": 20}  # 44 steps to a window
    changes = {"model": {"dropout": 0.1}, "train": train, "stages": {"main": {"steps": 100}}}
    values = small_job(data, folder / "run", cluster={"workers": 2, "zero": 2} | cluster, **changes)
    return saved_as(folder / "job.yaml", values)


def reached(run, step):
    wait_for(lambda: any(row["step"] >= step for row in metrics(run)))


def alive(processes):
    return [process for process in processes if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]


@slow
def test_a_run_outlives_a_killed_producer_a_killed_rank_and_a_hung_rank(toy_folder, tmp_path, start):
    (tmp_path / "whole").mkdir()
    polymt("run", job(toy_folder, tmp_path / "whole"), own_process=True)
    process, run = start("run", job(toy_folder, tmp_path, timeout=25, max_restarts=1, producers=1)), tmp_path / "run"

    reached(run, 1)
    (producer,) = descendants(process.pid, "ray::Windows")
    producer.kill()
    reached(run, 50)
    assert "Restarting" not in process.log.read_text(), "a producer is replaced without stopping the ranks"
    assert descendants(process.pid, "ray::Windows") != [producer]

    descendants(process.pid, "ray::WorkerActor")[0].kill()
    reached(run, 70)
    descendants(process.pid, "ray::WorkerActor")[1].suspend()
    everything = descendants(process.pid)
    assert process.wait() == 0, process.log.read_text()
    assert process.log.read_text().count("Restarting from the last checkpoint") == 2
    assert "no answer for 25 seconds" in process.log.read_text()
    assert_same_training(run, tmp_path / "whole/run", tolerance=0)
    wait_for(lambda: not alive(everything), seconds=30)


@slow
def test_a_local_run_stays_on_loopback_and_gives_up_after_its_restarts(toy_folder, tmp_path, start):
    (tmp_path / "sitecustomize.py").write_text(WATCHER)
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "CONTACTS": str(tmp_path / "contacts")}
    process = start("run", job(toy_folder, tmp_path, max_restarts=0), env=environment)
    reached(tmp_path / "run", 1)
    sockets = [connection for each in descendants(process.pid) for connection in each.net_connections()]
    listening = {connection.laddr.ip for connection in sockets if connection.status == psutil.CONN_LISTEN}
    assert listening and listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}

    descendants(process.pid, "ray::WorkerActor")[0].kill()
    assert process.wait() == 1
    assert "Gave up after 0 restarts" in process.log.read_text()
    assert not (tmp_path / "contacts").exists(), (tmp_path / "contacts").read_text()


def test_an_existing_cluster_is_joined_and_left_running(toy_folder, ray_address, tmp_path):
    config = saved_as(tmp_path / "job.yaml", small_job(toy_folder, tmp_path / "run", cluster={"address": ray_address}))
    polymt("run", config)
    assert len(metrics(tmp_path / "run")) == 8
    assert "5 workers of 1 threads do not fit on 4 CPUs" in refusal(
        "run", config, "cluster.workers=5", "stages.main.steps=9"
    )


@pytest.mark.parametrize("count", [1, 2, 3, 4, 8, 24])
def test_pipeline_stages_cover_the_layers_and_balance_their_cost(count):
    layers = layers_of(ModelConfig.of(ModelSpec(preset="large"), vocab_size=32_000))
    stages = cut_into_stages(layers, count)
    assert [layer for stage in stages for layer in stage] == list(layers)
    costs = [sum(layer.cost.multiply_adds for layer in stage) for stage in stages]
    assert len(costs) == count and min(costs) > 0
    assert max(costs) <= max(1.25 * sum(costs) / count, layers[-1].cost.multiply_adds)
