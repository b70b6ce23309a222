"""gettext's PO files and templates. Entries that are already translated into the language stay as they are."""

import gettext
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import regex
from babel.messages.plurals import PLURALS, get_plural
from babel.plural import to_gettext

from polymt.core.config.languages import base_language, locale_of
from polymt.core.console import say
from polymt.data.formats.gettext import Entry, entries_of, quoted
from polymt.inference.documents.base import Edit, Job, edited, language_named, names_another
from polymt.inference.documents.messages import Message, singular_serves, translate_messages
from polymt.inference.markup.icu import LARGEST_EXAMPLE, example_among, plural_numbers

_NO_HEADER = 'msgid ""\nmsgstr ""\n\n'
_RULE = regex.compile(r"\s*nplurals\s*=\s*([1-9])\s*;\s*plural\s*=([^;]+);?\s*")
_FLAGS = regex.compile(r"^[ \t]*+#,", regex.MULTILINE)
_EARLIER_SOURCE = regex.compile(r"^[ \t]*+#[|~]", regex.MULTILINE)
_OWN_COMMENT = regex.compile(r"^#(?: .*)?\n", regex.MULTILINE)
_NO_MESSAGES = {"translator-credits", "translator_credits", "Your names", "Your emails"}


def _plural_rule(language: str) -> str:
    """gettext's customary one; and for a language without that, CLDR's."""
    locale, forms = locale_of(language), plural_numbers(language)
    if locale and base_language(language) in PLURALS:
        return str(get_plural(locale))
    if len(forms) == 1:
        return "nplurals=1; plural=0;"
    if locale and (len(forms) > 2 or forms.get("one") != [1]):
        return str(to_gettext(locale.plural_form))
    return "nplurals=2; plural=(n != 1);"


def _numbers_by_form(rule: str) -> list[list[int]]:
    """Empty if the rule is not valid, as in a template."""
    with suppress(ValueError, IndexError, ArithmeticError):
        if found := _RULE.fullmatch(rule):
            form_of, numbers = gettext.c2py(found[2]), [list[int]() for _ in range(int(found[1]))]
            for number in (*range(1, LARGEST_EXAMPLE + 1), 0):
                numbers[form_of(number)].append(number)
            return numbers
    return []


def _with_field(header: str, key: str, value: str) -> str:
    """`header` is as the file has it, with quotes."""
    field = regex.compile(rf'(?i)(?<=\A\s*msgstr\s*"|\\n(?:"\s*")*){key}:(?:[^\\"]|\\[^n]|"\s*")*+')
    if field.search(header):
        return field.sub(f"{key}: {value}", header, count=1)
    ending = "" if regex.search(r'(\\n|\A\s*msgstr\s*")("\s*")*"\Z', header) else "\\n"
    return f'{header}\n"{ending}{key}: {value}\\n"'


def _header_edit(header: Entry, document: str, to: str, has_translations: bool) -> tuple[Edit, list[list[int]]]:
    """It makes the catalog one of that language. Also returns the numbers of each plural form."""
    fields, text = header.fields, document[header.forms_start : header.stop]
    code, rule = fields.get("language", ""), fields.get("plural-forms", "")
    is_own = language_named(code) is not None and not names_another(code, to)
    if not is_own:
        text = _with_field(text, "Language", regex.sub(r"_Latn(.*)", r"\1@latin", to.replace("-", "_")))
    if not ((is_own or has_translations) and _numbers_by_form(rule)):
        text = _with_field(text, "Plural-Forms", rule := _plural_rule(to))
    if "charset=" not in fields.get("content-type", ""):
        text = _with_field(text, "Content-Type", "text/plain; charset=UTF-8")
    return (header.forms_start, header.stop, text), _numbers_by_form(rule)


def _messages(entry: Entry, numbers_by_form: list[list[int]]) -> Iterator[Message]:
    """The source's singular serves only a form that means one. In Russian, 21 has that form too."""
    singular = Message(entry.msgid, entry.flags)
    if entry.plural is None:
        yield singular
        return
    plural = Message(entry.plural, entry.flags)
    for numbers in numbers_by_form:
        is_for_one = 1 in numbers and max(numbers) == 1 and singular_serves(singular, plural)
        if is_for_one and (numbers == [1] or singular_serves(plural, singular) or regex.search("[%{]", entry.msgid)):
            yield singular._replace(number=1)
        else:
            yield plural._replace(number=example_among(numbers or [2]))


def _field(name: str, text: str) -> str:
    lines = list(map(quoted, regex.findall(r"[^\n]*\n|[^\n]+", text)))
    return f"{name} {lines[0]}" if len(lines) == 1 else "\n".join([f'{name} ""', *lines])


def _marked_fuzzy(entry: Entry, document: str) -> list[Edit]:
    if "fuzzy" in entry.flags:
        return []
    if flags := _FLAGS.search(document, entry.start, entry.keys_start):
        return [(flags.end(), flags.end(), " fuzzy,")]
    earlier = _EARLIER_SOURCE.search(document, entry.start, entry.keys_start)
    place = earlier.start() if earlier else entry.keys_start
    return [(place, place, "#, fuzzy\n")]


def _merged(document: str, name: str, earlier: str, job: Job) -> str:
    """As msgmerge does: the source's entries, with the earlier header, translations and translators' comments."""
    old = list(entries_of(earlier, name))
    header = next((entry for entry in old if entry.is_header), None)
    if header and names_another(header.fields.get("language", ""), job.to):
        raise job.in_another_language(header.fields["language"])
    unused = {entry.key: entry for entry in sorted(old, key=lambda entry: not entry.is_obsolete) if any(entry.forms)}
    edits: list[Edit] = []
    for entry in entries_of(document, job.name):
        before = None if entry.is_obsolete else unused.pop(entry.key, None)
        if entry.is_obsolete:
            edits.append((entry.start, entry.stop, ""))
        elif before is None:
            edits.append((entry.forms_start, entry.stop, 'msgstr ""' if entry.plural is None else 'msgstr[0] ""'))
        elif entry.is_header:
            edits.append((entry.start, entry.stop, earlier[before.start : before.stop]))
        else:
            known = set(_OWN_COMMENT.findall(document, entry.start, entry.keys_start))
            comments = [
                line for line in _OWN_COMMENT.findall(earlier, before.start, before.keys_start) if line not in known
            ]
            forms = regex.sub(r"(?m)^#~ ?", "", earlier[before.forms_start : before.stop])
            edits += [(entry.start, entry.start, "".join(comments)), (entry.forms_start, entry.stop, forms)]
            edits += _marked_fuzzy(entry, document) if "fuzzy" in before.flags else []
    gone = [entry for entry in unused.values() if not entry.is_header]
    if count := sum(not entry.is_obsolete for entry in gone):
        say(f"{name}: {count:,} translations that the source no longer has are kept as obsolete entries")
    obsolete = [regex.sub(r"(?m)^(?=[^#\n])", "#~ ", earlier[entry.start : entry.stop]) + "\n" for entry in gone]
    first = [earlier[header.start : header.stop] + "\n"] if header and header.key in unused else []
    return "\n".join([*first, edited(document, edits).rstrip("\n") + "\n", *obsolete])


def convert(document: str, job: Job) -> str:
    """Libraries for PO wrap every line anew. So only the translations are written, each in its place."""
    if job.earlier:
        document = _merged(document, *job.earlier, job)
    entries = list(entries_of(document, job.name))
    if not any(entry.is_header for entry in entries):
        entries = list(entries_of(document := _NO_HEADER + document, job.name))
    header = next(entry for entry in entries if entry.is_header)
    entries = [entry for entry in entries if entry.msgid and not entry.is_obsolete]
    was_another = names_another(header.fields.get("language", ""), job.to)
    kept = [] if was_another else [entry for entry in entries if any(entry.forms)]
    header_edit, numbers = _header_edit(header, document, job.to, any(entry.plural for entry in kept))

    waiting = [entry for entry in entries if was_another or not any(entry.forms)]
    messages = [[] if entry.msgid in _NO_MESSAGES else list(_messages(entry, numbers)) for entry in waiting]
    translated, edits = iter(translate_messages([message for some in messages for message in some], job)), [header_edit]
    for entry, some in zip(waiting, messages, strict=True):
        made = list(islice(translated, len(some)))
        names = ["msgstr"] if entry.plural is None else [f"msgstr[{form}]" for form in range(len(made))]
        fields = map(_field, names, [text for text, _ in made] or [""])
        edits.append((entry.forms_start, entry.stop, "\n".join(fields)))
        if not all(is_remembered for _, is_remembered in made):
            edits += _marked_fuzzy(entry, document)
    job.say_kept(len(kept), len(entries), "entries")
    return edited(document, edits)
