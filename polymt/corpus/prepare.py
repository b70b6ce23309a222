"""A recipe's raw text to a tokenizer, shards and a manifest."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from polymt.config.recipe import Holdout, Recipe, TextSet
from polymt.console import progress, say, warn
from polymt.corpus.cleaning import is_held_out, sentence_keys
from polymt.corpus.inputs import INPUTS, changed_inputs, record_inputs
from polymt.corpus.manifest import MANIFEST, HeldOutSet, PreparedData
from polymt.corpus.sharding import build_shard, gather_corpus, shard_tasks
from polymt.corpus.shares import divide
from polymt.corpus.sources import fetch, local_path, require_files
from polymt.corpus.spill import Row, Spill, spill
from polymt.errors import PolymtError
from polymt.files import remove, sweep, write_lines
from polymt.taskmap import TaskMap
from polymt.text.lines import normalize, read_aligned
from polymt.text.tokenizer import Tokenizer

_MADE_HERE = ("work", "tokenizer", "corpora", "valid", "test")


def load_prepared(recipe: Recipe, folder: Path) -> PreparedData | None:
    """What `folder` holds, if it is finished. It must have come from this recipe."""
    if not (folder / MANIFEST).exists() or not (folder / INPUTS).exists():
        return None
    if changes := changed_inputs(recipe, folder):
        raise PolymtError(
            f"{folder} was prepared from other data: {'; '.join(changes[:5])}. Use another folder, or delete this one."
        )
    return PreparedData.load(folder)


def prepare(recipe: Recipe, folder: Path, task_map: TaskMap = map) -> PreparedData:
    """Prepare `folder`, continuing from where a killed attempt stopped."""
    _begin(recipe, folder)
    spills = []
    with progress("reading corpora", len(recipe.corpora)) as advance:
        for spec in recipe.corpora:
            spills.append(spill(_rows(recipe, spec), spec.clean, folder / "work" / spec.label, task_map))
            _require_examples(spec.label, spills[-1].rows, spills[-1].tally.dropped)
            advance()

    valid = _validation_sets(recipe, spills, folder / "valid")
    test = [_save_set(folder / "test" / spec.label, spec.languages, _rows(recipe, spec)) for spec in recipe.test]
    held_out = (line for text_set in valid + test for code in text_set.languages for line in text_set.lines(code))
    keys = np.unique(sentence_keys(held_out))

    if not (folder / "tokenizer").exists():
        sample = _tokenizer_sample(recipe, spills, keys)
        say(f"Training a {recipe.tokenizer.type} tokenizer on {len(sample):,} lines")
        Tokenizer.train(sample, recipe.languages, recipe.tokenizer, folder / "tokenizer")

    tasks = [
        shard_tasks(spec, spilled, keys, folder / "tokenizer", folder / "corpora" / spec.label)
        for spec, spilled in zip(recipe.corpora, spills, strict=True)
    ]
    with progress("writing shards", sum(map(len, tasks))) as advance:
        for _ in task_map(build_shard, (task for corpus in tasks for task in corpus)):
            advance()
    data = PreparedData(folder, [gather_corpus(corpus) for corpus in tasks], valid, test)
    for corpus in data.corpora:
        _require_examples(corpus.name, corpus.examples, corpus.report["dropped"])
    data.save()
    remove(folder / "work")
    return data


def _begin(recipe: Recipe, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    sweep(folder)
    require_files(recipe)
    fetch(recipe)
    if (folder / INPUTS).exists():
        if not changed_inputs(recipe, folder):
            return
        for name in _MADE_HERE:  # an unfinished attempt at other data
            remove(folder / name)
    elif taken := [name for name in (*_MADE_HERE, MANIFEST) if (folder / name).exists()]:
        raise PolymtError(f"{folder / taken[0]} exists, and polymt did not make it. Prepare into another folder.")
    record_inputs(recipe, folder)


def _require_examples(name: str, kept: int, dropped: dict[str, int]) -> None:
    if not kept:
        reasons = ", ".join(f"{count:,} as {rule}" for rule, count in dropped.items())
        raise PolymtError(f"the corpus '{name}' " + (f"lost every line: {reasons}" if dropped else "is empty"))


def _rows(recipe: Recipe, spec: TextSet) -> Iterator[Row]:
    """The rows in the set's range. The files are read to their ends, because unequal lengths put any range in doubt."""
    paths = [local_path(recipe, spec.files[language]) for language in spec.languages]
    first, last = spec.line_range
    rows, number = enumerate(read_aligned(paths), 1), 0
    for number, row in islice(rows, last):
        if number >= first:
            yield row
    if spec.lines and number < (last or first):
        raise PolymtError(f"'{spec.label}' asks for lines {spec.lines}, but {paths[0]} has {number:,}")
    for _ in rows:
        pass


def _save_set(folder: Path, languages: list[str], rows: Iterable[Row]) -> HeldOutSet:
    return save_held_out(folder, languages, rows, f"the {folder.parent.name} set '{folder.name}'")


def save_held_out(folder: Path, languages: list[str], rows: Iterable[Row], title: str) -> HeldOutSet:
    every = [[normalize(side.strip()) for side in row] for row in rows]
    kept = [row for row in every if any(row)]
    if not kept:
        raise PolymtError(f"{title} is empty")
    if len(kept) < len(every):
        warn(f"{title}: left out {len(every) - len(kept):,} lines that are blank in every language")
    held_out = HeldOutSet(folder, languages)
    for language, lines in zip(languages, zip(*kept, strict=True), strict=True):
        write_lines(held_out.path(language), lines)
    return held_out


def _validation_sets(recipe: Recipe, spills: Sequence[Spill], folder: Path) -> list[HeldOutSet]:
    if not isinstance(recipe.valid, Holdout):
        return [_save_set(folder / spec.label, spec.languages, _rows(recipe, spec)) for spec in recipe.valid]
    sets = []
    for spec, spilled in zip(recipe.corpora, spills, strict=True):
        if 2 * recipe.valid.holdout > spilled.rows:
            raise PolymtError(
                f"a holdout of {recipe.valid.holdout:,} lines would take over half of '{spec.label}', "
                f"which has {spilled.rows:,}"
            )
        sets.append(_save_set(folder / spec.label, spec.languages, spilled.sample(recipe.valid.holdout)))
    return sets


def _tokenizer_sample(recipe: Recipe, spills: Sequence[Spill], held_out_keys: np.ndarray) -> list[str]:
    """Lines shared among languages by temperature. A language with too few for its share repeats them."""
    available: Counter[str] = Counter()
    for spec, spilled in zip(recipe.corpora, spills, strict=True):
        available.update(dict.fromkeys(spec.languages, spilled.rows))
    quota = divide(min(recipe.tokenizer.sample_lines, available.total()), available, recipe.tokenizer.temperature)
    sample: list[str] = []
    for spec, spilled in zip(recipe.corpora, spills, strict=True):
        wanted = [-(-quota[language] * spilled.rows // available[language]) for language in spec.languages]
        for count, column in zip(wanted, zip(*spilled.sample(max(1, *wanted)), strict=True), strict=True):
            lines = [line for line, out in zip(column, is_held_out(column, held_out_keys), strict=True) if not out]
            sample += (lines[index % len(lines)] for index in range(count if lines else 0))
    if not sample:
        raise PolymtError("every training line is also in a validation or test set")
    return sample
