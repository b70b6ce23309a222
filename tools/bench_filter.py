"""How much of the BLEU that noisy pairs cost a filter stage wins back.

    python tools/bench_filter.py DATA OUT [RUN...]

DATA has Multi30k's files. A tenth of the German lines each become another line, half of themselves, or French. The runs
are `clean`, `noisy`, and `filtered`, which starts anew on the 70% that the noisy model rates best.
"""

import argparse
import random
from pathlib import Path

import polymt
from polymt.core.files import write_lines
from polymt.data.text.lines import read_lines

CONFIG = Path(__file__).parent.parent / "configs/multi30k_en_de.yaml"


def write_noisy(data: Path, path: Path) -> None:
    german, french = (list(read_lines(data / f"train.{code}.gz")) for code in ("de", "fr"))
    rng, noisy = random.Random(1), []
    for line, in_french in zip(german, french, strict=True):
        words = line.split()
        noisy.append(rng.choice([rng.choice(german), " ".join(words[: len(words) // 2]), in_french, *[line] * 7]))
    write_lines(path, noisy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("runs", nargs="*", default=["clean", "noisy", "filtered"])
    options = parser.parse_args()

    out = options.out.resolve()
    write_noisy(options.data, out / "noisy.de")
    sift = f"sift: {{kind: filter, teacher: {out}/noisy, keep: 0.7}}"
    stages = f"stages={{{sift}, main: {{kind: train, tokens: 1_500_000}}, scores: {{kind: evaluate, split: valid}}}}"
    changes = {
        "clean": [],
        "noisy": [f"data.corpora.0.files.de={out}/noisy.de"],
        "filtered": [f"data={out}/noisy/data", stages],
    }
    for name in options.runs:
        polymt.run(CONFIG, [f"data.root={options.data}", f"run_dir={out / name}", *changes[name]])


if __name__ == "__main__":
    main()
