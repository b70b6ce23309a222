"""The commands' work as Python functions, which take text as well as files, and return data."""

import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from polymt.core.config.languages import canonical
from polymt.core.config.load import check_values
from polymt.core.config.recipe import Reading
from polymt.core.config.stages import ExportStage
from polymt.core.console import say
from polymt.core.errors import PolymtError, described
from polymt.core.files import expanded, fingerprint, require_free, write_lines
from polymt.data.formats.base import language_of_label
from polymt.data.inputs import read_input
from polymt.data.prepare.cleaning import normalized
from polymt.data.shards.remote import is_url
from polymt.data.store import require_free_url, upload_folder
from polymt.data.text import metrics
from polymt.models.io.find import find_model
from polymt.pipeline import evaluate as evaluating
from polymt.pipeline.autoconfig import command
from polymt.pipeline.autoconfig.survey import EntryValues, is_override, languages_of, parallel_entries
from polymt.pipeline.evaluation.compare import comparison
from polymt.pipeline.evaluation.results import ScoreRow, saved_scores
from polymt.pipeline.folder import local_folder
from polymt.pipeline.stages import export as exporting

File = str | PathLike[str]
Text = File | Iterable[str]  # a file, or its lines
# A table or TMX file; a text for each language; or records, as a Hugging Face dataset has.
Bitext = File | Mapping[str, Text] | Iterable[Mapping[str, Any]]


@contextmanager
def _one_kind_of_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PolymtError(described(error)) from None


def _lines(text: Text, language: str, encoding: str = "utf-8") -> list[str]:
    if isinstance(text, str | PathLike):
        if not expanded(str(text)).is_file():
            raise PolymtError(f"{str(text)[:200]} is not a file. Give sentences as a list.")
        return list(read_input([expanded(str(text))], language, check_values(Reading, "text", {"encoding": encoding})))
    lines = ["" if line is None or line != line else line for line in text]  # pandas marks a missing one as NaN
    for number, line in enumerate(lines, 1):
        if not isinstance(line, str):
            raise PolymtError(f"line {number} of the text in {language} is a {type(line).__name__}, and not a text")
    return lines


def _columns(records: Iterable[Mapping[str, Any]]) -> dict[str, list[str]]:
    """The languages are a record's keys, or those of its `translation`."""
    rows = list(records)
    if not rows or not all(isinstance(row, Mapping) for row in rows):
        raise PolymtError(
            'give a file, a text for each language as in {"en": [...], "de": [...]}, or a dataset of records'
        )
    rows = [row.get("translation", row) for row in rows]
    labels = {label: language_of_label(label) for label in rows[0] if label.lower() != "id"}
    return {language: [row.get(label, "") for row in rows] for label, language in labels.items() if language}


def _saved(texts: Mapping[str, Text], folder: Path, encoding: str) -> Path:
    """As one table, which its content names."""
    columns = {canonical(code): _lines(text, canonical(code), encoding) for code, text in texts.items()}
    if len(columns) < len(texts) or len({len(lines) for lines in columns.values()}) > 1:
        counts = ", ".join(f"{len(lines):,} in {code}" for code, lines in columns.items())
        raise PolymtError(f"each language needs one text, and all need as many lines, but there are {counts}")
    rows = [json.dumps(dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]
    write_lines(path := folder / f"{'-'.join(columns)[:60]}.{fingerprint(rows)[:12]}.jsonl", rows)
    return path


def _entries(data: Bitext | Sequence[Bitext] | None, folder: Path, encoding: str) -> list[EntryValues]:
    """For a recipe. Text that is not in a file is saved in `folder`."""
    if data is None:
        return []
    if isinstance(data, str | PathLike):
        return parallel_entries([str(data)], encoding)
    if hasattr(data, "columns") and hasattr(data, "to_dict"):  # a DataFrame, over which iterating gives the names
        data = data.to_dict("records")
    if isinstance(data, list | tuple) and data and not _is_record(data[0]):
        return [entry for bitext in data for entry in _entries(bitext, folder, encoding)]
    texts: Any = data if isinstance(data, Mapping) else _columns(data)  # type: ignore[arg-type]
    if len(texts) < 2:
        raise PolymtError(f"a bitext needs two languages, and this has {', '.join(texts) or 'none'}")
    if all(isinstance(text, str | PathLike) for text in texts.values()):
        return parallel_entries([f"{code}={file}" for code, file in texts.items()], encoding)
    return [
        {"file": str(_saved(texts, folder, encoding)), "languages": list(map(canonical, texts)), "encoding": "utf-8"}
    ]


def _monolingual(code: str, text: Text, folder: Path) -> str | EntryValues:
    if isinstance(text, str | PathLike):
        return f"{code}={text}"
    return {"files": {canonical(code): str(_saved({code: text}, folder, "utf-8"))}}


def _is_record(item: Any) -> bool:
    """As opposed to a bitext, whose values are lists or files."""
    if not isinstance(item, Mapping):
        return False
    values = [value for value in item.values() if isinstance(value, str | PathLike)]
    are_files = len(values) == len(item) and all(os.path.isfile(expanded(str(value))) for value in values)  # noqa: PTH113
    return "translation" in item or (bool(values) and not are_files)


def train(
    data: Bitext | Sequence[Bitext],
    out: File,
    *,
    minutes: float | None = None,
    init: File | None = None,
    valid: Bitext | Sequence[Bitext] | None = None,
    test: Bitext | Sequence[Bitext] | None = None,
    dictionary: Bitext | None = None,
    mono: Mapping[str, Text] | None = None,
    lora: bool = False,
    context: int = 0,
    overrides: Sequence[str] = (),
    encoding: str = "utf-8",
    device: str = "auto",
) -> Path:
    """As `polymt train`. It returns the run folder, in whose `given/` it saves any text that is not in a file."""
    began = time.time()
    with _one_kind_of_error():
        run = local_folder(str(out))
        command.require_own_folder(run)
        if wrong := [override for override in overrides if not is_override(override)]:
            raise PolymtError(f"'{wrong[0]}' is not an override; write KEY=VALUE, as in model.dropout=0.3")
        given = run / command.GIVEN
        wishes = command.Wishes(
            files=[*_entries(data, given, encoding), *overrides],
            valid=_entries(valid, given, encoding),
            test=_entries(test, given, encoding),
            dictionary=_entries(dictionary, given, encoding),
            mono=[_monolingual(code, text, given) for code, text in (mono or {}).items()],
            init=None if init is None else str(init),
            minutes=minutes,
            lora=lora,
            encoding=encoding,
            device=device,
            context=context,
        )
        command.train(wishes, str(run), dry_run=False, began=began)
    return run


def score(hypotheses: Text, references: Text | Sequence[Text], lang: str, *, encoding: str = "utf-8") -> dict[str, Any]:
    """As `polymt score --json`: `bleu`, `chrf`, `off_target` and their signatures.

    Several references are a list of lists, or of `Path`s. Each has a line for each hypothesis.
    """
    language = canonical(lang)
    texts: Any = references if isinstance(references, str | PathLike) else list(references)
    are_several = isinstance(texts, list) and texts and all(isinstance(text, list | tuple | PathLike) for text in texts)
    with _one_kind_of_error():
        made, *wanted = (
            normalized(_lines(text, language, encoding)) for text in (hypotheses, *(texts if are_several else [texts]))
        )
    return asdict(metrics.score(made, wanted, language))


def evaluate(
    model: File | None = None,
    *,
    test: Bitext,
    out: File,
    output: Mapping[str, Text] | None = None,
    directions: Sequence[str] | None = None,
    pivot: str | None = None,
    context: int = 0,
    comet: str | None = None,
    workers: int = 1,
    encoding: str = "utf-8",
    device: str = "auto",
    **search: Any,
) -> list[ScoreRow]:
    """As `polymt evaluate`. It returns the rows of `scores.json`.

    `output` has another system's translations by direction, as in {"en-de": lines}, in place of a `model`. `search`
    takes that section's keys, such as `beam`.
    """
    if (model is None) == (output is None) or (output and (directions or pivot or context or comet or search)):
        raise PolymtError("give either a model, or another system's `output` without a model's options")
    folder = expanded(str(out))
    with _one_kind_of_error(), TemporaryDirectory() as temporary:
        entries = _entries(test, Path(temporary), encoding)
        if len(entries) != 1:
            raise PolymtError("`test` is one set of aligned texts")
        named = entries[0].get("files") or dict.fromkeys(languages_of(entries[0]), entries[0]["file"])
        files = [(code, Path(str(file))) for code, file in named.items()]
        reading = check_values(Reading, "evaluate", {"encoding": encoding})  # a saved table is in ASCII
        if output is None:
            settings = {"search": search, "pivot": pivot, "directions": directions, "context": context, "comet": comet}
            evaluating.evaluate_files(
                [str(model)], files, folder, settings, {"workers": workers, "device": device}, reading
            )
        else:
            outputs = [
                (direction, _as_file(text, Path(temporary) / str(at), encoding))
                for at, (direction, text) in enumerate(output.items())
            ]
            evaluating.evaluate_outputs(outputs, files, folder, reading)
    return saved_scores(folder)


def _as_file(text: Text, path: Path, encoding: str) -> Path:
    if isinstance(text, str | PathLike):
        return expanded(str(text))
    path.write_text("".join(f"{line}\n" for line in normalized(_lines(text, "the output"))), encoding)
    return path


def compare(*runs: File, directions: bool = False) -> list[dict[str, Any]]:
    """As `polymt compare`, with a row for each set, group of directions and metric. The first run is the base.

    A row has each system's score under its name, and beside it `NAME ±`, `NAME p` and, over seeds, `NAME sd`.
    """
    if not runs:
        raise PolymtError("name the runs or evaluations to compare")
    with _one_kind_of_error():
        return comparison(list(map(str, runs)), directions)


def export(model: File, out: File, *, format: str = "hf", quantization: str = "float32") -> File:
    """As `polymt export`. It returns the new folder, or its URL."""
    check_values(ExportStage, "export", {"kind": "export", "formats": [format], "quantization": quantization})
    folder = expanded(str(out))
    with _one_kind_of_error():
        if is_url(url := str(out).rstrip("/")):
            require_free_url(url)
            with TemporaryDirectory() as temporary:
                exporting.export(find_model(model), made := Path(temporary, "export"), format, quantization)
                upload_folder(
                    made, url, last=next(made.glob("*_config.json" if format == "peft" else "config.json")).name
                )
            say(f"It is in {url}.")
            return url
        require_free(folder)
        exporting.export(find_model(model), folder.resolve(), format, quantization)
    return folder
