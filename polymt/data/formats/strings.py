"""A program's strings in JSON or YAML, as values that know where they lie in the text."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import regex
import yaml

from polymt.core.config.languages import base_language, language_if_any
from polymt.core.errors import PolymtError
from polymt.data.formats.base import MOST_DEPTH, too_deep

Key = str | int
Kind = Literal["mapping", "list", "string", "other", "end"]

_JSON_TOKEN = regex.compile(r'"(?:[^"\\]++|\\.)*+"|[{}\[\]]|[^\s,:{}\[\]"]++')
_JSON_KINDS: dict[str, Kind] = {"{": "mapping", "[": "list", "}": "end", "]": "end", '"': "string"}
_ANCHOR_AND_TAG = regex.compile(r"(?:[&!]\S*+\s++)*+")
_MESSAGE_KEYS = ("message", "defaultMessage")  # as browsers' extensions and FormatJS have them
_ABOUT_A_MESSAGE = {"description", "placeholders", "id", "file", "start", "end", "line", "col"}


@dataclass(slots=True, eq=False)
class Value:
    kind: Kind
    text: str  # of a string or a key
    start: int
    stop: int
    is_flow: bool = True  # in braces or brackets, and not by indentation
    key_start: int = 0
    children: dict[Key, "Value"] = field(default_factory=dict)


def _json_values(document: str) -> Iterator[Value]:
    for token in _JSON_TOKEN.finditer(document):
        kind = _JSON_KINDS.get(token[0][0], "other")
        yield Value(kind, json.loads(token[0]) if kind == "string" else "", *token.span())


def _yaml_values(document: str) -> Iterator[Value]:
    """libyaml keeps its place in the text, and never expands an alias."""
    resolver = yaml.resolver.Resolver()
    event: Any
    for event in yaml.parse(document, yaml.CSafeLoader):
        start, stop = event.start_mark.index, event.end_mark.index
        if isinstance(event, yaml.ScalarEvent):
            tag = event.tag or resolver.resolve(yaml.ScalarNode, event.value, event.implicit)
            start = _ANCHOR_AND_TAG.match(document, start, stop).end()
            stop = start + len(document[start:stop].rstrip())
            yield Value("string" if tag.endswith(":str") or tag == "!" else "other", event.value, start, stop)
        elif isinstance(event, yaml.CollectionStartEvent):
            kind: Kind = "mapping" if isinstance(event, yaml.MappingStartEvent) else "list"
            yield Value(kind, "", start, stop, bool(event.flow_style))
        elif isinstance(event, yaml.CollectionEndEvent | yaml.AliasEvent):
            yield Value("other" if isinstance(event, yaml.AliasEvent) else "end", "", start, stop)


def _tree(values: Iterator[Value], document: str, name: str) -> Value:
    opened, key = [top := Value("list", "", 0, 0)], None
    for value in values:
        parent = opened[-1]
        if value.kind == "end":
            opened.pop().stop = value.stop if parent.is_flow else max(child.stop for child in parent.children.values())
        elif parent.kind == "mapping" and key is None and value.kind in ("string", "other"):
            key = value
        elif (parent.kind == "mapping" and key is None) or (parent is top and top.children):
            line = document.count("\n", 0, value.start) + 1
            raise PolymtError(f"{name}:{line}: not a file of strings, which has one document, and plain keys")
        else:
            parent.children[key.text if key else len(parent.children)] = value
            value.key_start, key = (key or value).start, None
            if value.kind in ("mapping", "list"):
                opened.append(value)
            if len(opened) > MOST_DEPTH + 1:
                raise too_deep(name, document.count("\n", 0, value.start) + 1)
    return top.children.get(0, Value("other", "", 0, 0))


def parse_json(document: str, name: str) -> Value:
    try:
        json.loads(document, parse_int=str, object_pairs_hook=len)
    except json.JSONDecodeError as error:
        raise PolymtError(f"{name}:{error.lineno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise too_deep(name, 1) from None
    return _tree(_json_values(document), document, name)


def parse_yaml(document: str, name: str) -> Value:
    try:
        return _tree(_yaml_values(document), document, name)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        if "nesting" in str(error.problem):  # libyaml looks ahead, and has its own limit
            raise too_deep(name, line) from None
        raise PolymtError(f"{name}:{line}: not valid YAML: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        line = document.encode().count(b"\n", 0, error.position) + 1
        raise PolymtError(f"{name}:{line}: not valid YAML: {error.reason}") from None


def below_language(root: Value, *codes: str | None) -> Value:
    """Rails puts all strings under their language's code. Most short words are some code, so few count."""
    if root.kind == "mapping" and len(root.children) == 1:
        ((key, inner),) = root.children.items()
        language = base_language(language_if_any(str(key)) or "")
        is_likely = regex.fullmatch(r"[a-z]{2}([-_]\w+)*", str(key)) or language in [
            base_language(x) for x in codes if x
        ]
        if language and is_likely and inner.kind not in ("string", "list"):
            return inner
    return root


class String(NamedTuple):
    keys: tuple[Key, ...]
    value: Value
    parent: Value


def strings_in(parent: Value, keys: tuple[Key, ...] = ()) -> Iterator[String]:
    """Those that a user sees. Flutter's notes have keys with @."""
    is_message = any(key in parent.children and parent.children[key].kind == "string" for key in _MESSAGE_KEYS)
    # Beside other keys, such as a title, a description is for the user too.
    is_alone = parent.children.keys() <= {*_MESSAGE_KEYS, *_ABOUT_A_MESSAGE}
    notes = (_ABOUT_A_MESSAGE if is_alone else {"placeholders"}) if keys and is_message else set()
    for key, value in parent.children.items():
        if str(key).startswith(("@", "$schema")) or key in notes:
            continue
        if value.kind == "string":
            yield String((*keys, key), value, parent)
        else:
            yield from strings_in(value, (*keys, key))
