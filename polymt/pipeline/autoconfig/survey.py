"""The files on the command line as a recipe's entries, how much text they have, and the lines that are held out."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, compress
from pathlib import Path
from typing import Any

import numpy as np

from polymt.core.config.languages import canonical, without_region
from polymt.core.config.load import check_values
from polymt.core.config.recipe import Cleaning, CorpusEntry
from polymt.core.config.schema import Config
from polymt.core.errors import PolymtError
from polymt.core.files import expanded
from polymt.data.formats import OF_SEVERAL, format_of, labels_in
from polymt.data.formats.base import MARK, Row, language_of_label
from polymt.data.prepare.cleaning import broken_rule, normalized, placeholders_in
from polymt.data.prepare.held_out import MOST_SENTENCES_TO_SCAN, key_of, keys_in, keys_of
from polymt.data.prepare.rows import Reader
from polymt.data.shards.manifest import PreparedData
from polymt.data.text.words import text_size
from polymt.pipeline.autoconfig.own_files import OwnFiles

EntryValues = dict[str, Any]

_FEWEST_PAIRS, _SAMPLE_ROWS = 40, 6000
DICTIONARY, _HELD_OUT = "dictionary", "held-out"
_HELD_OUT_SHARE, _FEWEST_HELD_OUT = 0.04, 10
_MOST_HELD_OUT, _MOST_VALIDATED = {"valid": 400, "test": 500}, 3000  # lines; and lines times directions
# A row's split follows from one of its sides: the one that other bitexts of the same text most likely have too.
# Changing this order, or the hash, would move lines that earlier models were trained on into the test.
_USUAL_SOURCES = ("en", "fr", "es", "pt", "ru", "ar", "zh", "de")
_LETTERS_PER_TOKEN = 4
_WHOLE_ROWS = 0.9  # with fewer, each pair of languages is a corpus, since a row with an empty side is dropped


def is_override(argument: str | EntryValues) -> bool:
    key, equals, _ = argument.partition("=") if isinstance(argument, str) else ("", "", "")
    return bool(equals) and key.partition(".")[0] in Config.model_fields


def _file(name: str) -> str:
    if not expanded(name).is_file():
        raise PolymtError(f"{name} is not a file")
    return str(expanded(name).resolve())


def _languages_in(path: Path, encoding: str) -> list[str]:
    if (kind := format_of(path.name, path)) not in OF_SEVERAL:
        raise PolymtError(f"{path} is read as one language's text. Name its language, as in en={path.name}.")
    labels = labels_in(path, kind, encoding)
    exact = list(dict.fromkeys(filter(None, map(language_of_label, labels))))
    merged = list(dict.fromkeys(map(without_region, exact)))
    if len(exact) < 2:
        shown = ", ".join(repr(label[:30]) for label in labels[:12]) or "nothing"
        raise PolymtError(f"{path}: found fewer than two languages among {shown}. Label each by its code or name.")
    is_told_apart = any(code in exact and without_region(other) == code != other for code in merged for other in exact)
    return exact if len(merged) < 2 or (is_told_apart and kind in ("csv", "tsv", "xlsx")) else merged


def _entry(files: dict[str, str]) -> EntryValues:
    if len(files) < 2:
        raise PolymtError(f"{next(iter(files.values()))} has no translation beside it. For such text, use --mono.")
    paths = set(files.values())
    return {"file": paths.pop(), "languages": list(files)} if len(paths) == 1 else {"files": files}


def languages_of(entry: EntryValues) -> list[str]:
    return entry.get("languages") or list(entry["files"])


def _file_names(entry: EntryValues) -> str:
    return entry.get("file") or " and ".join(entry["files"].values())


def _language_and_file(argument: str) -> tuple[str, str]:
    code, equals, name = argument.partition("=")
    if not (code and equals and name):
        raise PolymtError(f"expected LANG=FILE, as in sw=news.txt, and not '{argument}'")
    return canonical(code), _file(name)


def parallel_entries(arguments: Sequence[str | EntryValues], encoding: str) -> list[EntryValues]:
    """A language that comes again begins another set of aligned files."""
    groups, tables = list[dict[str, str]](), []
    for argument in arguments:
        if not isinstance(argument, str):
            tables.append(argument)
            continue
        if "=" not in argument or Path(argument).is_file():
            path = _file(argument)
            tables.append({"file": path, "languages": _languages_in(Path(path), encoding)})
            continue
        language, path = _language_and_file(argument)
        if not groups or language in groups[-1]:
            groups += [{}]
        groups[-1][language] = path
    return [entry | {"encoding": entry.get("encoding", encoding)} for entry in [*map(_entry, groups), *tables]]


def with_documents(entries: dict[str, Any], ids: str | None) -> dict[str, list[EntryValues]]:
    """For `files`, `valid` and `test`. `ids` names every table's column, or the file beside the one bitext."""

    def documents(entry: EntryValues, split: str) -> str | dict[str, str]:
        if ids and "file" in entry:
            return {"column": ids}
        return {"file": _file(ids)} if ids and split == "files" else "blank_lines"

    if ids and sum("files" in entry for entry in entries["files"]) > 1:
        raise PolymtError("--documents names the ids of one bitext. For several, use blank lines or a recipe.")
    splits = ("files", "valid", "test")
    return {split: [entry | {"documents": documents(entry, split)} for entry in entries[split]] for split in splits}


def monolingual_entries(arguments: Sequence[str | EntryValues], encoding: str) -> list[EntryValues]:
    return [
        {"files": dict([_language_and_file(one)]), "encoding": encoding} if isinstance(one, str) else one
        for one in arguments
    ]


@dataclass(frozen=True)
class Survey:
    recipe: dict[str, list[EntryValues]]  # corpora, valid and test
    pairs: Counter[tuple[str, str]]  # lines, by their two languages in alphabetical order
    tokens_per_line: float  # estimated, on one side
    distinct_tokens: float  # estimated, with each side counted once
    monolingual_tokens: float
    letters: int  # the distinct characters of a sample
    sample: dict[str, list[str]] = field(default_factory=dict)  # by language, without the held-out lines
    seen_before: int = 0  # test lines with a side that the starting model was trained on, for lack of others

    @property
    def languages(self) -> list[str]:
        return sorted({language for pair in self.pairs for language in pair})

    @property
    def directions(self) -> list[tuple[str, str]]:
        return sorted([*self.pairs, *((target, source) for source, target in self.pairs)])


def _rows(entry: EntryValues) -> tuple[list[str], Iterator[Row]]:
    (text_set,) = check_values(CorpusEntry, "train", entry).sets(".")
    return text_set.languages, (row for run in Reader([text_set], Path()).runs(text_set) for row in run.rows)


def _lot(row: Sequence[str], languages: Sequence[str]) -> int:
    """A number below 2**64. The lowest rows are held out: for validation if it is even, and for the test if odd."""
    sides = {language: side for language, side in zip(languages, row, strict=True) if side}
    language = next((code for code in _USUAL_SOURCES if code in sides), min(sides))
    return key_of(normalized([sides[language]])[0])


def _scan(rows: Iterator[Row], languages: list[str]) -> tuple[Counter[tuple[bool, ...]], list[list[str]]]:
    """How many rows have which sides; and a sample, by their lots."""
    filled: Counter[tuple[bool, ...]] = Counter()

    def counted() -> Iterator[Row]:
        for row in rows:
            sides = tuple(bool(side.strip()) and MARK not in side for side in row)
            filled[sides] += 1
            if sum(sides) >= min(len(row), 2):
                yield [side if is_there else "" for side, is_there in zip(row, sides, strict=True)]

    sample = heapq.nsmallest(_SAMPLE_ROWS, counted(), key=lambda row: _lot(row, languages))
    return filled, list(map(normalized, sample))


def _fit_to_hold_out(sample: list[list[str]], languages: list[str]) -> Iterator[list[str]]:
    """Rows that cleaning would keep, and that share no text with each other."""
    placeholders, seen = placeholders_in(sample, languages), set[str]()
    for row in sample:
        sides = list(filter(None, row))
        if not broken_rule(sides, list(compress(languages, row)), Cleaning(), placeholders):
            if seen.isdisjoint(map(str.lower, sides)):
                yield row
            seen.update(map(str.lower, sides))


def _only(entry: EntryValues, languages: Sequence[str]) -> EntryValues:
    if "file" in entry:
        return entry | {"languages": list(languages)}
    return entry | {"files": {language: entry["files"][language] for language in languages}}


def _seen(rows: list[list[str]], languages: list[str], earlier: Sequence[PreparedData]) -> list[bool]:
    """Whether a starting model's data has a side of each."""
    keys = [
        {key for side, code in zip(row, languages, strict=True) if side for key in keys_of(side, code)} for row in rows
    ]
    wanted, found = np.array(sorted(set().union(*keys)), np.uint64), set[int]()
    for data in earlier:
        corpora = [corpus for corpus in data.corpora if set(corpus.languages) & set(languages)]
        if sum(corpus.sentences for corpus in corpora) <= MOST_SENTENCES_TO_SCAN:
            for corpus in corpora:
                found |= keys_in(corpus, wanted, data.tokenizer.folder)
    return [not found.isdisjoint(of_row) for of_row in keys]


def _split(rows: list[list[str]], languages: list[str], seen: list[bool]) -> tuple[dict[str, list[list[str]]], int]:
    """The rows to validate and test on, and how many of the latter a starting model has seen."""
    chosen, lots = {}, [_lot(row, languages) for row in rows]
    for parity, (split, most) in enumerate(_MOST_HELD_OUT.items()):
        places = [at for at, lot in enumerate(lots) if lot % 2 == parity]
        count = max(min(sum(lots[at] < 2 * _HELD_OUT_SHARE * 2**64 for at in places), most), _FEWEST_HELD_OUT)
        # Seen lines would flatter the test, so it has as few as can be. They do less harm in choosing a checkpoint.
        count = count if split == "valid" else max(min(count, sum(not seen[at] for at in places)), _FEWEST_HELD_OUT)
        chosen[split] = sorted(places, key=seen.__getitem__)[:count]
    return {split: [rows[at] for at in places] for split, places in chosen.items()}, sum(
        seen[at] for at in chosen["test"]
    )


def survey(
    given: dict[str, list[EntryValues]],
    monolingual: Sequence[EntryValues],
    files: OwnFiles,
    earlier: Sequence[PreparedData],
) -> Survey:
    """`given` has the bitexts by split. Lines are held out for a split that has none, and cleaning keeps them out.

    `earlier` is what a starting model was trained on.
    """
    parallel, sample_of, seen_before = given["corpora"], defaultdict[str, list[str]](list), 0
    recipe: dict[str, list[EntryValues]] = {"corpora": []}
    for split in _MOST_HELD_OUT:
        recipe[split] = [entry | {"name": f"{split}.{number}"} for number, entry in enumerate(given[split], 1)]
    pairs, sizes, sides, letters = Counter[tuple[str, str]](), list[int](), 0, set[str]()
    scans = [(entry, languages, *_scan(rows, languages)) for entry in parallel for languages, rows in [_rows(entry)]]
    directions = sum(len(languages) * (len(languages) - 1) for _, languages, *_ in scans)
    for number, (entry, languages, filled, sample) in enumerate(scans, 1):
        counts = Counter[tuple[str, str]]()
        for present, count in filled.items():
            counts.update(dict.fromkeys(combinations(compress(languages, present), 2), count))
            sides += count * sum(present)
        fit = list(_fit_to_hold_out(sample, languages))
        lines = sum(n for pattern, n in filled.items() if sum(pattern) > 1)
        if min(len(fit), max(counts.values(), default=0)) < _FEWEST_PAIRS:
            names = _file_names(entry)
            raise PolymtError(f"{names}: {len(fit)} distinct pairs are usable, and it takes at least {_FEWEST_PAIRS}")
        name = "-".join(languages)[:60] + (f".{number}" if len(parallel) > 1 else "")
        if filled[(True,) * len(languages)] >= _WHOLE_ROWS * lines:
            recipe["corpora"].append(entry | {"name": name})
        else:
            counts = Counter({pair: count for pair, count in counts.items() if count >= _FEWEST_PAIRS})
            recipe["corpora"] += [_only(entry, pair) | {"name": f"{'-'.join(pair)}.{number}"} for pair in counts]
        held_out, seen = _split(fit, languages, _seen(fit, languages, earlier))
        if not (given["valid"] or given["test"]):  # with many directions, validating on all would take too long
            most = max(_MOST_VALIDATED // directions, _FEWEST_HELD_OUT)
            surplus = [] if earlier else held_out["valid"][most:]
            held_out = {"valid": held_out["valid"][:most], "test": held_out["test"] + surplus}
        held_out = {split: rows for split, rows in held_out.items() if rows and not given[split]}
        for split, own_rows in held_out.items():
            columns = {language: [row[at] for row in own_rows] for at, language in enumerate(languages)}
            recipe[split].append(files.write_set(f"{_HELD_OUT}/{name}", split, dict(columns)) | {"name": name})
        seen_before += seen * ("test" in held_out)
        taken = {side for own_rows in held_out.values() for row in own_rows for side in row if side}
        for row in filter(taken.isdisjoint, fit):
            for language, side in compress(zip(languages, row, strict=True), row):
                sample_of[language].append(side)
        pairs += counts
        sizes += (text_size(side) for row in sample for side in row if side)
        letters.update(*("".join(row) for row in sample))
    unpaired = 0
    for number, entry in enumerate(monolingual, 1):
        (language,), rows = _rows(entry)
        for (line,) in rows:
            unpaired += text_size(line)
            if line.strip() and len(sample_of[language]) < 10 * _SAMPLE_ROWS:
                sample_of[language] += normalized([line])
        recipe["corpora"].append(entry | {"name": f"mono.{language}.{number}"})
    per_line = sum(sizes) / len(sizes) / _LETTERS_PER_TOKEN + 1
    return Survey(
        recipe,
        pairs,
        per_line,
        sides * per_line,
        unpaired / _LETTERS_PER_TOKEN,
        len(letters),
        dict(sample_of),
        seen_before,
    )


def with_dictionaries(text: Survey, entries: Sequence[EntryValues]) -> Survey:
    """Word lists are bitext of which nothing is held out. A word may have many translations, or be its own."""
    corpora = list(text.recipe["corpora"])
    for number, entry in enumerate(entries, 1):
        if unpaired := [pair for pair in combinations(languages_of(entry), 2) if pair not in text.directions]:
            name = _file_names(entry)
            raise PolymtError(
                f"{name}: a dictionary adds to translated sentences, and {'-'.join(unpaired[0])} has none"
            )
        cleaning = {"copies": False, "placeholders": False, "max_ratio": None}
        corpora.append(entry | {"name": f"{DICTIONARY}.{number}", "clean": cleaning})
    return replace(text, recipe=text.recipe | {"corpora": corpora})
