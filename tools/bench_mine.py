"""How well and how fast `polymt mine` finds pairs.

    python tools/bench_mine.py DATA MODEL [--split test_2016_flickr] [--threshold 1.15] [--lines 62500 250000 1000000]

DATA has Multi30k's files. The split's first 1,000 pairs are hidden among 10,000 other lines in each language. With
--lines it also times the search for neighbours, whose vectors are each the sum of two captions'.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import polymt
from polymt.core.config.stages import MINING_THRESHOLD
from polymt.core.files import write_lines
from polymt.data.text.lines import read_lines
from polymt.pipeline.stages.mine import best_pairs

HIDDEN, OTHERS = 1000, 10_000


def print_f1(data: Path, model: str, split: str, threshold: float) -> None:
    hidden, files = [], []
    with tempfile.TemporaryDirectory() as folder:
        for start, code in ((0, "en"), (OTHERS, "de")):
            hidden.append([" ".join(line.split()) for line in read_lines(data / f"{split}.{code}.gz")][:HIDDEN])
            others = list(read_lines(data / f"train.{code}.gz"))[start : start + OTHERS]
            write_lines(Path(folder, code), sorted(hidden[-1] + others))
            files.append(f"{code}={folder}/{code}")
        command = [sys.executable, "-m", "polymt", "mine", model, *files, "--threshold", str(threshold)]
        found = {tuple(row.split("\t")[1:]) for row in subprocess.check_output(command, text=True).splitlines()}
    right = len(found & set(zip(*hidden, strict=True)))
    print(f"{right} of {len(found)} pairs are right: F1 {200 * right / (len(found) + HIDDEN):.1f}")


def print_times(data: Path, model: str, counts: list[int]) -> None:
    vectors = polymt.Translator.load(model).embed(list(read_lines(data / "train.en.gz"))[:OTHERS], source="en")
    vectors, rng = vectors - vectors.mean(0), np.random.default_rng(1)
    for count in counts:
        sums = vectors[rng.integers(OTHERS, size=count)] + vectors[rng.integers(OTHERS, size=count)]
        first, second = np.array_split(sums / np.linalg.norm(sums, axis=1, keepdims=True), 2)
        started = time.process_time()
        best_pairs(first, second, MINING_THRESHOLD)
        print(f"{count:,} lines: {time.process_time() - started:.0f} s of processor time", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("model")
    parser.add_argument("--split", default="test_2016_flickr")
    parser.add_argument("--threshold", type=float, default=MINING_THRESHOLD)
    parser.add_argument("--lines", type=int, nargs="*", default=[], help="in both languages together")
    options = parser.parse_args()

    print_f1(options.data, options.model, options.split, options.threshold)
    if options.lines:
        print_times(options.data, options.model, options.lines)


if __name__ == "__main__":
    main()
