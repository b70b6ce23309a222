"""Files of one language whose texts have keys, by which another language's file is paired with them."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import IO

import regex

from polymt.core.errors import PolymtError
from polymt.data.formats import ass, docx
from polymt.data.formats.base import MOST_BYTES, Row, TextFile, too_large, unusable, whole_content
from polymt.data.formats.strings import Value, below_language, parse_json, parse_yaml, strings_in
from polymt.data.formats.xml_tree import parse_xml

Texts = dict[Hashable, str]


def _document(stream: IO[bytes], file: TextFile) -> str:
    lines, size = [], 0
    for line in file.lines(stream):
        lines.append(line)
        if (size := size + len(line) + 1) > MOST_BYTES:
            raise too_large(file.name)
    return "\n".join(lines)


def _strings(parse: Callable[[str, str], Value], stream: IO[bytes], file: TextFile) -> Texts:
    root = below_language(parse(_document(stream, file), file.name), file.columns[0].language)
    texts = {keys: value.text for keys, value, _ in strings_in(root)}
    return {keys: unusable("malformed") if regex.search(r"[\0\p{Cs}]", text) else text for keys, text in texts.items()}


def _dialogue(stream: IO[bytes], file: TextFile) -> Texts:
    """By their times."""
    document, texts, seen = _document(stream, file), Texts(), Counter[Hashable]()
    for start, stop, begins, ends, _ in ass.dialogues(document, file.name):
        seen[begins, ends] += 1
        text = regex.sub(ass.OVERRIDE, "", document[start:stop])
        texts[begins, ends, seen[begins, ends]] = regex.sub(r"\\[Nnh]", " ", text)
    return texts


def _paragraphs(stream: IO[bytes], file: TextFile) -> Texts:
    """By their places among those with text."""
    texts = Texts()
    with docx.opened(whole_content(stream, file.name), file.name) as archive:
        for part in docx.text_parts(archive):
            root = parse_xml(document := archive.read(part).decode("utf-8-sig"), f"{file.name}::{part}")
            found = (docx.text_of(element, document) for element in root.walk() if element.tag == f"{root.prefix}p")
            texts |= {(part, number): text for number, text in enumerate(filter(str.strip, found))}
    return texts


READERS: dict[str | None, Callable[[IO[bytes], TextFile], Texts]] = {
    "json": partial(_strings, parse_json),
    "yaml": partial(_strings, parse_yaml),
    "ass": _dialogue,
    "docx": _paragraphs,
}


def paired_by_key(files: Sequence[TextFile], sides: Sequence[Texts]) -> Iterator[Row]:
    names = " and ".join(file.name for file in files)
    if any(file.format == "docx" for file in files) and any(side.keys() != sides[0].keys() for side in sides):
        counts = " and ".join(f"{len(side):,}" for side in sides)
        raise PolymtError(f"{names} are paired paragraph by paragraph, but their {counts} paragraphs do not correspond")
    if not any(all(key in side for side in sides) for key in sides[0]):
        raise PolymtError(f"{names} have no {'times' if files[0].format == 'ass' else 'keys'} in common")
    for key in {key: None for side in sides for key in side}:
        yield [side.get(key, unusable("missing_language")) for side in sides]
