"""Two workers against one process, a thread each, in turns; and the time that they wait for data.

    python tools/bench_scaling.py [--rounds 3] [KEY=VALUE...]

The overrides apply to configs/multi30k.yaml. Both train `small` on the same steps, of 2,048 tokens for each worker.
"""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count, islice
from pathlib import Path

from turns import seconds_in_turns, speed_ratio

from polymt.core.config.load import load_config
from polymt.core.config.stages import TrainStage
from polymt.distributed.workers import workers_for
from polymt.pipeline.run import data_of_run
from polymt.pipeline.stages.base import StageStart
from polymt.pipeline.stages.train import train_job
from polymt.training.worker import TrainWorker, WorkerGroup

CONFIG = Path(__file__).parent.parent / "configs/multi30k.yaml"
SETTINGS = ["model.preset=small", "train.batch_tokens=4096", "train.micro_batch_tokens=2600", "cluster.threads=1"]
STEPS_PER_ROUND = 2


def take_steps(worker_group: WorkerGroup, numbers: Iterator[int], waits: list[float]) -> None:
    first, *_, last = islice(numbers, STEPS_PER_ROUND)
    waits.append(max(report.waited for report in worker_group.start(TrainWorker.train, range(first, last + 1)).wait()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        systems, waits = {}, {1: [], 2: []}
        for size in waits:
            config = load_config(
                CONFIG, [f"run_dir={folder}", *SETTINGS, *options.overrides, f"cluster.workers={size}"]
            )
            workers = stack.enter_context(workers_for(config.cluster))
            data = data_of_run(config, workers)
            stage = TrainStage(kind="train", steps=1000, **config.train.model_dump())
            worker_group = stack.enter_context(
                workers.launch(train_job("bench", stage, StageStart(config, data, data.corpora)))
            )
            take_steps(worker_group, numbers := count(1), [])  # to warm up
            systems[size] = partial(take_steps, worker_group, numbers, waits[size])
        seconds = seconds_in_turns(systems, options.rounds)
    print(f"two workers are {speed_ratio(seconds[2], seconds[1])} times as fast as one")
    for size, waited in waits.items():
        print(f"{size} waited {sum(waited) / sum(seconds[size]):.2%} of the time for data")


if __name__ == "__main__":
    main()
