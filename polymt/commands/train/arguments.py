"""The files on the command line, as a recipe's entries."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from polymt.config.entries import Column
from polymt.config.languages import canonical, without_region
from polymt.config.schema import Config
from polymt.corpus.formats import OF_SEVERAL, format_of, read_rows
from polymt.corpus.formats.file import TextFile
from polymt.corpus.formats.labels import LabelsLacking, language_of_label
from polymt.errors import PolymtError
from polymt.files import expanded

Entry = dict[str, Any]


def is_override(argument: str) -> bool:
    key, equals, _ = argument.partition("=")
    return bool(equals) and key.partition(".")[0] in Config.model_fields


def _file(name: str) -> str:
    if not expanded(name).is_file():
        raise PolymtError(f"{name} is not a file")
    return str(expanded(name).resolve())


def _languages_in(path: Path, encoding: str) -> list[str]:
    """Asked for a language that no file has, a reader tells which labels there are."""
    if (kind := format_of(path.name, path)) not in OF_SEVERAL:
        raise PolymtError(f"{path} is read as one language's text. Name its language, as in en={path.name}.")
    labels: Sequence[str] = []
    try:
        for _ in read_rows([TextFile(path, str(path), kind, [Column("qtz", "qtz", "", "\0")] * 2, encoding)]):
            pass
    except LabelsLacking as lacking:
        labels = lacking.labels
    exact = list(dict.fromkeys(filter(None, map(language_of_label, labels))))
    merged = list(dict.fromkeys(map(without_region, exact)))
    if len(exact) < 2:
        shown = ", ".join(repr(label[:30]) for label in labels[:12]) or "nothing"
        raise PolymtError(f"{path}: found fewer than two languages among {shown}. Label each by its code or name.")
    is_told_apart = any(code in exact and without_region(other) == code != other for code in merged for other in exact)
    return exact if len(merged) < 2 or (is_told_apart and kind in ("csv", "tsv", "xlsx")) else merged


def _entry(files: dict[str, str]) -> Entry:
    if len(files) < 2:
        raise PolymtError(f"{next(iter(files.values()))} has no translation beside it. For such text, use --mono.")
    paths = set(files.values())
    return {"file": paths.pop(), "languages": list(files)} if len(paths) == 1 else {"files": files}


def _language_and_file(argument: str) -> tuple[str, str]:
    code, equals, name = argument.partition("=")
    if not (code and equals and name):
        raise PolymtError(f"expected LANG=FILE, as in sw=news.txt, and not '{argument}'")
    return canonical(code), _file(name)


def parallel_entries(arguments: Sequence[str], encoding: str) -> list[Entry]:
    """A language that comes again begins another set of aligned files."""
    groups, tables = list[dict[str, str]](), []
    for argument in arguments:
        if "=" not in argument or Path(argument).is_file():
            path = _file(argument)
            tables.append({"file": path, "languages": _languages_in(Path(path), encoding)})
            continue
        language, path = _language_and_file(argument)
        groups += [{}] * (not groups or language in groups[-1])
        groups[-1][language] = path
    if not (groups or tables):
        raise PolymtError("name the files to train on, as in: polymt train en=a.en sw=a.sw --out RUN")
    return [entry | {"encoding": encoding} for entry in [*map(_entry, groups), *tables]]


def monolingual_entries(arguments: Sequence[str], encoding: str) -> list[Entry]:
    return [{"files": dict([_language_and_file(argument)]), "encoding": encoding} for argument in arguments]
