"""Rating, mining and aligning the pairs of two files."""

import sys
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from polymt.baselines.alignment import MOST_CELLS, align
from polymt.config.entries import Reading
from polymt.config.languages import canonical, known_language
from polymt.console import progress, say
from polymt.corpus.cleaning import normalized
from polymt.corpus.loose import read_input, rows_side_by_side
from polymt.curate.margin import best_pairs
from polymt.curate.mine import MOST_LINES
from polymt.curate.spaces import Embedded, in_one_space
from polymt.decode.measures import encoded, ratings
from polymt.decode.searcher import Searcher, shared_searcher
from polymt.decode.teacher import Teacher
from polymt.errors import PolymtError, require
from polymt.store.saved import SavedModel

Files = Sequence[tuple[str, Path]]
_LINES_AT_ONCE = 16_384


def _print(lines: Iterable[str]) -> None:
    sys.stdout.buffer.write("".join(f"{line}\n" for line in lines).encode())


def _in_its_languages(model: SavedModel, files: Files) -> Files:
    if not model.shape.encoder_layers:
        raise PolymtError(f"this needs a model with an encoder, and {model.folder} is {model.shape.kind}")
    return [(known_language(code, model.tokenizer.languages), path) for code, path in files]


def print_ratings(model: SavedModel, files: Files, reading: Reading, device: str) -> None:
    files, searcher = _in_its_languages(model, files), Searcher(model, device)
    if not model.shape.translates:
        raise PolymtError(f"{model.folder} is {model.shape.kind}, and cannot rate a translation")
    (source, _), (to, _) = files
    rows = rows_side_by_side(files, reading)
    while part := list(islice(rows, _LINES_AT_ONCE)):
        sources, targets = zip(*part, strict=True)
        rated = ratings(searcher, encoded(searcher, sources, source), encoded(searcher, targets, to), source, to)
        _print(f"{rating:.4f}" for rating in rated)


def _distinct_lines(language: str, path: Path, reading: Reading) -> list[str]:
    """A line that is there twice would be its own nearest rival."""
    lines: dict[str, None] = {}
    for line in read_input([path], language, reading):
        lines.update(dict.fromkeys(filter(None, normalized([line.replace("\t", " ")]))))
        if len(lines) > MOST_LINES:
            raise PolymtError(f"{path} has over {MOST_LINES:,} lines. Divide it, as by date or site.")
    if not lines:
        raise PolymtError(f"{path} has no text")
    return list(lines)


def print_mined(model: SavedModel, files: Files, reading: Reading, device: str, threshold: float) -> None:
    require("faiss", "mine")
    files, both = _in_its_languages(model, files), []
    first, second = texts = [_distinct_lines(language, path, reading) for language, path in files]
    teacher = Teacher(model, model.tokenizer, (searcher := shared_searcher(model, device)).longest, device)
    with progress("embedding", len(first) + len(second)) as advance:
        for (language, _), lines in zip(files, texts, strict=True):
            ids, parts = encoded(searcher, lines, language), []
            for start in range(0, len(lines), _LINES_AT_ONCE):
                parts.append(teacher.embed(ids.slice(start, start + _LINES_AT_ONCE), language))
                advance(len(parts[-1]))
            both.append(Embedded(language, ids, np.concatenate(parts)))
    vectors = in_one_space(teacher, *both)
    found = best_pairs(vectors[0], vectors[1], threshold)
    _print(f"{margin:.4f}\t{first[a]}\t{second[b]}" for a, b, margin in zip(*found, strict=True))
    say(f"Found {len(found.margins):,} pairs among {len(first):,} and {len(second):,} distinct lines.")


def print_alignments(files: Files, reading: Reading) -> None:
    """Words are what spaces divide."""
    sources, targets, cells = [], [], 0
    for number, (source, target) in enumerate(
        rows_side_by_side([(canonical(code), path) for code, path in files], reading), 1
    ):
        sources.append(source.split())
        targets.append(target.split())
        if (cells := cells + len(sources[-1]) * len(targets[-1])) > MOST_CELLS:
            raise PolymtError(
                f"{files[0][1]}:{number}: the text up to here is all that can be aligned at once. Divide it."
            )
    _print(" ".join(f"{i}-{j}" for i, j in links) for links in align(sources, targets))
