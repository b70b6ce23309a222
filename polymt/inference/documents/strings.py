"""JSON and YAML files of a program's strings. Keys, comments, anchors and layout stay as they are."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import regex
import yaml

from polymt.core.errors import PolymtError
from polymt.data.formats.strings import Key, String, Value, below_language, parse_json, parse_yaml, strings_in
from polymt.inference.documents.base import Edit, Job, edited, is_right_to_left, names_another
from polymt.inference.documents.messages import Message, translate_messages
from polymt.inference.markup.icu import example_among, plural_numbers

Parse = Callable[[str, str], Value]
Write = Callable[[str, str, bool], str]  # a text, how its source is written, and whether that stands in braces

_CATEGORY = regex.compile(r"(?<stem>.+_|)(?<category>zero|one|two|few|many|other)")  # as Rails and i18next have them
_INDENT = regex.compile(r"(?r)(?<=\A|\n)[ \t-]{0,1000}")
_EMPTY = ("", "~", "null", '""', "''", "{}", "[]")


def _as_json(text: str, original: str, is_flow: bool = True) -> str:
    """A file that spells other letters as escapes goes on doing so."""
    is_escaped = original.isascii() and regex.search(r"\\u(?!00[0-7])", original) is not None
    return json.dumps(text, ensure_ascii=is_escaped).encode(errors="backslashreplace").decode()


def _as_yaml(text: str, original: str, is_flow: bool) -> str:
    """In the source's style, if that can hold it."""
    candidate = "'" + text.replace("'", "''") + "'" if original.startswith("'") else text
    if block := regex.match(r"(?<header>[|>].*)\n\s*?(?<indent> *)\S", original):
        lines = regex.sub(r"(?<=[^\n])\n", "\n\n", text.rstrip("\n")) if original[0] == ">" else text.rstrip("\n")
        candidate = block["header"] + "\n" + regex.sub(r"(?m)^(?=.)", block["indent"], lines)
    if not original.startswith('"') and (block or "\n" not in text):
        with suppress(yaml.YAMLError, ValueError, PolymtError):
            tried = parse_yaml(f"{{key: {candidate}}}" if is_flow else f"key: {candidate}\n", "")
            if [(value.kind, value.text) for value in tried.children.values()] == [("string", text)]:
                return candidate
    return json.dumps(text, ensure_ascii=False)


def _indent(document: str, place: int) -> str | None:
    """None if something else stands before it on its line."""
    found = _INDENT.match(document, max(place - 1001, 0), place)
    return found[0].replace("-", " ") if found and document[found.start() - 1 : found.start()] in ("", "\n") else None


def _separator(document: str, member: Value, parent: Value) -> str:
    """What stands between two members of the parent."""
    indent = _indent(document, member.key_start)
    return ("," if parent.is_flow else "") + (" " if indent is None else f"\n{indent}")


class _Wanted(NamedTuple):
    string: String
    keys: tuple[Key, ...]  # those of the string, unless it is a plural form that the source lacks
    message: Message


def _wanted(string: String, language: str) -> Iterator[_Wanted]:
    """The plural forms that the language needs are made from `other`."""
    keys, value, parent = string
    numbers, found = plural_numbers(language), _CATEGORY.fullmatch(str(keys[-1]))
    stem, category = found.groups() if found else ("", "")
    one, other = (parent.children.get(stem + name) for name in ("one", "other"))
    is_plural = stem or all(_CATEGORY.fullmatch(str(key)) for key in parent.children) if found else False
    if not (is_plural and one and other and other.kind == "string" and not stem.endswith("_ordinal_")):
        yield _Wanted(string, keys, Message(value.text))
        return
    for name in numbers if category == "other" else ():
        if stem + name not in parent.children:
            yield _Wanted(string, (*keys[:-1], stem + name), Message(value.text, number=example_among(numbers[name])))
    if category == "one" and max(numbers.get("one", [1])) == 1:
        yield _Wanted(string, keys, Message(value.text, number=1))
    else:  # "one dog" would also be said of 21
        text = other.text if category == "one" else value.text
        yield _Wanted(string, keys, Message(text, number=example_among(numbers.get(category, [2]))))


def _is_empty(value: Value, document: str) -> bool:
    return not value.children and "".join(document[value.start : value.stop].split()) in _EMPTY


def _is_new(keys: tuple[Key, ...], value: Value, earlier: str) -> bool:
    """A list that has something is kept whole, since its items have no keys."""
    for key in keys:
        if _is_empty(value, earlier) or (value.kind == "mapping" and key not in value.children):
            return True
        if value.kind != "mapping":
            return False
        value = value.children[key]
    return _is_empty(value, earlier)


def _additions(source: Value, document: str, target: Value, earlier: str) -> Iterator[Edit]:
    """The members of the source's mapping that the target's lacks, or has left empty."""
    last = max(target.children.values(), key=lambda value: value.stop)
    indent, separator = _indent(earlier, last.key_start) or "", _separator(earlier, last, target)
    end = last.stop if target.is_flow else regex.compile(r".*").match(earlier, last.stop).end()  # after a comment
    for key, value in source.children.items():
        old = target.children.get(key)
        if old is None or (_is_empty(old, earlier) and not _is_empty(value, document)):
            member = document[value.key_start : value.stop]
            member = regex.sub(rf"\n{_indent(document, value.key_start) or ''}(?=.)", f"\n{indent}", member)
            yield (old.key_start, old.stop, member) if old else (end, end, separator + member)
        elif value.kind == old.kind == "mapping" and old.children:
            yield from _additions(value, document, old, earlier)


def _language_key(root: Value, inner: Value) -> str:
    return "" if inner is root else str(next(iter(root.children)))


def _language_edits(root: Value, inner: Value, document: str, to: str) -> Iterator[Edit]:
    if key := _language_key(root, inner):
        start = document.index(key, inner.key_start)
        is_bare = start == inner.key_start
        if names_another(key, to):
            yield start, start + len(key), f'"{to}"' if is_bare and to == "no" else to  # to YAML, no is false
    if locale := root.children.get("@@locale"):
        yield locale.start, locale.stop, f'"{to.replace("-", "_")}"'


def _convert(document: str, job: Job, parse: Parse, write: Write) -> str:
    inner = below_language(root := parse(document, job.name), job.source)
    wanted = every = [one for string in strings_in(inner) for one in _wanted(string, job.to)]
    name, earlier = job.earlier or ("", "")
    old = below_language(old_root := parse(earlier, name), job.to) if earlier.strip() else None
    if old and names_another(_language_key(old_root, old), job.to):
        raise job.in_another_language(_language_key(old_root, old))
    if old and old.children:
        wanted = [one for one in every if _is_new(one.keys, old, earlier)]
        job.say_kept(len(every) - len(wanted), len(every), "strings")

    edits = list(_language_edits(root, inner, document, job.to))
    translated = translate_messages([one.message for one in wanted], job)
    for ((own_keys, value, parent), keys, _), (text, _) in zip(wanted, translated, strict=True):
        original = document[value.start : value.stop]
        if value.text in ("ltr", "rtl"):  # a setting, and no text
            text = "rtl" if is_right_to_left(job.to) else "ltr"
        written = original if text == value.text else write(text, original, parent.is_flow)
        if keys == own_keys:
            edits.append((value.start, value.stop, written))
        else:
            key = document[value.key_start : value.start].replace(str(own_keys[-1]), str(keys[-1]), 1)
            member = regex.sub(r"(?<=:\s+)&\S+\s+", "", key) + written + _separator(document, value, parent)
            edits.append((value.key_start, value.key_start, member))
    document = edited(document, edits)
    if not (old and old.children):
        return document

    inner = below_language(parse(document, job.name), job.to)
    if not inner.kind == old.kind == "mapping":
        raise PolymtError(f"{name} and {job.name} need keys by which to tell what is new")
    result = edited(earlier, _additions(inner, document, old, earlier))
    try:
        parse(result, name)
        if parse is parse_yaml:
            yaml.compose(result, yaml.CSafeLoader)  # an alias needs its anchor
    except (PolymtError, yaml.YAMLError):
        raise PolymtError(f"{name} cannot take the new keys of {job.name}: their layouts or anchors differ") from None
    return result


def convert_json(document: str, job: Job) -> str:
    return _convert(document, job, parse_json, _as_json)


def convert_yaml(document: str, job: Job) -> str:
    return _convert(document, job, parse_yaml, _as_yaml)
