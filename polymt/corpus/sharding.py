"""The second pass over a corpus: drop duplicates and held-out sentences, tokenize, and write shards."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import compress, pairwise
from pathlib import Path

import numpy as np

from polymt.config.recipe import CorpusSpec
from polymt.corpus.cleaning import Tally, is_held_out
from polymt.corpus.manifest import Corpus, Histogram, histogram_of, merge_histograms
from polymt.corpus.ragged import Ragged
from polymt.corpus.shards import Examples, Shard, write_shard
from polymt.corpus.spill import BUCKETS, Row, Spill, sides_of
from polymt.files import read_versioned, write_json
from polymt.text.sentences import split_sentences
from polymt.text.tokenizer import EOS, Tokenizer

_MIN_SHARD_TEXT, _MAX_SHARD_TEXT = 16 << 20, 1 << 30
_SHARDS_BEFORE_GROWING = 64
_TEXT_IN_MEMORY = 64 << 20
_ROWS_AT_ONCE = 8192
_MAX_EXAMPLE_TOKENS = 16384  # longer documents are stored in parts, which keeps steps near their token count


@dataclass(frozen=True)
class ShardTask:
    spec: CorpusSpec
    spill: Spill
    buckets: range
    held_out_keys: np.ndarray
    tokenizer: Path
    path: Path

    @property
    def receipt(self) -> Path:
        return self.spill.folder / f"shard-{self.path.stem}.json"


def _divided(buckets: range, parts: int) -> list[range]:
    bounds = np.linspace(buckets.start, buckets.stop, min(max(parts, 1), len(buckets)) + 1).astype(int).tolist()
    return [range(*pair) for pair in pairwise(bounds)]


def shard_tasks(spec: CorpusSpec, spill: Spill, keys: np.ndarray, tokenizer: Path, folder: Path) -> list[ShardTask]:
    """Small corpora get small shards, to keep workers busy. Large ones get large shards, to keep files few."""
    text_per_shard = min(max(spill.text_bytes / _SHARDS_BEFORE_GROWING, _MIN_SHARD_TEXT), _MAX_SHARD_TEXT)
    parts = _divided(range(BUCKETS), math.ceil(spill.text_bytes / text_per_shard))
    return [ShardTask(spec, spill, part, keys, tokenizer, folder / f"{n:05d}.tar") for n, part in enumerate(parts)]


def _distinct_rows(task: ShardTask, tally: Tally) -> Iterator[list[Row]]:
    text = task.spill.text_bytes * len(task.buckets) / BUCKETS
    for buckets in _divided(task.buckets, math.ceil(text / _TEXT_IN_MEMORY)):
        rows, previous = [], None
        for row in task.spill.read(buckets):
            if row == previous and task.spec.clean.duplicates:
                tally.drop("duplicate", sides_of(row))
                continue
            previous = row
            rows.append(sides_of(row))
            if len(rows) == _ROWS_AT_ONCE:
                yield rows
                rows = []
        if rows:
            yield rows


def _parallel_examples(rows: list[Row], task: ShardTask, tokenizer: Tokenizer, tally: Tally) -> Examples:
    columns = list(zip(*rows, strict=True))
    leaked = np.any([is_held_out(column, task.held_out_keys) for column in columns], axis=0)
    for row in compress(rows, leaked):
        tally.drop("held_out", row)
    return [Ragged.of(tokenizer.encode(compress(column, ~leaked))) for column in columns]


def _monolingual_examples(rows: list[Row], task: ShardTask, tokenizer: Tokenizer, tally: Tally) -> Examples:
    examples: list[list[int]] = []
    for (text,), leaked in zip(rows, is_held_out((text for (text,) in rows), task.held_out_keys), strict=True):
        sentences = split_sentences(text, task.spec.languages[0])
        if leaked or (len(sentences) > 1 and is_held_out(sentences, task.held_out_keys).any()):
            tally.drop("held_out", [text])
        else:
            examples += _joined(tokenizer.encode(sentences))
    return [Ragged.of(examples)]


def _joined(sentences: Sequence[list[int]]) -> Iterator[list[int]]:
    example: list[int] = []
    for sentence in sentences:
        for at in range(0, len(sentence), _MAX_EXAMPLE_TOKENS):
            part = sentence[at : at + _MAX_EXAMPLE_TOKENS]
            if example and len(example) + len(part) >= _MAX_EXAMPLE_TOKENS:
                yield example
                example = []
            example += [EOS, *part] if example else part
    if example:
        yield example


def build_shard(task: ShardTask) -> None:
    if task.receipt.exists():
        return
    tokenizer, tally = Tokenizer(task.tokenizer), Tally()
    tokenize = _parallel_examples if len(task.spec.languages) > 1 else _monolingual_examples
    histogram: Histogram = []

    def parts() -> Iterator[Examples]:
        nonlocal histogram
        for rows in _distinct_rows(task, tally):
            examples = tokenize(rows, task, tokenizer, tally)
            histogram = merge_histograms([histogram, histogram_of(examples)])
            yield examples

    shard = write_shard(task.path, parts())
    write_json(task.receipt, {"format": 1, "shard": asdict(shard), "histogram": histogram, "tally": tally.to_json()})


def gather_corpus(tasks: Sequence[ShardTask]) -> Corpus:
    """Describe a corpus whose shards have all been built."""
    spec, tally = tasks[0].spec, Tally()
    receipts = [read_versioned(task.receipt, 1) for task in tasks]
    for part in [tasks[0].spill.tally, *(Tally.from_json(receipt["tally"]) for receipt in receipts)]:
        tally.add(part)
    return Corpus(
        folder=tasks[0].path.parent,
        name=spec.label,
        kind="parallel" if len(spec.languages) > 1 else "monolingual",
        languages=spec.languages,
        shards=[Shard(**receipt["shard"]) for receipt in receipts if receipt["shard"]["examples"]],
        histogram=merge_histograms(receipt["histogram"] for receipt in receipts),
        report=tally.to_json(),
    )
