"""How much text there is, and the lines that are held out of it."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, compress
from pathlib import Path

from xxhash import xxh3_64_intdigest

from polymt.commands.train.arguments import Entry
from polymt.config.entries import Cleaning, CorpusEntry
from polymt.config.load import check_values
from polymt.corpus.cleaning import broken_rule, normalized, text_size
from polymt.corpus.formats.file import MARK, Row
from polymt.corpus.placeholders import placeholders_in
from polymt.corpus.rows import Reader
from polymt.errors import PolymtError
from polymt.files import write_lines

_FEWEST_PAIRS, _SAMPLE_ROWS = 40, 6000
_HELD_OUT_SHARE, _FEWEST_HELD_OUT = 0.04, 10
_MOST_HELD_OUT = {"valid": (400, 3000), "test": (500, 12_000)}  # lines, and lines times directions
_LETTERS_PER_TOKEN = 4
_WHOLE_ROWS = 0.9  # with fewer, each pair of languages is a corpus, since a row with an empty side is dropped


@dataclass(frozen=True)
class Survey:
    recipe: dict[str, list[Entry]]  # corpora, valid and test
    pairs: Counter[tuple[str, str]]  # lines, by their two languages in alphabetical order
    tokens_per_line: float  # estimated, on one side
    distinct_tokens: float  # estimated, with each side counted once
    monolingual_tokens: float
    letters: int  # the distinct characters of a sample

    @property
    def languages(self) -> list[str]:
        return sorted({language for pair in self.pairs for language in pair})

    @property
    def directions(self) -> list[tuple[str, str]]:
        return sorted([*self.pairs, *((target, source) for source, target in self.pairs)])


def _rows(entry: Entry) -> tuple[list[str], Iterator[Row]]:
    (text_set,) = check_values(CorpusEntry, "train", entry).sets(".")
    return text_set.languages, (row for run in Reader([text_set], Path()).runs(text_set) for row in run.rows)


def _scan(rows: Iterator[Row]) -> tuple[Counter[tuple[bool, ...]], list[list[str]]]:
    """How many rows have which sides; and a sample, in an order that does not depend on the file's."""
    filled: Counter[tuple[bool, ...]] = Counter()

    def counted() -> Iterator[Row]:
        for row in rows:
            sides = tuple(bool(side.strip()) and MARK not in side for side in row)
            filled[sides] += 1
            if sum(sides) >= min(len(row), 2):
                yield [side if is_there else "" for side, is_there in zip(row, sides, strict=True)]

    sample = heapq.nsmallest(_SAMPLE_ROWS, counted(), key=lambda row: xxh3_64_intdigest("".join(row).strip().encode()))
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


def _only(entry: Entry, languages: Sequence[str]) -> Entry:
    if "file" in entry:
        return entry | {"languages": list(languages)}
    return entry | {"files": {language: entry["files"][language] for language in languages}}


def _hold_out(
    rows: list[list[str]], languages: list[str], lines: int, directions: int, folder: Path
) -> dict[str, Entry]:
    """The recipe's cleaning then keeps these lines out of training."""
    entries, half = {}, len(rows) // 2
    for (split, (most, most_in_all)), own in zip(_MOST_HELD_OUT.items(), (rows[:half], rows[half:]), strict=True):
        count = max(min(round(_HELD_OUT_SHARE * lines), most, most_in_all // directions), _FEWEST_HELD_OUT)
        for at, language in enumerate(languages):
            write_lines(folder / f"{split}.{language}", (row[at] for row in own[:count]))
        entries[split] = {"name": folder.name, "files": {code: str(folder / f"{split}.{code}") for code in languages}}
    return entries


def survey(parallel: Sequence[Entry], monolingual: Sequence[Entry], folder: Path) -> Survey:
    """The held-out lines are written into `folder`."""
    recipe: dict[str, list[Entry]] = {"corpora": [], "valid": [], "test": []}
    pairs, sizes, sides, letters = Counter[tuple[str, str]](), list[int](), 0, set[str]()
    scans = [(entry, languages, *_scan(rows)) for entry in parallel for languages, rows in [_rows(entry)]]
    directions = sum(len(languages) * (len(languages) - 1) for _, languages, *_ in scans)
    for number, (entry, languages, filled, sample) in enumerate(scans, 1):
        own = Counter[tuple[str, str]]()
        for present, count in filled.items():
            own.update(dict.fromkeys(combinations(compress(languages, present), 2), count))
            sides += count * sum(present)
        fit, lines = list(_fit_to_hold_out(sample, languages)), sum(n for each, n in filled.items() if sum(each) > 1)
        if min(len(fit), max(own.values(), default=0)) < _FEWEST_PAIRS:
            names = entry.get("file") or " and ".join(entry["files"].values())
            raise PolymtError(f"{names}: {len(fit)} distinct pairs are usable, and it takes at least {_FEWEST_PAIRS}")
        name = "-".join(languages)[:60] + f".{number}" * (len(parallel) > 1)
        if filled[(True,) * len(languages)] >= _WHOLE_ROWS * lines:
            recipe["corpora"].append(entry | {"name": name})
        else:
            own = Counter({pair: count for pair, count in own.items() if count >= _FEWEST_PAIRS})
            recipe["corpora"] += [_only(entry, pair) | {"name": f"{'-'.join(pair)}.{number}"} for pair in own]
        for split, held_out in _hold_out(fit, languages, lines, directions, folder / name).items():
            recipe[split].append(held_out)
        pairs += own
        sizes += (text_size(side) for row in sample for side in row if side)
        letters.update(*("".join(row) for row in sample))
    unpaired = 0
    for number, entry in enumerate(monolingual, 1):
        (language,), rows = _rows(entry)
        unpaired += sum(text_size(text) for (text,) in rows)
        recipe["corpora"].append(entry | {"name": f"mono.{language}.{number}"})
    per_line = sum(sizes) / len(sizes) / _LETTERS_PER_TOKEN + 1
    return Survey(recipe, pairs, per_line, sides * per_line, unpaired / _LETTERS_PER_TOKEN, len(letters))
