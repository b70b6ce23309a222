"""Preparing beside bare SentencePiece encoding on the same cores, its memory, and a producer's speed.

    python tools/bench_data.py MULTI30K_FOLDER [--pairs 1000000 10000000] [--workers 1 2]

Each distinct pair joins two of Multi30k's en-de captions. Preparing is the whole command, from gzipped files, with
Ray's start and a test set to keep out; the tokenizer is given. The peer only encodes text that it has in memory.
"""

import argparse
import gzip
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import sentencepiece

from polymt.core.config.load import to_yaml
from polymt.core.config.stages import TrainStage
from polymt.data.batch import BatchPartitioner
from polymt.data.loader.sampler import plan_mixture
from polymt.data.loader.windows import StreamPlan, Windows, local_feed
from polymt.data.shards.manifest import PreparedData
from polymt.data.text.lines import read_lines

LANGUAGES = ("en", "de")
PEER_PAIRS = 200_000  # its speed does not depend on the corpus's size, so it is timed on this many, before and after


def write_pairs(source: Path, folder: Path, count: int) -> None:
    sides = [read_lines(source / f"train.{language}.gz") for language in LANGUAGES]
    captions = list(dict.fromkeys(zip(*sides, strict=True)))
    firsts, seconds = np.divmod(
        np.random.default_rng(0).choice(len(captions) ** 2, count, replace=False), len(captions)
    )
    for side, language in enumerate(LANGUAGES):
        with gzip.open(folder / f"{language}.gz", "wt", compresslevel=1, encoding="utf-8") as file:
            file.writelines(
                f"{captions[a][side].rstrip('.')}, {captions[b][side]}\n" for a, b in zip(firsts, seconds, strict=True)
            )


def prepare(folder: Path, source: Path, tokenizer: dict[str, object], workers: int) -> tuple[float, int]:
    """Seconds, and the most memory that any one of its processes had."""
    test = {"root": str(source), "files": "test_2016_flickr.{lang}.gz", "languages": list(LANGUAGES)}
    recipe = {"corpora": [{"files": "{lang}.gz", "languages": list(LANGUAGES)}], "test": [test], "tokenizer": tokenizer}
    (folder / "recipe.yaml").write_text(to_yaml(recipe))
    command = [
        sys.executable,
        "-m",
        "polymt",
        "prepare",
        folder / "recipe.yaml",
        folder / "out",
        f"--workers={workers}",
    ]
    began, peak, process = time.perf_counter(), 0, psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(OSError, IndexError, psutil.Error):
            for each in [process, *process.children(recursive=True)]:
                peak = max(peak, int(Path(f"/proc/{each.pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10)
        with suppress(psutil.TimeoutExpired):
            process.wait(0.5)
    assert (folder / "out/manifest.json").exists(), "preparing failed"
    return time.perf_counter() - began, peak


def bare_pairs_per_second(folder: Path, model: Path, threads: int) -> float:
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(model))
    lines = [line for language in LANGUAGES for line in islice(read_lines(folder / f"{language}.gz"), PEER_PAIRS)]
    began = time.perf_counter()
    for at in range(0, len(lines), 10_000):
        pieces.encode(lines[at : at + 10_000], num_threads=threads)
    return len(lines) / 2 / (time.perf_counter() - began)


def measure_stream(data: PreparedData, task: str) -> None:
    stage = TrainStage(kind="train", tasks={task: 1}, steps=1)
    streams = plan_mixture(stage, data.corpora, LANGUAGES, 254)
    plan = StreamPlan(streams, data.tokenizer.folder, 254, stage, (1,))
    windows, began = Windows(plan, BatchPartitioner()), time.perf_counter()
    tokens = sum(windows.steps(window, 0).group_tokens.sum() for window in range(100))
    rate = tokens / (time.perf_counter() - began)

    def first_batch(step: int) -> float:
        began, feed = time.perf_counter(), local_feed(plan, BatchPartitioner(), 0, step)
        next(feed)
        return time.perf_counter() - began

    fresh, resumed = (1000 * min(first_batch(step) for _ in range(5)) for step in (0, 1_000_000))
    print(f"  {task}: {rate / 1e6:.1f}M target tokens/s; first batch in {fresh:.0f} ms, at step 1M in {resumed:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("multi30k", type=lambda path: Path(path).resolve())
    parser.add_argument("--pairs", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as small:
        write_pairs(options.multi30k, Path(small), 50_000)
        prepare(Path(small), options.multi30k, {"vocab_size": 8000}, 1)
        model = Path(small) / "out/tokenizer/sentencepiece.model"
        for count in options.pairs:
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                write_pairs(options.multi30k, folder, count)
                for workers in options.workers:
                    shutil.rmtree(folder / "out", ignore_errors=True)
                    before = bare_pairs_per_second(folder, model, workers)
                    seconds, peak = prepare(folder, options.multi30k, {"path": str(model.parent)}, workers)
                    bare = (before + bare_pairs_per_second(folder, model, workers)) / 2
                    print(
                        f"{count:,} pairs, {workers} workers: {seconds:.0f} s, {count / seconds / bare:.2f} of "
                        f"SentencePiece's {bare:,.0f} a second; the largest process reached {peak / 1e9:.2f} GB",
                        flush=True,
                    )
                for task in ("translate", "denoise"):
                    measure_stream(PreparedData.load(folder / "out"), task)


if __name__ == "__main__":
    main()
