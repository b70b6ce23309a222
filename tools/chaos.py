"""Kill a small job with SIGKILL at random moments in every stage, and compare its end with an unbroken run's.

    python tools/chaos.py [--kills 20] [--seed 1] [KEY=VALUE...]

The job is a shortened demo, with dropout and sampled back-translation. Each kill takes the job's whole process tree.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from polymt.training.logging.meter import TIMING_KEYS
from polymt.training.logging.metrics import read_metrics

STAGES = ["data", "pretrain", "bitext", "before", "synthetic", "final", "after"]
JOB = [
    "model={encoder_layers: 1, decoder_layers: 1, width: 48, feed_forward: 96, heads: 2, dropout: 0.1, max_length: 64}",
    "train={batch_tokens: 384, lr: 0.008, log_every: 3, checkpoint_every: 20}",
    "stages.pretrain.steps=100",
    "stages.bitext.steps=300",
    "stages.synthetic.lines=8000",
    "stages.synthetic.search={sample: true, top_k: 5}",
    "stages.final.steps=100",
    "stages.final.result=average",
    "cluster.threads=1",
]


def current_stage(run: Path) -> str | None:
    """The last stage whose folder exists."""
    return next((stage for stage in reversed(STAGES) if (run / stage).exists()), None)


def start(run: Path, overrides: list[str]) -> subprocess.Popen[bytes]:
    with run.with_suffix(".log").open("wb") as log:
        return subprocess.Popen([sys.executable, "-m", "polymt", "demo", run, *JOB, *overrides], stdout=log, stderr=log)


def finish(process: subprocess.Popen[bytes], run: Path) -> Counter[str]:
    """Wait for the job. Returns the seconds that it spent in each stage."""
    spent: Counter[str] = Counter()
    while process.poll() is None:
        began = time.monotonic()
        time.sleep(0.02)
        spent[current_stage(run) or ""] += time.monotonic() - began  # type: ignore[assignment]
    if process.returncode:
        sys.exit(run.with_suffix(".log").read_text())
    return spent


def kill_in(stage: str, delay: float, run: Path, overrides: list[str]) -> str:
    """Start the job, and kill it `delay` seconds after it has begun to write in `stage` or later."""
    began, process = time.time(), start(run, overrides)

    def writing() -> bool:
        folders = [run / name for name in STAGES[STAGES.index(stage) :]]
        with suppress(FileNotFoundError):
            return any(path.stat().st_mtime > began for folder in folders for path in folder.glob("*"))
        return True

    while process.poll() is None and not writing():
        time.sleep(0.02)
    time.sleep(delay)
    if process.poll() is not None:
        finish(process, run)
        return "after the end"
    for each in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()
    return str(current_stage(run))


def results(run: Path) -> dict[str, object]:
    patterns = ("*.safetensors", "scores.json", "*.txt", "*.tar")
    files = {str(path.relative_to(run)): path.read_bytes() for pattern in patterns for path in run.rglob(pattern)}
    return files | {"metrics.jsonl": [row | dict.fromkeys(TIMING_KEYS) for row in read_metrics(run)]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()

    rng = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as folder:
        whole, broken = Path(folder) / "whole", Path(folder) / "broken"
        spent = finish(start(whole, options.overrides), whole)
        planned = Counter(STAGES[n % len(STAGES)] for n in range(options.kills))
        landed: Counter[str] = Counter()
        for stage in STAGES:
            for _ in range(planned[stage]):
                landed[kill_in(stage, rng.uniform(0, spent[stage] / planned[stage]), broken, options.overrides)] += 1
        finish(start(broken, options.overrides), broken)
        expected, found = results(whole), results(broken)

    print("Kills:", ", ".join(f"{count} in {stage}" for stage, count in landed.items()))
    if different := sorted(name for name in expected | found if expected.get(name) != found.get(name)):
        sys.exit(f"These differ from the unbroken run's: {', '.join(different)}")
    if landed["after the end"]:
        sys.exit("The job ended before every kill had landed. Try another --seed.")
    print(f"All {len(expected)} files of weights, optimizer state, shards and scores are equal, bit for bit.")


if __name__ == "__main__":
    main()
