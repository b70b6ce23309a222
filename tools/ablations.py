"""What each method adds on Multi30k, scored on the first 300 lines of its validation set with greedy search.

    python tools/ablations.py OUT [GROUP or GROUP/VARIANT]... [--root DATA] [--start RUN/bitext] [--precision bf16]

`design` and `pretraining` train small models from scratch. `branch` continues --start, the benchmark's model after its
bitext stage, and `decoding` only scores it. Finished variants are kept, and each group ends
with its `polymt compare` table, against its first variant.
"""

import argparse
import subprocess
import sys
from itertools import permutations
from pathlib import Path

import polymt

CONFIG = Path(__file__).parent.parent / "configs/multi30k.yaml"
SCORES = "scores: {kind: evaluate, split: valid, lines: 300, search: {beam: 1}}"


def from_scratch(pretraining: str | None = None, tokens: int = 500_000) -> list[str]:
    first = f"pretrain: {{kind: train, tasks: {{{pretraining}: 1}}, tokens: 200_000}}, " if pretraining else ""
    stages = f"stages={{{first}bitext: {{kind: train, tokens: {tokens}}}, {SCORES}}}"
    return [stages, "model.norm=pre", "train={batch_tokens: 768, lr: 0.004, warmup: 0.2, checkpoint_every: 5000}"]


def branch(synthetic: str | None = None, train: str = "", lines: int = 6000, tokens: int = 120_000) -> list[str]:
    made = "" if synthetic is None else f"synthetic: {{kind: backtranslate, lines: {lines}}}, "
    stages = f"stages={{{made}final: {{kind: train, tokens: {tokens}}}, {SCORES}}}"
    changes = [f"stages.{name}.{change}" for name, change in (("synthetic", synthetic), ("final", train)) if change]
    share = ["stages.final.synthetic_share=0.8"] * bool(made)
    return [stages, "train={batch_tokens: 1024, lr: 0.001, checkpoint_every: 5000}", *share, *changes]


def decoding(search: str) -> list[str]:
    unpaired = [f"{source}-{target}" for source, target in permutations(["cs", "de", "fr"], 2)]
    return [f"stages={{{SCORES}}}", f"stages.scores.search={search}", f"stages.scores.directions={unpaired}"]


VARIANTS = {
    "design/reference": from_scratch(),
    "design/encoder-tag": [*from_scratch(), "data.tokenizer.target_tag=encoder"],
    "design/decoder-tag": [*from_scratch(), "data.tokenizer.target_tag=decoder"],
    "design/source-tag": [*from_scratch(), "data.tokenizer.source_tag=true"],
    "design/post-norm": [*from_scratch(), "model.norm=post"],
    "pretraining/none": [*from_scratch(tokens=700_000), "model.source_gain=6"],
    **{
        f"pretraining/{task}": [*from_scratch(task), "model.source_gain=6"]
        for task in ("denoise", "span_corruption", "mlm")
    },
    "branch/bitext": branch(),
    "branch/consistency": branch(train="consistency=0.25"),
    "branch/minimum-risk": branch(train="minimum_risk={samples: 4}", tokens=30_000),
    "branch/greedy": branch(""),
    "branch/beam": branch("search={beam: 4}"),
    "branch/sampling": branch("search={sample: true}"),
    "branch/top-k": branch("search={sample: true, top_k: 10}"),
    "branch/noised-beam": [*branch("search={beam: 4}"), "stages.synthetic.noise=true"],
    "branch/tagged": branch("tag=true"),
    "branch/unfiltered": branch("filter=false"),
    "branch/share-by-temperature": branch("", "synthetic_share=null"),
    "branch/greedy-consistency": branch("", "consistency=0.25"),
    "branch/two-rounds": branch("rounds=2", lines=3000, tokens=60_000),
    "decoding/greedy": decoding("{beam: 1}"),
    "decoding/contrast": decoding("{beam: 1, contrast: 0.1}"),
    "decoding/mbr": decoding("{mbr: 8}"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*", default=["design", "pretraining", "branch", "decoding"])
    parser.add_argument("--root", help="a folder with Multi30k's files; by default they are downloaded")
    parser.add_argument("--start", type=Path, default=Path("runs/multi30k/bitext"))
    parser.add_argument("--precision", default="auto")
    options = parser.parse_args()

    for wanted in options.names:
        names = [name for name in VARIANTS if wanted in (name, name.partition("/")[0])]
        for name in names:
            overrides = [f"run_dir={options.out / name}", *VARIANTS[name], f"train.precision={options.precision}"]
            if name.startswith(("branch/", "decoding/")):
                overrides += [f"model.init={options.start}", f"data={options.start.parent / 'data'}"]
            elif options.root:
                overrides.append(f"data.root={options.root}")
            polymt.run(CONFIG, overrides)
        if len(names) > 1:
            runs = [str(options.out / name) for name in names]
            subprocess.run([sys.executable, "-m", "polymt", "compare", *runs], check=True)


if __name__ == "__main__":
    main()
