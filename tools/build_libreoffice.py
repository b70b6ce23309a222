"""The second benchmark's text, from LibreOffice's help (MPL-2.0) in Debian 12's packages.

    python tools/build_libreoffice.py OUT

Each page serves one purpose: validation, test, bitext or monolingual text. A paragraph that several pages have counts
for the first, so no monolingual line translates a line of bitext. The languages take the pages for bitext in turn.
These run out once, so about two languages share each.
"""

import argparse
import hashlib
from collections import Counter
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

import lxml.html
import regex
from debian import unpacked

from polymt.core.files import write_lines

PAIRS = {"de": 8000, "fr": 5000, "ja": 3000, "ru": 2000, "es": 1500, "el": 1200}
PAIRS |= {"zh": 1000, "it": 700, "cs": 500, "hu": 400, "nl": 300, "pl": 200}
LOCALES = {"en": "en-US", "zh": "zh-CN"}
HELD_OUT_LINES = {"valid": 200, "test": 400}
WORDS, WORDS_IF_HELD_OUT = range(3, 41), range(8, 31)  # in English; a shorter line's language is hard to identify
MOST_HELD_OUT_OF_A_PAGE = 4

Paragraph = dict[str, str]  # by language, where it is translated


def texts_by_id(page: Path) -> dict[str, str]:
    """Text that differs by operating system or by program is given in every version at once, and is left out."""
    if not page.exists():
        return {}
    tree = lxml.html.fromstring(page.read_text(encoding="utf-8"))
    elements = tree.xpath("//*[starts-with(@id, 'par_id') or starts-with(@id, 'hd_id')][not(.//*[@hidden])]")
    counts = Counter(element.get("id") for element in elements)
    return {each.get("id"): " ".join(each.text_content().split()) for each in elements if counts[each.get("id")] == 1}


def words_of(text: str) -> list[str]:
    return regex.findall(r"\p{L}+", text.lower())


def is_translated(text: str, english: str) -> bool:
    """An untranslated paragraph stays in English, though a menu's name in it may not."""
    words, english_words = words_of(text), set(words_of(english))
    return sum(word in english_words for word in words) < 0.6 * len(words)


def read_pages(help_folder: Path) -> Iterator[list[Paragraph]]:
    """In an order that looks random, and is the same everywhere."""
    folders = {code: help_folder / LOCALES.get(code, code) / "text" for code in ("en", *PAIRS)}
    names = [page.relative_to(folders["en"]).as_posix() for page in folders["en"].rglob("*.html")]
    seen = set()
    for name in sorted(names, key=lambda name: hashlib.sha256(name.encode()).digest()):
        texts, page = {code: texts_by_id(folder / name) for code, folder in folders.items()}, []
        for key, english in texts["en"].items():
            if len(words := tuple(words_of(english))) in WORDS and words not in seen:
                seen.add(words)
                found = {code: texts[code].get(key, "") for code in PAIRS}
                page.append({"en": english} | {code: it for code, it in found.items() if is_translated(it, english)})
        yield page


def held_out(pages: Iterator[list[Paragraph]], count: int) -> list[Paragraph]:
    """Paragraphs that every language has. The rest of their pages is not used."""
    chosen = []
    while len(chosen) < count:
        suitable = [each for each in next(pages) if len(each) > len(PAIRS)]
        chosen += [each for each in suitable if len(words_of(each["en"])) in WORDS_IF_HELD_OUT][
            :MOST_HELD_OUT_OF_A_PAGE
        ]
    return chosen[:count]


def bitext(pages: Iterator[list[Paragraph]], language: str) -> list[Paragraph]:
    chosen = []
    while len(chosen) < PAIRS[language]:
        chosen += [paragraph for paragraph in next(pages) if language in paragraph]
    return chosen[: PAIRS[language]]


def build(help_folder: Path, out: Path) -> None:
    def write(name: str, paragraphs: list[Paragraph], languages: list[str]) -> None:
        for code in languages:
            write_lines(out / f"{name}.{code}", lines := [each[code] for each in paragraphs if code in each])
            print(f"{name}.{code}: {len(lines):,} lines")

    pages = read_pages(help_folder)
    for name, count in HELD_OUT_LINES.items():
        write(name, held_out(pages, count), ["en", *PAIRS])
    rest = list(pages)
    for_mono, for_bitext = rest[: len(rest) // 3], cycle(rest[len(rest) // 3 :])
    for language in PAIRS:
        write(f"en-{language}", bitext(for_bitext, language), ["en", language])
    # English gets none, which would be the translation of all the others'. It has the bitexts' sides.
    write("mono", [paragraph for page in for_mono for paragraph in page], list(PAIRS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out
    packages = [f"libreoffice-help-{LOCALES.get(code, code).lower()}" for code in ("en", *PAIRS)]
    build(unpacked(packages, out / "packages") / "libreoffice/help", out)


if __name__ == "__main__":
    main()
