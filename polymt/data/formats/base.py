"""What every reader is given, how it marks unusable text and finds a language's label, and plain lines."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path
from typing import IO

import regex
from babel import Locale, UnknownLocaleError
from babel.localedata import exists, locale_identifiers

from polymt.core.config.languages import base_language, language_if_any, without_region
from polymt.core.config.recipe import Column
from polymt.core.console import warn
from polymt.core.errors import PolymtError
from polymt.data.text.lines import DAMAGE, cut_short, decode_lines

Row = Sequence[str]
MARK = "\0"  # it is in each side that cannot be used, and in no other
_REASONS: tuple[str, ...] = ("malformed", "missing_language", "untranslated", "fuzzy", "obsolete", "not_text")
_REASONS += ("missing_file", "damaged_file", "too_long")
HEADER: Row = (f"{MARK}header",)  # stands for a table's header where `lines` counts it

MOST_BYTES = 64 << 20  # of a document, which is held whole
MOST_DEPTH = 100  # of whatever is nested in one

Places = list[int | None]  # of each of the file's columns, among the labels
_KEY = regex.compile(r"(?=.*(?:[\d_]|\w[./]\w|[a-z][A-Z]))[\w.,:/#-]+", regex.ASCII)  # 17, s-17, menu.open
_NO_LANGUAGES = {"src", "msgid", "msgstr", "source", "target", "root"}

_SEGMENT = regex.compile(r"\s*<seg\b[^>]*>(.*)</seg>\s*", regex.IGNORECASE | regex.DOTALL)
_TALK_TAG = regex.compile(r"\s*</?(doc|url|keywords|speaker|talkid|title|description|reviewer|translator)\b")
_OPENS_MARKUP = regex.compile(r"\s*<(\?xml|srcset|refset|tstset|tmx|xliff|seg)[\s>]", regex.IGNORECASE)


def too_large(name: str) -> PolymtError:
    return PolymtError(f"{name} is over {MOST_BYTES >> 20} MB, too large for a document. Divide it.")


def too_deep(name: str, line: int) -> PolymtError:
    return PolymtError(f"{name}:{line}: this is nested more than {MOST_DEPTH} levels deep")


def whole_content(stream: IO[bytes], name: str) -> bytes:
    try:
        content = stream.read(MOST_BYTES + 1)
    except DAMAGE as error:
        raise cut_short(name, 1, error) from None
    if len(content) > MOST_BYTES:
        raise too_large(name)
    return content


class Unusable(str):
    """A side that a reader has marked, as opposed to a file's own text with a NUL in it."""


def unusable(reason: str, text: str = "") -> Unusable:
    assert reason in _REASONS
    return Unusable(f"{MARK}{reason}{MARK}{text[:200].encode(errors='replace').decode()}")


def reason_and_text(side: str) -> tuple[str | None, str]:
    """Why the side cannot be used, if it cannot; and what it says. A bare mark stands for bytes that were no text."""
    if MARK not in side:
        return None, side
    before, reason, *after = side.split(MARK)
    if before or reason not in _REASONS:
        return "malformed", side.replace(MARK, "\ufffd")
    return reason, "\ufffd".join(after)


def blank_if_unusable(row: Row) -> Row:
    return ["" if MARK in side else side for side in row]


@dataclass(frozen=True)
class Part:
    """Some of a plain file's lines. By default, all."""

    offset: int = 0  # in bytes
    skipped: int = 0  # line ends between there and the first line
    first_line: int = 1
    lines: int | None = None


@dataclass(frozen=True)
class TextFile:
    path: Path
    name: str  # as the user knows it
    format: str | None  # None where neither the user nor the file's name has told it
    columns: list[Column]
    encoding: str = "utf-8"
    delimiter: str | None = None
    drops_malformed: bool | None = None  # None outside a corpus, where no row may be dropped
    line_range: tuple[int, int | None] | None = None  # a table's header may count in it
    in_recipe: bool = False
    part: Part = field(default_factory=Part)
    _said: set[str] = field(default_factory=set)

    def lines(self, stream: IO[bytes]) -> Iterator[str]:
        if self.part.skipped:
            stream.seek(self.part.offset)
            for _ in range(self.part.skipped):
                stream.readline()
        lines = decode_lines(stream, self.name, self.encoding, bool(self.drops_malformed), self.part.first_line)
        return lines if self.part.lines is None else islice(lines, self.part.lines)

    def option(self, key: str, value: str) -> str:
        """As the user would write it."""
        return f"`{key}: {value}`" if self.in_recipe else f"`--{key} {value}`"

    def warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn(f"{self.name}: {message}")

    def malformed(self, line: int, problem: str, text: str) -> Row:
        if not self.drops_malformed:
            advice = "" if self.drops_malformed is None else " `clean: {malformed: true}` drops such rows."
            raise PolymtError(f"{self.name}:{line}: {problem}.{advice}")
        return [unusable("malformed", text)] * len(self.columns)


@cache
def _codes_by_english_name() -> dict[str, str]:
    return {name.lower(): code for code, name in Locale("en").languages.items()}


@cache
def _own_names(language: str) -> set[str]:
    with suppress(ValueError, UnknownLocaleError):
        name = str(Locale.parse(language, sep="-").language_name).lower().removeprefix("bahasa ")
        return {name, f"bahasa {name}"} if "-" not in language else set()
    return set()


def _language_named(label: str) -> str | None:
    label = label.strip().lower()
    return language_if_any(_codes_by_english_name().get(label, label))


def language_of_label(label: str) -> str | None:
    """For a file whose languages are not given. Most short words are some language's code, so those must be common."""
    plain, language = label.strip().lower(), _language_named(label)
    if (
        language
        and plain not in _NO_LANGUAGES
        and (len(base_language(language)) == 2 or len(plain) > 3 or exists(language))
    ):
        return language
    return next((code for code in locale_identifiers() if len(code) == 2 and plain in _own_names(code)), None)


def labels_of_keys(samples: Mapping[str, Sequence[str]]) -> set[str]:
    """Those over row numbers or keys, beside others that are over text. Such an `id` is not Indonesian."""
    filled = {label: [x.strip() for x in values if x.strip()] for label, values in samples.items()}
    filled = {label: values for label, values in filled.items() if values}
    keys = {
        label
        for label, values in filled.items()
        if sum(len(value) < 100 and _KEY.fullmatch(value) is not None for value in values) > 0.8 * len(values)
    }
    return keys if len(keys) < len(filled) else set()


def _candidates(file: TextFile, column: Column, labels: Sequence[str], keys: Collection[str]) -> list[int]:
    plain = [label.strip().lower() for label in labels]
    if isinstance(column.key, str):
        return [at for at, label in enumerate(plain) if label == column.key.strip().lower()]
    if len(file.columns) == 1 and "text" in plain:
        return [plain.index("text")]
    named = {at: _language_named(label) or "" for at, label in enumerate(labels) if label not in keys}
    if exact := [at for at in named if named[at] == column.language or plain[at] in _own_names(column.language)]:
        return exact
    wanted = {other.language for other in file.columns}
    return [at for at in named if named[at] not in wanted and without_region(named[at]) == column.language]


def places_among(file: TextFile, labels: Sequence[str], keys: Collection[str] = ()) -> Places:
    """A label is a code, or a name in English or in the language. A regional code serves where no plain one does."""
    places: Places = []
    for column in file.columns:
        found = _candidates(file, column, labels, keys)
        if len(found) > 1:
            twins = " and ".join(f"'{labels[at]}'" for at in found)
            advice = "Choose with `columns`." if file.in_recipe and not isinstance(column.key, str) else "Rename one."
            raise PolymtError(f"{file.name}: both {twins} could be {column.written}. {advice}")
        places.append(found[0] if found else None)
    return places


def warn_of_regions(file: TextFile, column: Column, labels: Collection[str]) -> None:
    """`labels` are all those that were taken for the column."""
    named = [_language_named(label) or "" for label in labels]
    if column.key is None and any(without_region(code) == column.language != code for code in named):
        file.warn_once(f"{' and '.join(sorted(labels))} {'are' if len(labels) > 1 else 'is'} read as {column.language}")


class LabelsLacking(PolymtError):
    def __init__(self, message: str, labels: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.labels = labels  # those over text


def not_found(
    file: TextFile, places: Places, labels: Collection[str], keys: Collection[str], line: int = 1
) -> PolymtError:
    lacking = [column for column, place in zip(file.columns, places, strict=True) if place is None]
    wanted = " or ".join(str(column.key or column.written) for column in lacking)
    shown = ", ".join(repr(label[:30]) for label in list(labels)[:12]) or "nothing"
    alike = [key for key in keys if _language_named(key) in {column.language for column in lacking}]
    remark = "".join(f" '{key}' holds numbers or keys, and not text." for key in alike)
    is_table = file.format in ("tsv", "csv", "xlsx")
    if not file.in_recipe:
        advice = f"Each language needs its code or name there. For plain lines, give {file.option('format', 'text')}."
    elif all(column.key is not None for column in lacking):
        advice = "Check the names in `columns`."
    else:
        example = ", ".join(f"{column.written}: {'COLUMN' if is_table else 'NAME'}" for column in file.columns[:2])
        advice = (
            f"Say where each language is, by name{' or number from 1' if is_table else ''}: `columns: {{{example}}}`."
        )
    message = f"{file.name}:{line}: found no {wanted} among {shown}.{remark} {advice}"
    return LabelsLacking(message, [label for label in labels if label not in keys])


def read_text(stream: IO[bytes], file: TextFile) -> Iterator[str]:
    lines = file.lines(stream)
    for first in lines:
        if file.format is None and _OPENS_MARKUP.match(first):
            raise PolymtError(
                f"{file.name}:1: this is markup, which would be taken for text. Set its format, as in "
                f"{file.option('format', 'seg')}, or {file.option('format', 'text')} to take it as it is."
            )
        yield first
        yield from lines


def read_segments(stream: IO[bytes], file: TextFile) -> Iterator[str]:
    """These files are not valid XML. Like sacreBLEU, this takes each <seg> as it stands, so that scores compare."""
    found = False
    for number, line in enumerate(file.lines(stream), 1):
        if "<seg" in line.lower():
            match, found = _SEGMENT.fullmatch(line), True
            whole = match and "</seg>" not in match[1]
            yield match[1] if whole else file.malformed(number, "expected one whole <seg> on the line", line)[0]
    if not found:
        raise PolymtError(
            f"{file.name}:1: unsupported format: of markup, polymt reads TMX, XLIFF, WMT's XML and <seg> lines, and "
            "this has no <seg>"
        )


def read_iwslt(stream: IO[bytes], file: TextFile) -> Iterator[str]:
    """Plain lines, between tagged lines that describe each talk."""
    return (line for line in file.lines(stream) if not _TALK_TAG.match(line))
