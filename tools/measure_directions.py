"""Peak memory of training and validating on a multi-way corpus, by its number of languages.

    python tools/measure_directions.py TEXT [--languages 10 100] [--valid 100] [--preset tiny]

TEXT has a sentence on each line. Each made-up language spells it with the letters shifted. A run takes three steps in
every direction, writes a checkpoint and validates every direction, in a process of its own; preparing is not counted.
"""

import argparse
import os
import string
import subprocess
import sys
import tempfile
import time
from itertools import islice, product
from pathlib import Path

from polymt.core.config.load import to_yaml
from polymt.core.files import write_lines
from polymt.data.text.lines import read_lines
from polymt.training.logging.metrics import read_metrics

LINES = 2000
CODES = [f"q{a}{b}" for a, b in product("abcdefghijklmnopqrst", string.ascii_lowercase)]  # for private use


def write_job(text: list[str], languages: int, valid: int, model: dict[str, object], folder: Path) -> Path:
    letters = string.ascii_lowercase
    for number, code in enumerate(CODES[:languages]):
        spelling = str.maketrans(letters, letters[number % 26 :] + letters[: number % 26])
        write_lines(folder / code, (f"{line.translate(spelling)} {number}" for line in text))
    files = {"files": "{lang}", "languages": CODES[:languages]}
    job = {
        "run_dir": str(folder / "run"),
        "data": {
            "corpora": [files | {"name": "all", "lines": f"{valid + 1}-", "clean": False}],
            "valid": [files | {"name": "all", "lines": f"1-{valid}"}],
            "tokenizer": {"vocab_size": 8000, "sample_lines": 40_000},
        },
        "model": model,
        "train": {"batch_tokens": 2048},
        "cluster": {"device": "cpu", "threads": 1},
        "stages": {"main": {"kind": "train", "steps": 3}},
    }
    (folder / "job.yaml").write_text(to_yaml(job))
    return folder / "job.yaml"


def peak_bytes(job: Path) -> int:
    command = [sys.executable, "-m", "polymt", "run", str(job)]
    subprocess.run([*command, "--only", "data"], check=True, capture_output=True)
    process = subprocess.Popen(command)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, "the run failed"
    return usage.ru_maxrss << 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--languages", type=int, nargs="+", default=[10, 100])
    parser.add_argument("--valid", type=int, default=100, help="lines in each language")
    parser.add_argument("--preset", default="tiny")
    options = parser.parse_args()

    text = list(islice(read_lines(options.text), LINES))
    for languages in options.languages:
        with tempfile.TemporaryDirectory() as name:
            began, folder = time.monotonic(), Path(name)
            peak = peak_bytes(write_job(text, languages, options.valid, {"preset": options.preset}, folder))
            validated = sum(key.startswith("valid_perplexity/") for key in read_metrics(folder / "run")[-1])
        print(f"{languages} languages, {validated:,} directions: {peak / 1e9:.2f} GB, {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
