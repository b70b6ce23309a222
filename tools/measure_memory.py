"""The memory estimate of `polymt check` beside the peak that training really reaches, on CPUs under Linux.

    python tools/measure_memory.py CONFIG [KEY=VALUE...]

It takes three steps of the config's first stage and a checkpoint. The peak is the largest worker's resident memory,
less that of a worker which trains a model of almost no size.
"""

import re
import sys
import tempfile
from pathlib import Path

from polymt.core.config.load import load_config
from polymt.core.config.stages import TrainStage
from polymt.distributed.workers import workers_for
from polymt.pipeline.run import data_of_run
from polymt.pipeline.stages.base import StageStart
from polymt.pipeline.stages.train import train_job
from polymt.training.planning import memory_per_worker, partitioner_for
from polymt.training.worker import TrainWorker

NO_SIZE = ["model={encoder_layers: 2, decoder_layers: 2, width: 8, feed_forward: 8, heads: 1}", "train.batch_tokens=32"]


def peak_and_estimate(path: Path, overrides: list[str]) -> tuple[int, float]:
    def peak(_: TrainWorker) -> int:
        return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    with tempfile.TemporaryDirectory() as folder:
        config = load_config(path, [f"run_dir={folder}", "cluster.device=cpu", *overrides])
        name, stage = next(iter(config.stages.items()))
        assert isinstance(stage, TrainStage)
        with workers_for(config.cluster) as workers:
            data = data_of_run(config, workers)
            job = train_job(name, stage, StageStart(config, data, data.corpora))
            with workers.launch(job) as worker_group:
                worker_group.start(TrainWorker.train, range(1, 4)).wait()
                worker_group.start(TrainWorker.begin_writing, Path(folder)).wait()
                worker_group.start(TrainWorker.finish_writing).wait()
                split = partitioner_for(job.model_config, stage, config.cluster, gpu_bytes=None)
                return max(worker_group.start(peak).wait()), memory_per_worker(
                    job.model_config, stage, config.cluster, split, "cpu"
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
