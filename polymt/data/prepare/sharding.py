"""The second pass over a corpus: drop duplicates and held-out sentences, tokenize, and write shards."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from itertools import compress, islice, takewhile
from pathlib import Path
from typing import Literal

import numpy as np

from polymt.core.config.recipe import TextSet
from polymt.core.errors import UnusableFile
from polymt.core.files import read_versioned, write_json
from polymt.core.parallel import in_lists_of
from polymt.core.ragged import Ragged
from polymt.data.formats.base import Row
from polymt.data.modalities import as_column, digest, modality_named
from polymt.data.prepare.cleaning import Tally
from polymt.data.prepare.held_out import is_telling, key_of, keys_of
from polymt.data.prepare.repeats import Repeats
from polymt.data.prepare.rows import read_named
from polymt.data.prepare.spill import BUCKETS, TEXT_IN_MEMORY, Spill, context_of, distinct, divided, hashes_of, sides_of
from polymt.data.shards.manifest import Corpus, Histogram, histogram_of, merge_histograms
from polymt.data.shards.webdataset import Examples, Shard, write_shard
from polymt.data.text.pieces import EOS
from polymt.data.text.tokenizer import Tokenizer
from polymt.data.text.words import split_sentences

_MIN_SHARD_TEXT, MAX_SHARD_TEXT = 16 << 20, 1 << 30
_SHARDS_BEFORE_GROWING = 64
_ROWS_AT_ONCE, _FILES_AT_ONCE = 8192, 128
_MOST_FILES_NAMED = 1000  # for each shard
_MAX_EXAMPLE_TOKENS = 16384  # longer documents are stored in parts, which keeps steps near their token count


@dataclass(frozen=True)
class ShardJob:
    corpus: TextSet
    spill: Spill
    buckets: range
    repeats: Repeats
    held_out_keys: np.ndarray
    tokenizer: Path
    path: Path

    @property
    def receipt(self) -> Path:
        return self.spill.folder / f"shard-{self.path.stem}.json"


def shard_ranges(text_bytes: float) -> list[range]:
    """Small corpora get small shards, to keep workers busy. Large ones get large shards, to keep files few."""
    text_per_shard = min(max(text_bytes / _SHARDS_BEFORE_GROWING, _MIN_SHARD_TEXT), MAX_SHARD_TEXT)
    return divided(range(BUCKETS), text_bytes / text_per_shard)


def shard_jobs(corpus: TextSet, spill: Spill, repeats: Repeats, keys: np.ndarray, folder: Path) -> list[ShardJob]:
    keys = keys if corpus.clean.held_out else keys[:0]
    parts = shard_ranges(
        spill.text_bytes + (spill.rows * modality_named(corpus.modality).typical_bytes if corpus.modality else 0)
    )
    tokenizer, shards = folder / "tokenizer", folder / "corpora" / corpus.name
    return [
        ShardJob(corpus, spill, part, repeats.within(part), keys, tokenizer, shards / f"{number:05d}.tar")
        for number, part in enumerate(parts)
    ]


def _without_repeats(rows: list[bytes], repeats: np.ndarray, tally: Tally) -> list[bytes]:
    is_repeat = np.isin(hashes_of(rows), repeats)
    for row in compress(rows, is_repeat):
        tally.drop("in_other_corpus", sides_of(row))
    return list(compress(rows, ~is_repeat))


def _rows(job: ShardJob, tally: Tally) -> Iterator[list[bytes]]:
    text = job.spill.text_bytes * len(job.buckets) / BUCKETS
    for buckets in divided(job.buckets, text / TEXT_IN_MEMORY):
        rows = job.spill.read(buckets)
        if job.corpus.clean.duplicates:
            rows = list(distinct(rows, tally))
        if len(repeats := job.repeats.within(buckets).hashes()):
            rows = _without_repeats(rows, repeats, tally)
        yield from in_lists_of(_FILES_AT_ONCE if job.corpus.modality else _ROWS_AT_ONCE, rows)


def _is_unseen(row: Row, languages: list[str], held_out: set[int]) -> bool:
    return not held_out or all(map(held_out.isdisjoint, map(keys_of, row, languages)))


def _context_columns(stored: list[bytes], languages: list[str], held_out: set[int], tokenizer: Tokenizer) -> Examples:
    """For each language, the sentences before each pair that is kept, back to any that is held out."""
    is_unseen = cache(lambda *row: _is_unseen(row, languages, held_out))
    kept = [row for row in stored if is_unseen(*sides_of(row))]
    contexts = [list(takewhile(lambda before: is_unseen(*before), reversed(context_of(row))))[::-1] for row in kept]
    columns = []
    for at, code in enumerate(languages):
        encoded = iter(tokenizer.encode_normalized([row[at] for rows in contexts for row in rows], code))
        columns.append(
            Ragged.of([[id_ for ids in islice(encoded, len(rows)) for id_ in (*ids, EOS)] for rows in contexts])
        )
    return columns


def _parallel_examples(
    rows: list[Row], languages: list[str], held_out: set[int], tokenizer: Tokenizer, tally: Tally
) -> Examples:
    kept = []
    for row in rows:
        if _is_unseen(row, languages, held_out):
            kept.append(row)
        else:
            tally.drop("held_out", row)
    return [tokenizer.encode_in_bulk([row[at] for row in kept], code) for at, code in enumerate(languages)]


def _media_examples(
    rows: list[Row], corpus: TextSet, held_out: set[int], tokenizer: Tokenizer, tally: Tally
) -> Examples:
    stored, texts, languages = [], [], corpus.languages[1:]
    for row in rows:
        try:
            content = read_named(row[0], corpus)
        except UnusableFile as problem:
            tally.drop(problem.rule, row)
            if len(tally.findings) < _MOST_FILES_NAMED:
                tally.findings[row[0]] = str(problem)
            continue
        if all(map(held_out.isdisjoint, map(keys_of, [digest(content), *row[1:]], corpus.languages))):
            stored.append(content)
            texts.append(row[1:])
        else:
            tally.drop("held_out", row)
    return [as_column(stored), *_parallel_examples(texts, languages, set(), tokenizer, tally)]


def _monolingual_examples(
    rows: list[Row], languages: list[str], held_out: set[int], tokenizer: Tokenizer, tally: Tally
) -> Examples:
    documents = []
    for (text,) in rows:
        kept, removed = [], 0
        for line in text.split("\n"):
            sentences = split_sentences(line, languages[0])
            if key_of(line) in held_out:
                removed += len(sentences)
            elif len(sentences) == 1:
                kept.append(line)
            else:
                unseen = [one.strip(" ") for one in sentences if key_of(one) not in held_out or not is_telling(one)]
                kept += unseen
                removed += len(sentences) - len(unseen)
        if kept:
            documents.append(kept)
            tally.removed_sentences += removed
        else:
            tally.drop("held_out", [text])
    encoded = iter(tokenizer.encode_in_bulk([one for document in documents for one in document], languages[0]).tolist())
    return [Ragged.of([part for document in documents for part in _joined(list(islice(encoded, len(document))))])]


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


def _piece_counts(column: Ragged, tokenizer: Tokenizer) -> list[int]:
    """Pieces, words, byte fallbacks and sentences."""
    counts = np.bincount(column.tokens, minlength=len(tokenizer))
    words, fallbacks = counts[tokenizer.follows_space].sum(), counts[tokenizer.is_byte].sum()
    return [len(column.tokens) - counts[EOS], words, fallbacks, len(column) + counts[EOS]]


def build_shard(job: ShardJob) -> None:
    if job.receipt.exists():
        return
    tokenizer, tally, languages = Tokenizer(job.tokenizer), Tally(), job.corpus.languages
    tokenize = _parallel_examples if len(languages) > 1 else _monolingual_examples
    held_out, pieces = set(job.held_out_keys.tolist()), np.zeros((len(languages), 4), np.int64)
    histogram: Histogram = []

    def parts() -> Iterator[Examples]:
        nonlocal histogram, pieces
        for stored in _rows(job, tally):
            rows = list(map(sides_of, stored))
            if modality := job.corpus.modality:
                examples = _media_examples(rows, job.corpus, held_out, tokenizer, tally)
                texts, modality_tokens = examples[1:], modality_named(modality).budget_tokens(2 * examples[0].lengths)
                pieces[0, -1] += len(modality_tokens)
            else:
                examples = texts = tokenize(rows, languages, held_out, tokenizer, tally)
                modality_tokens = None
            histogram = merge_histograms([histogram, histogram_of(texts, modality_tokens)])
            for at, column in enumerate(texts, bool(modality)):
                pieces[at] += _piece_counts(column, tokenizer)
            context = _context_columns(stored, languages, held_out, tokenizer) if job.corpus.has_context else []
            yield [*examples, *context]

    shard = asdict(write_shard(job.path, parts()))
    receipt = {"shard": shard, "histogram": histogram, "tally": tally.to_json(), "pieces": pieces.tolist()}
    write_json(job.receipt, {"format": 1, **receipt})


def kind_of(corpus: TextSet) -> Literal["media", "parallel", "monolingual"]:
    return "media" if corpus.modality else "parallel" if len(corpus.languages) > 1 else "monolingual"


def gather_corpus(jobs: Sequence[ShardJob]) -> Corpus:
    """Describe a corpus whose shards have all been built."""
    corpus, tally = jobs[0].corpus, Tally()
    receipts = [read_versioned(job.receipt, 1) for job in jobs]
    for part in [jobs[0].spill.tally, *(Tally.from_json(receipt["tally"]) for receipt in receipts)]:
        tally.add(part)
    counts = np.sum([receipt["pieces"] for receipt in receipts], axis=0).tolist()
    names = ("pieces", "words", "byte_fallbacks", "sentences")
    return Corpus(
        folder=jobs[0].path.parent,
        name=corpus.name,
        kind=kind_of(corpus),
        languages=corpus.languages,
        shards=[Shard(**receipt["shard"]) for receipt in receipts if receipt["shard"]["examples"]],
        histogram=merge_histograms(receipt["histogram"] for receipt in receipts),
        has_context=corpus.has_context,
        report=tally.to_json()
        | {
            "unit": "documents" if corpus.has_documents and not corpus.has_context else "lines",
            "findings": list(tally.findings.values()),
            "text": [dict(zip(names, column, strict=True)) for column in counts],
        },
    )
