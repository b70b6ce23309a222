"""chrF++ on Multi30k's val as it is, in upper case, and with a typo in every tenth word.

    python tools/bench_rough_text.py DATA MODEL...

Both directions between English and German count. In upper case, the references are too.
"""

import argparse
import random
import string
from pathlib import Path
from statistics import fmean

from polymt import Translator
from polymt.text.lines import read_lines
from polymt.text.metrics import sacrebleu_metric


def with_typos(lines: list[str]) -> list[str]:
    """Not by the code that training uses. Short words count too, and a wrong letter is any of the alphabet's."""
    rng, count, result = random.Random(1), 0, []
    for line in lines:
        words = line.split()
        for place, word in enumerate(words):
            if (count := count + 1) % 10 == 0:
                at, letter = rng.randrange(len(word)), rng.choice(string.ascii_lowercase)
                swapped = word[:at] + word[at : at + 2][::-1] + word[at + 2 :]
                words[place] = rng.choice(
                    [swapped, *(word[:at] + new + word[at + 1 :] for new in ("", letter, word[at] + letter))]
                )
        result.append(" ".join(words))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="+")
    options = parser.parse_args()

    texts = {code: list(read_lines(options.data / f"val.{code}.gz")) for code in ("en", "de")}
    upper = {code: [line.upper() for line in lines] for code, lines in texts.items()}
    typos = {code: with_typos(lines) for code, lines in texts.items()}
    for model in options.models:
        translator = Translator.load(model)
        for name, sources, references in (
            ("clean", texts, texts),
            ("upper case", upper, upper),
            ("typos", typos, texts),
        ):
            scores = [
                sacrebleu_metric("chrf", to)
                .corpus_score(translator.translate(sources[source], to), [references[to]])
                .score
                for source, to in (("en", "de"), ("de", "en"))
            ]
            print(f"{model}, {name}: {fmean(scores):.1f}", flush=True)


if __name__ == "__main__":
    main()
