"""A guess at a recipe's corpora before they are prepared, from the start of each file."""

import math
from pathlib import Path

import fsspec
from fsspec.utils import infer_compression

from polymt.config.recipe import CorpusSpec, Recipe
from polymt.corpus.manifest import Corpus
from polymt.corpus.shards import Shard
from polymt.corpus.sources import local_path

_SAMPLE_BYTES = 16 << 20
_BYTES_PER_TOKEN = 4.5


def _lines_and_bytes(path: Path) -> tuple[float, float]:
    with path.open("rb") as file:
        sample = fsspec.compression.compr[infer_compression(path.name.lower())](file, mode="rb").read(_SAMPLE_BYTES)
        scale = path.stat().st_size / file.tell() if len(sample) == _SAMPLE_BYTES else 1
    return max(sample.count(b"\n"), 1) * scale, len(sample) * scale


def _estimate(recipe: Recipe, spec: CorpusSpec, readable: bool) -> Corpus:
    paths = [local_path(recipe, spec.files[language]) for language in spec.languages]
    sizes = [_lines_and_bytes(path) if readable else (1e6, 1e8) for path in paths]
    first, last = spec.line_range
    lines = max(math.ceil(min(sizes[0][0], last or math.inf)) - first + 1, 1)
    tokens = [math.ceil(lines * size / count / _BYTES_PER_TOKEN) for count, size in sizes]
    kind = "parallel" if len(paths) > 1 else "monolingual"
    return Corpus(Path(), spec.label, kind, spec.languages, [Shard("", lines, 0, "", 0)], [[0, lines, *tokens]])  # type: ignore[arg-type]


def estimated_corpora(recipe: Recipe, readable: bool) -> list[Corpus]:
    """Without `readable` files the sizes mean nothing, but the corpora still show whether each stage has data."""
    return [_estimate(recipe, spec, readable) for spec in recipe.corpora]
