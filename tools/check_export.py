"""Exports beside polymt on a whole test set: lines of greedy output that differ, and BLEU.

    python tools/check_export.py RUN SOURCE-TARGET... [--python PYTHON]

Each export is driven by its model card's own example. PYTHON should have transformers and ctranslate2, and no polymt.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from polymt.core.config.stages import Search
from polymt.data.shards.manifest import PreparedData
from polymt.data.text.metrics import score
from polymt.inference.backend import numbered
from polymt.inference.compose import first_attempts
from polymt.inference.options import TranslateOptions
from polymt.inference.search.searcher import Searcher
from polymt.models.io.find import find_model
from polymt.pipeline.stages.export import export

# What is added to the card's example. The limit on length is polymt's, which only a translation that loops reaches.
DRIVER = """
import json, sys
target, lines = json.load(sys.stdin)
print(json.dumps([translate(line, target, {options}) for line, limit in lines]))
"""
OPTIONS = {
    "hf": "num_beams=1, max_length=limit + 2",
    "ctranslate2": "beam_size=1, max_decoding_length=limit + 1",
}


def translated_by_card(python: str, folder: Path, format_: str, tag: str, lines: list[tuple[str, int]]) -> list[str]:
    program = (folder / "README.md").read_text().split("```python\n")[1].split("```")[0]
    command = [python, "-I", "-c", program + DRIVER.format(options=OPTIONS[format_])]
    printed = subprocess.check_output(command, input=json.dumps([tag, lines]), cwd=folder, text=True)
    return json.loads(printed.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("directions", nargs="+")
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--formats", nargs="+", default=list(OPTIONS), choices=list(OPTIONS))
    options = parser.parse_args()

    model, test = find_model(options.run), PreparedData.load(options.run / "data").test[0]
    with tempfile.TemporaryDirectory() as name:
        kinds = [("hf", "float32"), ("ctranslate2", "float32"), ("ctranslate2", "int8")]
        folders = {kind: Path(name) / "-".join(kind) for kind in kinds if kind[0] in options.formats}
        for kind, folder in folders.items():
            export(model, folder, *kind)
        for direction in options.directions:
            source, target = direction.split("-")
            lines, references = test.lines(source), [test.lines(target)]
            ours = first_attempts(Searcher(model)).translate(
                numbered(lines), TranslateOptions(source, target, Search(beam=1))
            )
            ours = [translation.best for translation in ours]
            print(f"{direction}, {len(lines):,} lines: polymt has BLEU {score(ours, references, target).bleu:.2f}")
            limits = [min(3 * len(ids) + 16, model.config.max_length - 2) for ids in model.tokenizer.encode(lines)]
            for (format_, _), folder in folders.items():
                asked = list(zip(lines, limits, strict=True))
                theirs = translated_by_card(options.python, folder, format_, f"<2{target}>", asked)
                different = [(a, b) for a, b in zip(ours, theirs, strict=True) if a != b]
                bleu = score(theirs, references, target).bleu
                print(f"  {folder.name}: BLEU {bleu:.2f}; {len(different)} lines differ", *different[:2], sep="\n    ")


if __name__ == "__main__":
    main()
