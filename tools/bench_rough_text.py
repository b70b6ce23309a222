"""chrF++ on Multi30k as it is, in upper case and title case, run together, and with a typo in every tenth word.

    python tools/bench_rough_text.py DATA MODEL...

Both directions between English and German count. In upper case, the references are too.
Then every direction of the model is scored, without `--from`.
"""

import argparse
import random
import string
from functools import partial
from itertools import permutations
from pathlib import Path
from statistics import fmean

from polymt import Translator
from polymt.data.text.lines import read_lines
from polymt.data.text.metrics import score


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


def run_together(lines: list[str]) -> list[str]:
    """Five lines at a time, without punctuation."""
    bare = [(line[0].lower() + line[1:]).replace(".", "").replace(",", "") for line in lines]
    return [" ".join(bare[at : at + 5]) for at in range(0, len(bare), 5)]


def print_routes(translator: Translator, data: Path, name: str) -> None:
    texts = {code: list(read_lines(data / f"{name}.{code}.gz")) for code in translator.languages}
    for source, to in permutations(texts, 2):
        for way in [{}] if "en" in (source, to) else [{}, {"direct": True}]:
            found = score(translator.translate(texts[source], to, **way), [texts[to]], to, texts)
            print(f"{source}-{to}{', direct' if way else ''}: {found.chrf:.1f}, {found.off_target:.1f}% off target")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--set", default="val")
    options = parser.parse_args()

    texts = {code: list(read_lines(options.data / f"{options.set}.{code}.gz")) for code in ("en", "de")}
    changes = {  # of the sources, and of the references
        "clean": (list, list),
        "upper case": (partial(map, str.upper), partial(map, str.upper)),
        "title case": (partial(map, str.title), list),
        "run together": (run_together, run_together),
        "typos": (with_typos, list),
    }
    for model in options.models:
        translator = Translator.load(model)
        for name, (of_sources, of_references) in changes.items():
            scores = [
                score(translator.translate(of_sources(texts[source]), to), [list(of_references(texts[to]))], to).chrf
                for source, to in (("en", "de"), ("de", "en"))
            ]
            print(f"{model}, {name}: {fmean(scores):.1f} ({scores[0]:.1f} and {scores[1]:.1f})", flush=True)
        print_routes(translator, options.data, options.set)


if __name__ == "__main__":
    main()
