"""Every kind of system on Multi30k, English to German, in one table; and the language models in a second.

    python tools/compare_systems.py DATA OUT [SYSTEM...]

The neural ones get the same tokens. Each one's rate is chosen by its validation loss after a fifth of them. Work in
OUT is kept, so systems may be run side by side; without any SYSTEM, it runs what is left and prints the tables.
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tabulate import tabulate

import polymt
from polymt.core.files import read_json, write_json
from polymt.data.shards.manifest import PreparedData
from polymt.data.text.metrics import sacrebleu_metric

CONFIGS = Path(__file__).resolve().parent.parent / "configs"
TOKENS, SHARE_FOR_TUNING, RATES = 1_500_000, 0.2, (0.004, 0.008, 0.016)
LSTM = "architecture: lstm, attention:"
TRANSLATORS = {
    "rules": f"method: rules, rules: {CONFIGS}/rules/en-de.yaml",
    "words": "method: words",
    "phrases": "method: phrases",
    "lstm-none": f"{LSTM} none",
    "lstm-bahdanau": f"{LSTM} bahdanau",
    "lstm-luong": f"{LSTM} luong",
    "conv": "architecture: conv, kernel_width: 3",
    "transformer": "architecture: transformer",
}
ENSEMBLE = ("transformer", "lstm-bahdanau", "conv")
LANGUAGE_MODELS = {
    "ngram": "method: ngram",
    "lstm-lm": "architecture: lstm, encoder_layers: 0",
    "transformer-lm": "encoder_layers: 0",
}
LENGTHS = {"up to 10 words": range(11), "11 to 15": range(11, 16), "over 15": range(16, 1000)}


def kept(path: Path, measure: Callable[[], dict]) -> dict:
    if not path.exists():
        write_json(path, measure())
    return read_json(path)


def run(out: Path, name: str, overrides: list[str]) -> Path:
    return polymt.run(
        CONFIGS / "multi30k_en_de.yaml", [f"data={out}/prepared/data", f"run_dir={out / name}", *overrides]
    )


def neural(name: str, tokens: int, rate: float) -> list[str]:
    model = (TRANSLATORS | LANGUAGE_MODELS)[name]
    task = "tasks: {lm: 1}, languages: [de]" if name in LANGUAGE_MODELS else "directions: [en-de]"
    stages = f"stages={{main: {{kind: train, {task}, tokens: {tokens}, lr: {rate}}}}}"
    return [stages, *(f"model.{setting.replace(': ', '=')}" for setting in model.split(", "))]


def validation_loss(out: Path, name: str, rate: float) -> float:
    folder = run(out, f"tuning/{name}-{rate}", neural(name, int(SHARE_FOR_TUNING * TOKENS), rate))
    return json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["valid_loss"]


def train(out: Path, name: str) -> dict:
    settings, rate = (TRANSLATORS | LANGUAGE_MODELS)[name], None
    if settings.startswith("method"):
        only = "languages: [de]" if name in LANGUAGE_MODELS else "directions: [en-de]"
        overrides = [f"stages={{main: {{kind: baseline, {settings}, {only}}}}}"]
    else:
        rate = min(RATES, key=partial(validation_loss, out, name))
        overrides = neural(name, TOKENS, rate)
    began = time.process_time()
    run(out, name, overrides)
    return {"rate": rate, "training, s": round(time.process_time() - began)}


def translation_scores(out: Path, members: tuple[str, ...]) -> dict:
    (test,), translator = (
        PreparedData.load(out / "prepared/data").test,
        polymt.Translator.load(*(out / m for m in members)),
    )
    sources, references, began = test.lines("en"), test.lines("de"), time.process_time()
    lines = translator.translate(sources, "de", source="en", split=False)
    scores = {"translating, s": round(time.process_time() - began)}
    scores["chrF++"] = sacrebleu_metric("chrf", "de", references).corpus_score(lines, None).score
    for title, lengths in ({"BLEU": range(1000)} | LENGTHS).items():
        rows = [row for row, source in enumerate(sources) if len(source.split()) in lengths]
        bleu = sacrebleu_metric("bleu", "de", [references[row] for row in rows])
        scores[title] = bleu.corpus_score([lines[row] for row in rows], None).score
    return scores


def bits(out: Path, name: str) -> dict:
    folder = polymt.run(out / name / "config.yaml", ["stages.scores={kind: evaluate, languages: [de]}"])
    return {"bits per character": read_json(folder / "scores/perplexity.json")[0]["bits_per_character"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("systems", nargs="*")
    options = parser.parse_args()

    out, tables = options.out.resolve(), ([], [])
    if not (out / "prepared/config.yaml").exists():
        polymt.run(
            CONFIGS / "multi30k_en_de.yaml", [f"data.root={options.data}", f"run_dir={out}/prepared"], only="data"
        )
    for name in options.systems or [*TRANSLATORS, "ensemble", *LANGUAGE_MODELS]:
        trained = {} if name == "ensemble" else kept(out / f"{name}.training.json", partial(train, out, name))
        members = ENSEMBLE if name == "ensemble" else (name,)
        measure = partial(bits, out, name) if name in LANGUAGE_MODELS else partial(translation_scores, out, members)
        tables[name in LANGUAGE_MODELS].append({"system": name} | trained | kept(out / f"{name}.scores.json", measure))
    for rows in filter(None, tables):
        formats = ["g" if key == "rate" else ".3f" if key.startswith("bits") else ".1f" for key in rows[0]]
        print(f"\n{tabulate(rows, 'keys', 'github', floatfmt=formats)}")


if __name__ == "__main__":
    main()
