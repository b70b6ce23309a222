"""Training speed and memory beside the peers: the same shape, batches, precision and threads, in turns.

    python tools/bench_train.py [--preset tiny] [--documents SOURCE TARGET] [--peers transformers eole] [KEY=VALUE...]

The overrides apply to configs/multi30k.yaml, as in data.root=FOLDER. --documents takes two aligned files instead, and
joins their lines up to 512 tokens; --generated does so with the demo's text. polymt runs its real loop, with feed and
logging. The peers get batches made beforehand, in the number of length buckets that is fastest for them.
"""

import argparse
import importlib
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median

import numpy as np
import torch
from turns import seconds_in_turns, speed_ratio

from polymt.core.config.load import load_config
from polymt.core.config.schema import Cluster
from polymt.core.config.stages import TrainStage
from polymt.core.devices import gpu_memory, keep_freed_memory, peak_flops, pick_dtype
from polymt.core.files import write_lines
from polymt.data.batch import Batch, Step
from polymt.data.loader.windows import local_feed
from polymt.data.text.lines import read_lines
from polymt.distributed.workers import ThisProcess
from polymt.models.config import ModelConfig
from polymt.models.kernels.matmul import times_transposed
from polymt.models.pipeline import layers_of
from polymt.pipeline.demo import write_demo_corpus
from polymt.pipeline.run import data_of_run
from polymt.pipeline.stages.base import StageStart
from polymt.pipeline.stages.train import train_job
from polymt.training.job import TrainJob
from polymt.training.logging.metrics import MetricsLog
from polymt.training.loop import train
from polymt.training.planning import partitioner_for
from polymt.training.worker import launch_here

PEERS = {"transformers": ("peer", "Peer"), "eole": ("peer_eole", "EolePeer")}


def run_peer(name: str, job: TrainJob, steps: list[Step], options: argparse.Namespace, pause: Callable) -> None:
    module, kind = PEERS[name]
    peer = getattr(importlib.import_module(module), kind)(job, options.device)

    def with_buckets(buckets: int) -> float:
        peer.buckets = buckets
        return min(seconds_in_turns({name: partial(peer.train, steps[0], 1)}, 2)[name])

    peer.buckets = min(options.buckets, key=with_buckets) if len(options.buckets) > 1 else options.buckets[0]
    for number, step in enumerate(steps, 1):
        peer.train(step, number)
        if number % job.stage.log_every == 0:
            pause(f"{peer.buckets} buckets")


def peak_memory_since_last_call(device: str) -> int:
    """So that the settings which a peer tried and rejected do not count against it."""
    if device == "cuda":
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak
    peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    Path("/proc/self/clear_refs").write_text("5")
    return peak


def serve(name: str, job: TrainJob, steps: list[Step], options: argparse.Namespace, pipe: Connection) -> None:
    """Each system has a process of its own, for its peak memory. It pauses after every round."""

    def pause(note: object) -> None:
        torch.cuda.empty_cache()  # the others take their turns on the same GPU
        pipe.send((peak_memory_since_last_call(options.device), note))
        pipe.recv()

    torch.set_num_threads(options.threads)
    keep_freed_memory()
    pipe.recv()
    if name in PEERS:
        return run_peer(name, job, steps, options, pause)
    log = MetricsLog(options.folder, lambda row: pause(f"waited {row['data_wait']:.1%} for data"))
    train(job, options.folder / name, partial(launch_here, device=options.device), log)


def flops_of(batch: Batch, shape: ModelConfig) -> float:
    """Of the real tokens, forward and backward."""
    source, target = (side.lengths.astype(float) for side in (batch.source, batch.decoder_input))
    encoder = sum(layer.cost.multiply_adds for layer in layers_of(shape) if layer.path.startswith("encoder"))
    keys_and_values = 2 * shape.width**2 * shape.decoder_layers
    decoder = sum(layer.cost.multiply_adds for layer in layers_of(shape)) - encoder - keys_and_values
    pairs = shape.encoder_layers * source**2 + shape.decoder_layers * (target**2 / 2 + target * source)
    return 6 * np.sum((encoder + keys_and_values) * source + decoder * target + 2 * shape.width * pairs)


def matrix_rate(device: torch.device) -> float:
    size = 8192 if device.type == "cuda" else 1536
    matrix, rates = torch.randn(size, size, device=device, dtype=pick_dtype("auto", device)), []
    for _ in range(3):
        began = time.perf_counter()
        times_transposed(matrix, matrix)[0, 0].item()
        rates.append(2 * size**3 / (time.perf_counter() - began))
    return max(rates)


@dataclass(frozen=True)
class Speed:
    seconds: list[float]  # of each round
    tokens_per_second: float
    share_of_matrix_rate: float
    utilisation: float | None  # of the GPU's peak
    peak_bytes: int
    note: str


def compare(job: TrainJob, options: argparse.Namespace) -> dict[str, Speed]:
    each, device = job.stage.log_every, torch.device(options.device)
    split = partitioner_for(job.model_config, job.stage, Cluster(), gpu_memory(device))
    steps = list(islice(local_feed(job.plan, split, 0, 0), (options.rounds + 1) * each))
    processes, latest, turns, matrix_rates = [], {}, {}, []

    def turn(name: str, pipe: Connection) -> None:
        pipe.send(None)
        try:
            latest[name] = pipe.recv()
        except EOFError:
            raise SystemExit(f"{name} died. With no error above, it probably ran out of memory.") from None

    try:
        for name in ["polymt", *options.peers]:
            context = multiprocessing.get_context("spawn")
            pipe, its_end = context.Pipe()
            processes.append(context.Process(target=serve, args=(name, job, steps, options, its_end)))
            processes[-1].start()
            its_end.close()
            turns[name] = partial(turn, name, pipe)
            turns[name]()  # to warm up
        seconds = seconds_in_turns(turns | {"": lambda: matrix_rates.append(matrix_rate(device))}, options.rounds)
    finally:
        for process in processes:
            process.kill()

    rounds = [steps[at : at + each] for at in range(each, len(steps), each)]
    tokens = np.array([sum(step.tokens for step in own) for own in rounds])
    flops = np.array([sum(flops_of(b, job.model_config) for step in own for b in step.micro_batches) for own in rounds])
    print(f"matrix multiplication: {median(matrix_rates) / 1e9:,.0f} GFLOP/s")
    most, speeds = peak_flops(device), {}
    for name, (peak, note) in latest.items():
        rates = flops / seconds[name]
        shares = median(rates / matrix_rates), most and median(rates) / most
        speeds[name] = Speed(seconds[name], median(tokens / seconds[name]), *shares, peak, note)
    return speeds


def print_speeds(speeds: dict[str, Speed]) -> None:
    for name, speed in speeds.items():
        parts = [f"{speed.tokens_per_second:,.0f} target tokens/s", f"{speed.share_of_matrix_rate:.0%} of that rate"]
        parts += [f"{speed.utilisation:.0%} of the GPU's peak"] if speed.utilisation else []
        parts += [f"{speed.peak_bytes / 2**30:.2f} GiB", speed.note]
        parts += [f"polymt is {speed_ratio(speeds['polymt'].seconds, speed.seconds)} times as fast"] * (name in PEERS)
        print(f"{name}: {', '.join(parts)}")


def joined(files: list[Path], characters: int) -> list[tuple[str, ...]]:
    """Each side's lines, joined up to so many characters."""
    documents = [["", ""]]
    for row in zip(*map(read_lines, files), strict=True):
        if max(len(text) + len(line) for text, line in zip(documents[-1], row, strict=True)) > characters:
            documents.append(["", ""])
        documents[-1] = [f"{text} {line}".strip() for text, line in zip(documents[-1], row, strict=True)]
    return list(zip(*filter(all, documents), strict=True))


def as_documents(files: list[Path], folder: Path, characters: int) -> list[str]:
    for code, side in zip(("en", "de"), joined(files, characters), strict=True):
        write_lines(folder / code, side)
    corpora = "[{files: {en: en, de: de}, clean: false}]"
    return [f"data={{root: {folder}, corpora: {corpora}, tokenizer: {{vocab_size: 8000}}}}", "model.max_length=512"]


def measure(arguments: list[str] | None = None) -> dict[str, Speed]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--preset", default="tiny")
    parser.add_argument("--documents", nargs=2, type=Path)
    parser.add_argument("--generated", action="store_true")
    parser.add_argument("--characters", type=int, default=1900, help="of a document; 1900 are about 480 tokens of news")
    parser.add_argument("--vocabulary", type=int, help="more rows in the model's table than the tokenizer has")
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=["transformers"])
    parser.add_argument("--buckets", nargs="+", type=int, default=[2, 3, 5], help="for the peers to choose from")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=3, help="in a round")
    options = parser.parse_args(arguments)

    torch.set_num_threads(options.threads)
    with tempfile.TemporaryDirectory() as name:
        options.folder = folder = Path(name)
        overrides = [f"run_dir={folder}", f"model.preset={options.preset}", f"train.log_every={options.steps}"]
        overrides.append("model.norm=pre")  # as the peers
        if options.generated:
            write_demo_corpus(folder / "text")
            options.documents = [folder / "text/en-de.en", folder / "text/en-de.de"]
        overrides += as_documents(options.documents, folder, options.characters) if options.documents else []
        config = load_config(Path(__file__).parent.parent / "configs/multi30k.yaml", overrides + options.overrides)
        data = data_of_run(config, ThisProcess(config.cluster))
        stage = TrainStage(kind="train", steps=10_000, **config.train.model_dump())
        job = train_job("bench", stage, StageStart(config, data, data.corpora))
        shape = replace(job.model_config, vocab_size=options.vocabulary or job.model_config.vocab_size)
        return compare(replace(job, model_config=shape), options)


if __name__ == "__main__":
    print_speeds(measure())
