"""Whether the driver and the producers keep up with many fast ranks, which are simulated.

    python tools/simulate_cluster.py DATA [--ranks 256] [--step 0.15] [--batch-tokens 4194304]

DATA is a prepared folder. The driver is the real loop, making its real Ray calls; its ranks only sleep for each step,
and share a few actors. One real producer then makes windows and answers every rank's call for its part. The processor
time that this takes says how many producers such steps need.
"""

import argparse
import asyncio
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from polymt.core.config.load import config_from_values
from polymt.core.config.schema import Config
from polymt.data.shards.manifest import PreparedData
from polymt.distributed.ray.node import local_cluster
from polymt.pipeline.stages.base import StageStart
from polymt.pipeline.stages.train import train_job
from polymt.training.job import TrainJob
from polymt.training.logging.metrics import MetricsLog
from polymt.training.loop import train
from polymt.training.optim.base import Optimization
from polymt.training.planning import partitioner_for, producers_needed
from polymt.training.worker import Report, TrainWorker

ACTORS, STEPS, WINDOWS = 2, 200, 4


class SleepingRanks:
    """Calls come for each rank in turn, and a range begins when the one before it has ended."""

    def __init__(self, groups: int, seconds: float) -> None:
        self._groups, self._seconds, self._ends = groups, seconds, dict[range, float]()

    async def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        if method is not TrainWorker.train:
            return {}, {}  # nothing was written
        (numbers,), now = arguments, time.monotonic()
        if numbers not in self._ends:
            self._ends[numbers] = max([now, *self._ends.values()]) + len(numbers) * self._seconds
        # A rank that is told late would hold up all the others.
        self._ends[numbers] = max(self._ends[numbers], now + len(numbers) * self._seconds)
        await asyncio.sleep(self._ends[numbers] - now)
        size, states = (len(numbers), self._groups), [Optimization(number) for number in numbers]
        return Report(np.ones(size), np.ones(size, np.int64), [1.0] * len(numbers), states, 0.0, None, None)


def time_the_driver(job: TrainJob, options: argparse.Namespace) -> None:
    import ray

    from polymt.distributed.ray.train import RayWorkerGroup

    actors = [ray.remote(SleepingRanks).remote(len(job.plan.groups), options.step) for _ in range(ACTORS)]
    ray.get([actor.call.remote(TrainWorker.finish_writing) for actor in actors])
    worker_group, times = RayWorkerGroup([actors[rank % ACTORS] for rank in range(options.ranks)], timeout=600), []
    with tempfile.TemporaryDirectory() as folder:
        log = MetricsLog(Path(folder), lambda row: times.append((row["step"], time.monotonic(), time.process_time())))
        train(job, Path(folder), lambda _: nullcontext(worker_group), log)
    steps, seconds, busy = np.subtract(times[-1], times[0])
    print(f"driver: a step took {seconds / steps:.4f} s, of which it was busy for {busy / steps:.4f}")


def time_a_producer(job: TrainJob, config: Config, options: argparse.Namespace) -> None:
    import ray

    from polymt.distributed.ray.actors import start_producers

    split, each = partitioner_for(job.model_config, job.stage, config.cluster, 80 << 30), []
    (producer,) = start_producers(1, job.plan, split, max_restarts=0)
    for window in range(WINDOWS):
        before = ray.get(producer.__ray_call__.remote(lambda _: time.process_time()))
        parts = ray.get([producer.steps.remote(window, rank) for rank in range(options.ranks)])
        each.append(ray.get(producer.__ray_call__.remote(lambda _: time.process_time())) - before)
    seconds, sentences = median(each[1:]) / job.plan.window_steps, sum(sum(part.counts[0]) for part in parts)
    planned = producers_needed(job.model_config, options.ranks, "cuda")
    print(
        f"producers: a step of {sentences:,} sentences took {seconds:.2f} processor seconds, so it needs "
        f"{seconds / options.step:.1f} of them, and polymt starts {planned}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--ranks", type=int, default=256)
    parser.add_argument("--step", type=float, default=0.15, help="seconds")
    parser.add_argument("--batch-tokens", type=int, default=4_194_304)
    options = parser.parse_args()

    stage = {"kind": "train", "tasks": {"translate": 1, "denoise": 1}, "steps": STEPS}
    values = {"run_dir": "unused", "data": str(options.data), "model": {"preset": "large"}, "stages": {"main": stage}}
    values |= {"train": {"batch_tokens": options.batch_tokens}, "cluster": {"workers": options.ranks, "zero": 1}}
    config, data = config_from_values(values).check(Config), PreparedData.load(options.data.resolve())
    job = train_job("main", config.train_stages["main"], StageStart(config, data, data.corpora))
    job = replace(job, valid=[], model_config=replace(job.model_config, vocab_size=250_027))  # mBART's
    with local_cluster(cpus=ACTORS, gpus=0):
        time_the_driver(job, options)
        time_a_producer(job, config, options)


if __name__ == "__main__":
    main()
