"""What context does on LibreOffice's help, English to German, where each page is a document.

    python tools/bench_context.py OUT

Two models see the same pairs for the same steps, one of them with the pair before.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from build_libreoffice import read_pages
from debian import unpacked

import polymt
from polymt.core.files import write_lines

PAGES = {"valid": slice(30), "test": slice(30, 130), "train": slice(130, None)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--tokens", type=int, default=2_000_000)
    given = parser.parse_args()
    out = given.out.resolve()
    unpacked_help = unpacked(["libreoffice-help-en-us", "libreoffice-help-de"], out / "packages") / "libreoffice/help"
    pages = list(filter(None, ([pair for pair in page if "de" in pair] for page in read_pages(unpacked_help))))
    for split, which in PAGES.items():
        for code in ("en", "de"):
            write_lines(out / f"{split}.{code}", (x for page in pages[which] for x in [*(p[code] for p in page), ""]))

    train, valid, test = (
        [{"files": f"{split}.{{lang}}", "languages": ["en", "de"], "documents": "blank_lines"}]
        for split in ("train", "valid", "test")
    )
    for context in (0, 1):
        stages = {"main": {"kind": "train", "tokens": given.tokens, "directions": ["en-de"], "checkpoint_every": 10**6}}
        stages |= {f"with-{n}": {"kind": "evaluate", "directions": ["en-de"], "context": n} for n in range(context + 1)}
        job = {
            "run_dir": str(out / f"context-{context}"),
            "data": {
                "root": str(out),
                "corpora": train,
                "valid": valid,
                "test": test,
                "tokenizer": {"vocab_size": 4000},
            },
            "model": {"preset": "tiny", "encoder_layers": 2, "decoder_layers": 2, "dropout": 0.05},
            "train": {"batch_tokens": 768, "lr": 0.0045, "warmup": 0.15, "context": context},
            "stages": stages,
        }
        polymt.run(job)
    scored = ("context-0/with-0", "context-1/with-0", "context-1/with-1")
    subprocess.run(
        [sys.executable, "-m", "polymt", "compare", *(f"{name}={out / name}" for name in scored)], check=True
    )


if __name__ == "__main__":
    main()
