"""The memory estimate of `polymt check` beside the peak that training really reaches, on CPUs under Linux.

    python tools/measure_memory.py CONFIG [KEY=VALUE...]

It takes three steps of the config's first stage and a checkpoint. The peak is the largest worker's resident memory,
less that of a worker which trains a model of almost no size.
"""

import re
import sys
import tempfile
from pathlib import Path

from polymt.cluster.workers import workers_for
from polymt.config.load import load_config
from polymt.config.stages import TrainStage
from polymt.pipeline.data import data_of_run
from polymt.planning.memory import memory_per_worker, split_for
from polymt.stages.seam import Start
from polymt.stages.train import train_job
from polymt.train.rank import Rank

NO_SIZE = ["model={encoder_layers: 2, decoder_layers: 2, width: 8, feed_forward: 8, heads: 1}", "train.batch_tokens=32"]


def peak_and_estimate(path: Path, overrides: list[str]) -> tuple[int, float]:
    def peak(_: Rank) -> int:
        return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    with tempfile.TemporaryDirectory() as folder:
        config = load_config(path, [f"run_dir={folder}", "cluster.device=cpu", *overrides])
        name, stage = next(iter(config.stages.items()))
        assert isinstance(stage, TrainStage)
        with workers_for(config.cluster) as workers:
            data = data_of_run(config, workers)
            job = train_job(name, stage, Start(config, data, data.corpora))
            with workers.launch(job) as team:
                team.start(Rank.train, range(1, 4)).wait()
                team.start(Rank.begin_writing, Path(folder)).wait()
                team.start(Rank.finish_writing).wait()
                split = split_for(job.shape, stage, config.cluster, gpu_bytes=None)
                return max(team.start(peak).wait()), memory_per_worker(
                    job.shape, stage, config.cluster, split, "cpu"
                ).total


def main() -> None:
    if len(sys.argv) < 2 or not Path(sys.argv[1]).is_file():
        sys.exit(__doc__)
    path, overrides = Path(sys.argv[1]), sys.argv[2:]
    idle, _ = peak_and_estimate(path, overrides + NO_SIZE)  # first, because a process's peak never falls
    peak, estimate = peak_and_estimate(path, overrides)
    used, estimate, idle = (size / 2**30 for size in (peak - idle, estimate, idle))
    print(f"measured {used:.2f} GiB above {idle:.2f}; estimated {estimate:.2f} ({estimate / used - 1:+.0%})")


if __name__ == "__main__":
    main()
