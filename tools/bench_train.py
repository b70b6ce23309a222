"""Training speed beside transformers' MBart: the same shape, batches and threads, alternating in one run.

    python tools/bench_train.py [--preset tiny] [--threads 1] [--rounds 7] [KEY=VALUE...]

The overrides apply to configs/multi30k.yaml, for example data.root=FOLDER. polymt is timed with its feed, and the peer
on batches made beforehand, with the number of length buckets that is fastest for it.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import count, islice
from pathlib import Path

import torch
from peer import Peer

from polymt.cluster.workers import ThisProcess
from polymt.config.load import load_config
from polymt.config.schema import TrainStage
from polymt.pipeline.data import data_of_run
from polymt.pipeline.stages import Start, train_job
from polymt.stream.batch import Split
from polymt.stream.feed import local_feed
from polymt.train.job import TrainJob
from polymt.train.rank import Rank, launch_here

WARM_UP, STEPS_PER_ROUND = 12, 6


def seconds(work: Callable[[int], object], numbers: range) -> float:
    began = time.perf_counter()
    for number in numbers:
        work(number)
    return time.perf_counter() - began


def compare(job: TrainJob, rounds: int) -> None:
    steps = list(islice(local_feed(job.plan, Split(), 0, 0), WARM_UP + rounds * STEPS_PER_ROUND))
    peer = Peer(job)

    def theirs(number: int) -> float:
        return peer.train(steps[number], number + 1)

    def with_buckets(buckets: int) -> float:
        peer.buckets = buckets
        return min(seconds(theirs, range(n, n + 1)) for n in range(3))

    peer.buckets = min((1, 2, 3, 4, 6), key=with_buckets)
    with launch_here(job, "cpu") as team:

        def ours(number: int) -> object:
            return team(Rank.train, number + 1)()

        seconds(ours, range(WARM_UP))
        ratios, rates = [], []
        for first in islice(count(WARM_UP, STEPS_PER_ROUND), rounds):
            numbers = range(first, first + STEPS_PER_ROUND)
            tokens = sum(steps[number].tokens for number in numbers)
            rates.append([tokens / seconds(work, numbers) for work in (ours, theirs)])
            ratios.append(rates[-1][0] / rates[-1][1])
    own, other = map(statistics.median, zip(*rates, strict=True))
    print(f"polymt        {own:8,.0f} target tokens/s")
    print(f"transformers  {other:8,.0f} target tokens/s, in {peer.buckets} length buckets")
    print(
        f"ratio         {statistics.median(ratios):8.2f} (median of {rounds}; {min(ratios):.2f} to {max(ratios):.2f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--preset", default="tiny")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--mkl", action="store_true", help="multiply with MKL like the peer, even where oneDNN is faster"
    )
    options = parser.parse_args()

    torch.set_num_threads(options.threads)
    torch.backends.mkldnn.enabled = not options.mkl
    with tempfile.TemporaryDirectory() as folder:
        overrides = [f"run_dir={folder}", f"model.preset={options.preset}", *options.overrides]
        config = load_config(Path(__file__).parent.parent / "configs/multi30k.yaml", overrides)
        data = data_of_run(config, ThisProcess(config.cluster))
        stage = TrainStage(kind="train", steps=1000, **config.train.model_dump())
        compare(train_job("bench", stage, Start(config, data, data.corpora)), options.rounds)


if __name__ == "__main__":
    main()
