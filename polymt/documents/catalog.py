"""gettext's PO files and templates. Entries that are already translated into the language stay as they are."""

from collections.abc import Callable

import polib
import regex
from babel import UnknownLocaleError
from babel.messages.plurals import get_plural

from polymt.config.languages import base_language, language_if_any, without_region
from polymt.console import say
from polymt.documents.seam import Job
from polymt.errors import PolymtError
from polymt.text.marks import marked, written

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


def convert(document: str, job: Job) -> str:
    catalog = _parsed(document, job)
    language = language_if_any(catalog.metadata.get("Language", "").partition("@")[0])
    is_for_another = language is not None and without_region(language) != without_region(job.to)
    if language is None or is_for_another:
        catalog.metadata["Language"] = job.to.replace("-", "_")
    if is_for_another or not _PLURAL_COUNT.search(catalog.metadata.get("Plural-Forms", "")):
        catalog.metadata["Plural-Forms"] = _plural_forms(job.to)
    catalog.metadata["Content-Type"] = "text/plain; charset=UTF-8"
    forms = int(_PLURAL_COUNT.findall(catalog.metadata["Plural-Forms"])[0])

    entries = [entry for entry in catalog if not entry.obsolete]
    waiting = [entry for entry in entries if is_for_another or not (entry.msgstr or any(entry.msgstr_plural.values()))]
    texts = [text for entry in waiting for text in (entry.msgid, entry.msgid_plural)]
    translated = iter(job.translate([marked(text) for text in texts]))
    for entry in waiting:
        one, several = (written(next(translated), _escaping(entry)) for _ in range(2))
        if entry.msgid_plural:
            entry.msgstr_plural = {form: one if form == 0 and forms > 1 else several for form in range(forms)}
        else:
            entry.msgstr = one
    if len(waiting) < len(entries):
        say(f"{job.name}: kept the translations that {len(entries) - len(waiting):,} of {len(entries):,} entries had")
    return str(catalog)
