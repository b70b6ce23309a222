"""How well and how fast `polymt mine` finds pairs.

    python tools/bench_mine.py DATA MODEL [--split test_2016_flickr] [--threshold 1.15] [--lines 62500 250000 1000000]

DATA has Multi30k's files. The split's first 1,000 pairs are hidden among 10,000 other lines in each language. With
--lines it also times all but the embedding, on lines that each join two captions and have the sum of their vectors.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from polymt.convert.from_transformers import named_model
from polymt.core.config.stages import MINING_THRESHOLD
from polymt.core.files import write_lines
from polymt.core.ragged import Ragged
from polymt.data.text.lines import read_lines
from polymt.inference.teacher import Teacher
from polymt.pipeline.stages.mine import Embedded, mined_pairs

HIDDEN, OTHERS, CAPTIONS = 1000, 10_000, 5000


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
    saved, captions, rng = named_model(model), [], np.random.default_rng(1)
    teacher = Teacher(saved, saved.tokenizer, 256, "cpu")
    for code in ("en", "de"):
        texts = Ragged.of(saved.tokenizer.encode(list(read_lines(data / f"train.{code}.gz"))[:CAPTIONS]))
        captions.append(Embedded(code, texts, teacher.embed(texts, code)))
    for count in counts:
        chosen, both = rng.integers(CAPTIONS, size=(2, 2, count // 2)), []
        chosen[1, :, : count // 20] = chosen[0, :, : count // 20]  # a tenth have a translation
        for (code, texts, vectors), (a, b) in zip(captions, chosen, strict=True):
            both.append(Embedded(code, texts.take(a).followed_by(texts.take(b)), vectors[a] + vectors[b]))
        started = time.process_time()
        mined_pairs(teacher, *both, MINING_THRESHOLD)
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
