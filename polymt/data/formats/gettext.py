"""gettext's PO files."""

from collections.abc import Iterator
from typing import IO

import regex
from babel.messages.catalog import Catalog, Message
from babel.messages.pofile import PoFileError, PoFileParser

from polymt.data.formats.base import Row, TextFile, unusable
from polymt.data.formats.records import Record, pick_fields
from polymt.data.formats.xml import other_language

_OPENS_ENTRY = regex.compile(r"(?:#~\s*)?(?:msgctxt|msgid)[\s\"]|#(?!~)")
_TRANSLATION = regex.compile(r"(?:#~\s*)?msgstr")
_WHOLE_LINE = regex.compile(r'#.*|(?:msg\w+(?:\[\d\])? +)?"(?:[^"\\\0]|\\.)*+"', regex.DOTALL)
_HEADER = regex.compile(r'^msgid ""\nmsgstr', regex.MULTILINE)
_LANGUAGE = regex.compile(
    r'(?<="|\\n)(X-Source-Language|Language): *([\w-]+)[^@\\"]*(@latin|@cyrillic)?', regex.IGNORECASE
)
_SCRIPTS = {"@latin": "-Latn", "@cyrillic": "-Cyrl"}


def _entries(lines: Iterator[str]) -> Iterator[tuple[int, list[str]]]:
    """Each is parsed alone, so that a malformed one loses no other, and no catalog is held in memory."""
    first, entry, is_translated = 1, list[str](), False
    for number, line in enumerate(map(str.strip, lines), 1):
        if is_translated and _OPENS_ENTRY.match(line):
            yield first, entry
            entry, is_translated = [], False
        if line:
            first = first if entry else number
            entry.append(line)
            is_translated = is_translated or _TRANSLATION.match(line) is not None
    if not all(line.startswith("#") for line in entry) or is_translated:
        yield first, entry


def _parsed(entry: list[str]) -> tuple[Message, bool]:
    """The message, and whether it is obsolete."""
    catalog = Catalog()
    catalog.mime_headers = [("Plural-Forms", "nplurals=10; plural=n;")]
    PoFileParser(catalog, abort_invalid=True).parse(entry)
    (message,) = [entry for entry in catalog if entry.id] or catalog.obsolete.values()
    return message, bool(catalog.obsolete)


def _pairs(message: Message) -> list[tuple[str, str]]:
    """Of plural forms, the first translates the singular and the last the plural."""
    if isinstance(message.id, str):
        return [(message.id, str(message.string))]
    forms = [form for form in message.string or () if form] or [""]
    return [(message.id[0], forms[0]), (message.id[1], forms[-1])]


def _records(stream: IO[bytes], file: TextFile) -> Iterator[Record]:
    source, target = "en", other_language(file, "en")
    for line, entry in _entries(file.lines(stream)):
        if _HEADER.search(text := "\n".join(entry)):
            named = {key.lower(): code + _SCRIPTS.get(script, "") for key, code, script in _LANGUAGE.findall(text)}
            source = named.get("x-source-language", "en")
            target = named.get("language") or other_language(file, source)
            continue
        try:
            if not all(map(_WHOLE_LINE.fullmatch, entry)):
                raise ValueError
            message, is_obsolete = _parsed(entry)
        except (PoFileError, ValueError, IndexError):
            yield file.malformed(line, "not a valid PO entry", text.replace("\0", ""))
            continue
        for original, translation in _pairs(message):
            if is_obsolete or message.fuzzy or not translation.strip():
                reason = "obsolete" if is_obsolete else "fuzzy" if translation.strip() else "untranslated"
                translation = unusable(reason, translation)
            yield {source: original, target: translation, "msgid": original, "msgstr": translation}


def read_catalog(stream: IO[bytes], file: TextFile) -> Iterator[Row]:
    return pick_fields(_records(stream, file), file)
