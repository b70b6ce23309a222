"""Tables of recordings for configs/speech.yaml, from Debian's packages of Asterisk's telephone prompts.

    python tools/build_speech.py OUT

Each language has one speaker, and a prompt has the same name in all. Prompts are divided by their English text, so
that nothing which is held out is heard or read in training, in any language.
"""

import argparse
import gzip
from pathlib import Path

import regex
from debian import unpacked
from tables import SPLITS, split_of, write_table

LANGUAGES = ("en", "es", "fr", "it", "ru")


def transcripts(share: Path, language: str) -> dict[str, str]:
    """Without those that describe a sound, or have a remark in brackets."""
    path = share / f"doc/asterisk-core-sounds-{language}/core-sounds-{language}.txt.gz"
    rows = (line.partition(":") for line in gzip.decompress(path.read_bytes()).decode("utf-8-sig").splitlines())
    texts = {
        name.strip(): " ".join(text.removeprefix(f" {name}:").split())
        for name, _, text in rows
        if not name.startswith(";")
    }
    return {name: text for name, text in texts.items() if text and not regex.search(r"[\[(<]", text)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out
    share = unpacked(
        [f"asterisk-core-sounds-{code}{kind}" for code in LANGUAGES for kind in ("", "-wav")], out / "packages"
    )
    texts = {code: transcripts(share, code) for code in LANGUAGES}
    names = [name for name in texts["en"] if all(name in own for own in texts.values())]
    by_split = {
        split: [name for name in names if split_of(regex.sub(r"\W", "", texts["en"][name].lower()), 8) == split]
        for split in SPLITS
    }
    for split, own in by_split.items():
        rows = []
        for name in own:
            files = [next(share.glob(f"asterisk/sounds/{code}_*/{name}.wav"), None) for code in LANGUAGES]
            rows.append(
                [
                    *(str(file.relative_to(out)) if file else "" for file in files),
                    *(texts[code][name] for code in LANGUAGES),
                ]
            )
        write_table(out / f"{split}.csv", [*(f"{code}_path" for code in LANGUAGES), *LANGUAGES], rows)


if __name__ == "__main__":
    main()
