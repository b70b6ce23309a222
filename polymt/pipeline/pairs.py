"""Rating, mining and aligning the pairs of two files."""

import sys
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from polymt.core.config.languages import canonical, known_source
from polymt.core.config.recipe import Reading
from polymt.core.console import progress, say
from polymt.core.errors import PolymtError, require
from polymt.data.inputs import read_input, rows_side_by_side
from polymt.data.prepare.cleaning import normalized
from polymt.data.text.words import UNIT
from polymt.inference.scoring import encoded, ratings
from polymt.inference.search.searcher import Searcher, shared_searcher
from polymt.inference.sentence_encoder import similarities
from polymt.inference.teacher import Teacher
from polymt.models.io.saved import SavedModel
from polymt.pipeline.stages.mine import MOST_LINES, Embedded, mined_pairs
from polymt.smt.alignment import MOST_CELLS, MOST_WORDS, links_by_pair

Files = Sequence[tuple[str, Path]]
_LINES_AT_ONCE = 16_384


def _print(lines: Iterable[str]) -> None:
    sys.stdout.buffer.write("".join(f"{line}\n" for line in lines).encode())


def _in_its_languages(model: SavedModel, files: Files) -> Files:
    return [(known_source(code, model.tokenizer.languages), path) for code, path in files]


def print_ratings(model: SavedModel, files: Files, reading: Reading, device: str) -> None:
    files, searcher = _in_its_languages(model, files), Searcher(model, device)
    if not model.config.rates_pairs:
        raise PolymtError(f"{model} is {model.config.kind}, and cannot rate a translation")
    (source, _), (to, _) = files
    rows = rows_side_by_side(files, reading)
    while part := list(islice(rows, _LINES_AT_ONCE)):
        sources, targets = zip(*part, strict=True)
        if model.config.is_sentence_encoder:
            rated = similarities(Path(model.address), sources, targets, device)
        else:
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
    if not model.config.embeds:
        raise PolymtError(f"this needs a model with an encoder, and {model} is {model.config.kind}")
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
    found = mined_pairs(teacher, both[0], both[1], threshold)
    _print(f"{margin:.4f}\t{first[a]}\t{second[b]}" for a, b, margin in zip(*found, strict=True))
    say(f"Found {len(found.margins):,} pairs among {len(first):,} and {len(second):,} distinct lines.")


def print_alignments(files: Files, reading: Reading) -> None:
    """Words are what spaces divide. In a script without spaces, each letter is one."""
    sources, targets, cells = [], [], 0
    for number, (source, target) in enumerate(
        rows_side_by_side([(canonical(code), path) for code, path in files], reading), 1
    ):
        sources.append(UNIT.findall(source))
        targets.append(UNIT.findall(target))
        for (_, path), words in zip(files, (sources[-1], targets[-1]), strict=True):
            if len(words) > MOST_WORDS:
                raise PolymtError(f"{path}:{number}: a line of over {MOST_WORDS:,} words cannot be aligned. Divide it.")
        if (cells := cells + len(sources[-1]) * len(targets[-1])) > MOST_CELLS:
            raise PolymtError(
                f"{files[0][1]}:{number}: the text up to here is all that can be aligned at once. Divide it."
            )
    _print(" ".join(f"{i}-{j}" for i, j in links) for links in links_by_pair(sources, targets))
