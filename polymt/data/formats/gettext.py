"""gettext's PO files."""

import codecs
from collections.abc import Iterator
from typing import IO, NamedTuple

import regex

from polymt.core.errors import PolymtError
from polymt.data.formats.base import Row, TextFile, unusable
from polymt.data.formats.records import Record, pick_fields
from polymt.data.formats.xml import other_language

_OPENS_ENTRY = regex.compile(r"(?:#~\s*)?(?:msgctxt|msgid)[\s\"]|#(?!~)")
_TRANSLATION = regex.compile(r"(?:#~\s*)?msgstr")
_STRING = regex.compile(r'"((?:[^"\\\n\0]++|\\.)*+)"')
_GAP = r"(?:\s|#~(?!\|))*+"  # an obsolete entry has that before each line
_STRINGS = rf"(?:{_GAP}{_STRING.pattern.replace('((', '(?:(', 1)})++"
_COMMENTS = r"(?:\s*+#(?!~\s*+msg).*+)*+"
_ENTRY = regex.compile(
    rf"\s*+(?<all>(?<comments>{_COMMENTS})\s*+(?<keys>(?<obsolete>#~)?{_GAP}"
    rf"(?:msgctxt(?<context>{_STRINGS}){_GAP})?msgid(?<id>{_STRINGS})(?:{_GAP}msgid_plural(?<plural>{_STRINGS}))?)"
    rf"{_GAP}(?<forms>(?:{_GAP}msgstr(?(plural)\[\d+\])(?<form>{_STRINGS}))++))"
)
_END = regex.compile(rf"{_COMMENTS}\s*+")
_ESCAPES = regex.compile(r"(?:\\(?:[0-7]{1,3}|x[\da-fA-F]{2}|[abfnrtv\\\"']))++")
_QUOTING = {code: f"\\{code:03o}" for code in (*range(32), 127)}
_QUOTING |= {ord(sign): f"\\{letter}" for sign, letter in zip('\a\b\f\n\r\t\v\\"', 'abfnrtv\\"', strict=True)}
_LANGUAGE = regex.compile(r"([\w-]*)[^@]*(@latin|@cyrillic)?")
_SCRIPTS = {"@latin": "-Latn", "@cyrillic": "-Cyrl"}


def quoted(text: str) -> str:
    return f'"{text.translate(_QUOTING)}"'


def _unquoted(strings: str) -> str:
    def meant(escapes: regex.Match[str]) -> str:
        return codecs.decode(escapes[0], "unicode_escape").encode("latin-1", "replace").decode(errors="replace")

    return "".join(_ESCAPES.sub(meant, text) if "\\" in text else text for text in _STRING.findall(strings))


class Entry(NamedTuple):
    context: str | None
    msgid: str
    plural: str | None
    forms: list[str]
    flags: list[str]
    is_obsolete: bool
    start: int  # in the text that it was read from
    keys_start: int
    forms_start: int
    stop: int

    @classmethod
    def of(cls, found: regex.Match[str]) -> "Entry":
        context, plural = (found[name] and _unquoted(found[name]) for name in ("context", "plural"))
        flags = ",".join(regex.findall(r"(?m)^\s*#,(.*)", found["comments"])).replace(",", " ").split()
        texts = context, _unquoted(found["id"]), plural, list(map(_unquoted, found.captures("form")))
        return cls(
            *texts, flags, bool(found["obsolete"]), found.start("all"), found.start("keys"), *found.span("forms")
        )

    @property
    def key(self) -> tuple[str | None, str, str | None]:
        return self.context, self.msgid, self.plural

    @property
    def is_header(self) -> bool:
        return self.key == (None, "", None) and not self.is_obsolete

    @property
    def fields(self) -> dict[str, str]:
        """Of the header, by their names in lower case."""
        lines = (line.partition(":") for line in self.forms[0].split("\n"))
        return {key.strip().lower(): value.strip() for key, _, value in lines}


def entries_of(document: str, name: str) -> Iterator[Entry]:
    done = 0
    while found := _ENTRY.match(document, done):
        yield Entry.of(found)
        done = found.end()
    if (stop := _END.match(document, done).end()) < len(document):
        raise PolymtError(f"{name}:{document.count(chr(10), 0, stop) + 1}: not a valid PO entry")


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


def _pairs(entry: Entry) -> list[tuple[str, str]]:
    """Of plural forms, the first translates the singular and the last the plural."""
    forms = [form for form in entry.forms if form] or [""]
    return [(entry.msgid, forms[0]), *([] if entry.plural is None else [(entry.plural, forms[-1])])]


def _language_in(header: Entry, field: str) -> str:
    code, script = _LANGUAGE.match(header.fields.get(field, "")).groups()
    return code + _SCRIPTS.get(script, "")


def _records(stream: IO[bytes], file: TextFile) -> Iterator[Record]:
    source, target = "en", other_language(file, "en")
    for line, lines in _entries(file.lines(stream)):
        if not (found := _ENTRY.fullmatch(text := "\n".join(lines))):
            yield file.malformed(line, "not a valid PO entry", text.replace("\0", ""))
            continue
        if (entry := Entry.of(found)).is_header:
            source = _language_in(entry, "x-source-language") or "en"
            target = _language_in(entry, "language") or other_language(file, source)
            continue
        for original, translation in _pairs(entry):
            if entry.is_obsolete or "fuzzy" in entry.flags or not translation.strip():
                reason = "obsolete" if entry.is_obsolete else "fuzzy" if translation.strip() else "untranslated"
                translation = unusable(reason, translation)
            yield {source: original, target: translation, "msgid": original, "msgstr": translation}


def read_catalog(stream: IO[bytes], file: TextFile) -> Iterator[Row]:
    return pick_fields(_records(stream, file), file)
