"""Validation and test sets, and recognising their sentences in training text."""

import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from xxhash import xxh3_64_intdigest

from polymt.core.config.languages import is_text_to_text, modality_of
from polymt.core.config.recipe import TextSet
from polymt.core.console import warn
from polymt.core.errors import PolymtError, UnusableFile
from polymt.core.files import write_bytes, write_lines
from polymt.core.parallel import ParallelMap
from polymt.data.formats.base import Row, blank_if_unusable, reason_and_text
from polymt.data.modalities import digest, stored_in
from polymt.data.prepare.cleaning import normalized, placeholders_in
from polymt.data.prepare.report import diagnose
from polymt.data.prepare.rows import Run, openings, read_named
from polymt.data.shards.manifest import Corpus, FileLine, HeldOutSet
from polymt.data.shards.webdataset import Shard, read_blocks, read_index
from polymt.data.text.pieces import EOS
from polymt.data.text.tokenizer import Tokenizer
from polymt.data.text.words import MIN_TELLING_SIZE, split_sentences, text_size

MAX_LINES = 1_000_000  # a set is held in memory
MOST_SENTENCES_TO_SCAN = 2_000_000  # for a command that the user waits for
_MOST_FILES_NAMED = 20


def save_held_out(
    folder: Path, languages: list[str], runs: Iterable[Run], origin: TextSet | None = None, has_documents: bool = False
) -> HeldOutSet:
    """`origin` is needed where the first column names files."""
    title = f"the held-out set '{folder.name}'"
    every, opens, unusable = list[Row](), list[bool](), Counter[str]()
    numbers: list[int] = []
    for run in runs:
        given = list(islice(run.rows, MAX_LINES + 1))
        rows, opens = list(map(normalized, given)), opens + openings(given)
        if len(every) + len(rows) > MAX_LINES:
            raise PolymtError(f"{title} has over {MAX_LINES:,} lines. Take part of it with `lines`.")
        for message in diagnose(Run(run.names, run.first_line, rows), languages).values():
            warn(message)
        unusable.update(filter(None, (reason_and_text(side)[0] for row in rows for side in row)))
        every += map(blank_if_unusable, rows)
        numbers += range(run.first_line, run.first_line + len(rows))
    for reason, count in unusable.items():
        warn(f"{title}: {count:,} texts count as blank: {reason}")
    for side in sorted(placeholders_in(every, languages))[:5]:
        warn(f"{title}: {side[:60]!r} stands against many different lines. If it is a placeholder, leave it blank.")
    held_out, blank = HeldOutSet(folder, languages, has_documents), sum(not any(row) for row in every)
    if origin and origin.modality:
        every = _with_media_saved(every, origin, held_out.media_path, title)
    numbers = list(compress(numbers, map(any, every)))
    kept = [row for row in every if any(row)]
    if not kept:
        raise PolymtError(f"{title} is empty")
    if has_documents:
        of_kept = np.cumsum(opens)[[any(row) for row in every]]
        write_lines(held_out.documents_path, map(str, of_kept))
    elif blank:
        warn(f"{title}: left out {blank:,} lines that are blank in every language")
    if numbers != list(range(1, len(kept) + 1)):
        write_lines(held_out.numbers_path, map(str, numbers))
    for language, lines in zip(languages, zip(*kept, strict=True), strict=True):
        write_lines(held_out.path(language), lines)
    return held_out


def _with_media_saved(rows: list[Row], origin: TextSet, path: Path, title: str) -> list[Row]:
    kept, arrays, problems = list[Row](), dict[str, Any](), list[UnusableFile]()
    for name, *texts in rows:
        try:
            if name:
                stored = read_named(name, origin)
                arrays[digest(stored)] = np.frombuffer(stored, np.uint8)
                name = str(FileLine(digest(stored), " ".join(unquote(name).split())))
            kept.append([name, *texts])
        except UnusableFile as problem:
            problems.append(problem)
            kept.append([""] * (1 + len(texts)))
    if problems:
        named = "; ".join(map(str, problems[:_MOST_FILES_NAMED])) + (
            "; ..." if len(problems) > _MOST_FILES_NAMED else ""
        )
        warn(f"{title}: left out {len(problems):,} of {len(rows):,} rows for their files: {named}")
    np.savez(content := io.BytesIO(), **arrays)
    write_bytes(path, content.getvalue())
    return kept


def key_of(text: str) -> int:
    return xxh3_64_intdigest(text.strip().lower().encode())


def keys_of(line: str, language: str) -> list[int]:
    """A line is recognised whole, or by any sentence in it that is too long to recur by chance."""
    if modality_of(language):
        return [key_of(FileLine.of(line).digest)]
    sentences = split_sentences(line, language)
    if len(sentences) == 1:
        return [key_of(line)]
    return [key_of(line), *(key_of(sentence) for sentence in sentences if is_telling(sentence))]


def is_telling(sentence: str) -> bool:
    return text_size(sentence.strip()) >= MIN_TELLING_SIZE


def _keys_by_line(held_out: HeldOutSet) -> Iterator[list[int]]:
    """A text-to-text target's lines do not count, because many inputs may rightly share one."""
    languages = [language for language in held_out.languages if not is_text_to_text(language)]
    for row in zip(*map(held_out.lines, languages), strict=True):
        yield [key for line, code in zip(row, languages, strict=True) if line for key in keys_of(line, code)]


def held_out_keys(sets: Iterable[HeldOutSet]) -> np.ndarray:
    return np.unique(
        np.array([key for held_out in sets for keys in _keys_by_line(held_out) for key in keys], np.uint64)
    )


@dataclass(frozen=True)
class _Scan:
    corpus: Corpus
    shard: Shard
    tokenizer: Path
    keys: np.ndarray


def _keys_in_shard(scan: _Scan) -> set[int]:
    tokenizer, wanted, found = Tokenizer(scan.tokenizer), set(scan.keys.tolist()), set()
    folder = scan.corpus.folder
    for record in read_index(folder, scan.shard)[:, None]:
        (block,) = read_blocks(folder, scan.shard, record)
        for column, language in zip(block.examples(), scan.corpus.languages, strict=False):
            if modality_of(language):
                texts = list(map(digest, stored_in(column)))
            else:
                texts = tokenizer.decode_all(column.split_at(EOS)[0].tolist())
            for text in texts:
                found |= wanted.intersection(keys_of(text, language))
    return found


def keys_in(corpus: Corpus, keys: np.ndarray, tokenizer: Path, parallel_map: ParallelMap = map) -> set[int]:
    return set().union(
        *parallel_map(_keys_in_shard, (_Scan(corpus, shard, tokenizer, keys) for shard in corpus.shards))
    )


def count_overlap(
    corpus: Corpus, sets: Sequence[HeldOutSet], tokenizer: Path, parallel_map: ParallelMap
) -> dict[str, int]:
    """For each set, its lines with a side that occurs in the corpus's shards."""
    found = keys_in(corpus, held_out_keys(sets), tokenizer, parallel_map)
    return {held_out.title: sum(not found.isdisjoint(keys) for keys in _keys_by_line(held_out)) for held_out in sets}
