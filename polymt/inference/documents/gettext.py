"""gettext's PO files and templates. Entries that are already translated into the language stay as they are."""

from collections.abc import Callable
from itertools import count

import polib
import regex
from babel import UnknownLocaleError
from babel.messages.plurals import get_plural

from polymt.core.config.languages import are_same_language, base_language
from polymt.core.console import say
from polymt.core.errors import PolymtError
from polymt.inference.documents.base import Job, language_named
from polymt.inference.markup.segments import parse_markup, written

_HEADER = regex.compile(r'(?:\s*+#.*+)*+\s*+msgid\s++""\s++msgstr')
_TRANSLATION = regex.compile(r'^[ \t]*+msgstr.*+(?:\s*+(?:"|msgstr\[).*+)*+', regex.MULTILINE)
_PLURAL_COUNT = regex.compile(r"nplurals *= *([1-9])\b")


def _parsed(document: str, job: Job) -> polib.POFile:
    try:
        return polib.pofile(document + "\n\n", encoding="utf-8")  # with line breaks, it is never taken for a path
    except OSError as error:
        line = regex.search(r"\(line (\d+)\)", str(error))
        raise PolymtError(f"{job.name}:{line[1] if line else 1}: not a valid PO entry") from None


def _plural_forms(language: str) -> str:
    try:
        return str(get_plural(base_language(language)))
    except (UnknownLocaleError, ValueError):
        return str(get_plural("en"))


def _escaping(entry: polib.POEntry) -> Callable[[str], str]:
    """In a format string, the model's own % or brace must not open a placeholder."""
    kinds = [
        flag.removesuffix("-format") for flag in entry.flags if flag.endswith("-format") and not flag.startswith("no-")
    ]
    signs = "".join("{}" if kind.endswith(("brace", "csharp", "rust")) else "%" for kind in kinds)
    return lambda text: text.translate({ord(sign): 2 * sign for sign in signs})


def _field(name: str, text: str) -> str:
    lines = [f'"{polib.escape(line)}"' for line in regex.findall(r"[^\n]*\n|[^\n]+", text)]
    return f"{name} {lines[0]}" if len(lines) == 1 else "\n".join([f'{name} ""', *lines])


def _header(metadata: dict[str, str], to: str) -> tuple[dict[str, str], bool]:
    """For a catalog in that language; and whether it was in another."""
    language, header = language_named(metadata.get("Language", "")), dict(metadata)
    was_another = language is not None and not are_same_language(language, to)
    if language is None or was_another:
        header["Language"] = to.replace("-", "_")
    if was_another or not _PLURAL_COUNT.search(header.get("Plural-Forms", "")):
        header["Plural-Forms"] = _plural_forms(to)
    return header | {"Content-Type": "text/plain; charset=UTF-8"}, was_another


def convert(document: str, job: Job) -> str:
    """polib reads it, but would wrap every line anew. So only the translations are written, each in its place."""
    catalog = _parsed(document, job)
    if not _HEADER.match(document):
        document = f'msgid ""\nmsgstr ""\n\n{document}'
    header, was_another = _header(catalog.metadata, job.to)
    forms = int(_PLURAL_COUNT.findall(header["Plural-Forms"])[0])
    entries = [entry for entry in catalog if not entry.obsolete]
    if len(_TRANSLATION.findall(document)) != 1 + len(entries):
        raise PolymtError(f"{job.name}: not a valid PO file: each msgid needs one msgstr. `msgfmt` names the line.")

    waiting = {
        at: entry
        for at, entry in enumerate(entries, 1)
        if was_another or not (entry.msgstr or any(entry.msgstr_plural.values()))
    }
    texts = [text for entry in waiting.values() for text in (entry.msgid, entry.msgid_plural) if text]
    translated = dict(zip(texts, job.translate(list(map(parse_markup, texts))), strict=True))
    fields = {0: _field("msgstr", "".join(f"{key}: {value}\n" for key, value in header.items()))}
    for at, entry in waiting.items():
        one, several = (
            written(translated.get(text, []), _escaping(entry)) for text in (entry.msgid, entry.msgid_plural)
        )
        plurals = [_field(f"msgstr[{form}]", one if form == 0 and forms > 1 else several) for form in range(forms)]
        fields[at] = "\n".join(plurals) if entry.msgid_plural else _field("msgstr", one)
    if len(waiting) < len(entries):
        say(f"{job.name}: kept the translations that {len(entries) - len(waiting):,} of {len(entries):,} entries had")
    numbers = count()
    return _TRANSLATION.sub(lambda found: fields.get(next(numbers), found[0]), document)
