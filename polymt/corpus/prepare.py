"""A recipe's raw text to a tokenizer, shards and a manifest. A finished folder can take more corpora and sets."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from polymt.config.entries import TextSet
from polymt.config.recipe import SPLITS, Recipe
from polymt.console import progress, say
from polymt.corpus.held_out import count_overlap, held_out_keys, save_held_out
from polymt.corpus.inputs import Inputs, added_sets, changed_inputs, record_inputs
from polymt.corpus.manifest import FORMAT, MANIFEST, Corpus, HeldOutSet, PreparedData
from polymt.corpus.media import check_readable
from polymt.corpus.rows import Reader, Run
from polymt.corpus.sharding import build_shard, gather_corpus, shard_jobs
from polymt.corpus.sources import fetch
from polymt.corpus.spill import Spill, spill
from polymt.corpus.store import find_tokenizer
from polymt.corpus.vocabulary import check_given_tokenizer, make_tokenizer
from polymt.errors import PolymtError
from polymt.files import read_versioned, remove, sweep, write_json
from polymt.parallel import ParallelMap

_WORK, _ATTEMPT = "work", "attempt.json"


def existing_data(recipe: Recipe, folder: Path, shards_at: str | None = None) -> PreparedData | None:
    """What `folder` holds, if it is finished. The recipe may have more than that, and nothing different."""
    if not (folder / MANIFEST).exists():
        return None
    data = PreparedData.load(folder, shards_at)
    changes = list(changed_inputs(recipe, data.inputs, data.tokenizer.fingerprint))
    model = None if recipe.tokenizer.path else recipe.tokenizer.adapt
    if model and not data.tokenizer.derives_from(find_tokenizer(model)):
        changes.append(f"its tokenizer does not come from that of {model}")
    if changes:
        raise PolymtError(
            f"{shards_at or folder} was prepared from other data: {'; '.join(changes[:5])}. "
            "Use another folder, or delete this one."
        )
    if not recipe.tokenizer.path and (added := added_sets(recipe, data.inputs)["corpora"]):
        raise PolymtError(
            f"{shards_at or folder} was prepared without '{added[0].name}'. To add it and keep the tokenizer, set "
            f"tokenizer.path={shards_at or folder}. To train a tokenizer on everything, use another folder."
        )
    return data


def is_complete(recipe: Recipe, data: PreparedData | None) -> bool:
    return data is not None and not any(added_sets(recipe, data.inputs).values())


def prepare(
    recipe: Recipe, folder: Path, parallel_map: ParallelMap = map, shards_at: str | None = None
) -> PreparedData:
    """Prepare what `folder` lacks, continuing from where a killed attempt stopped."""
    old = existing_data(recipe, folder, shards_at) or PreparedData(folder, [], [], [], {})
    new = added_sets(recipe, old.inputs)
    if not any(new.values()):
        return old
    inputs = _begin(recipe, new, old)
    reader = Reader([each for sets in new.values() for each in sets], folder / _WORK / "unpacked")
    saved = {
        split: [
            save_held_out(folder / split / each.name, each.languages, reader.runs(each), each) for each in new[split]
        ]
        for split in ("valid", "test")
    }
    spills = [(corpus, _spill(corpus, reader, folder, parallel_map)) for corpus in new["corpora"]]
    if recipe.holdout:
        saved["valid"] = [_hold_out(corpus, spilled, recipe.holdout, folder) for corpus, spilled in spills]
    data = replace(old, valid=old.valid + saved["valid"], test=old.test + saved["test"])

    keys = held_out_keys(data.valid + data.test)
    if not (folder / "tokenizer").exists():
        make_tokenizer(recipe, spills, set(keys.tolist()), folder / "tokenizer")
    jobs = [shard_jobs(*pair, keys, folder / "tokenizer", folder / "corpora" / pair[0].name) for pair in spills]
    with progress("writing shards", sum(map(len, jobs))) as advance:
        for _ in parallel_map(build_shard, (job for corpus in jobs for job in corpus)):
            advance()
    corpora = [_gathered(gather_corpus(own), own[0].corpus, data.valid + data.test) for own in jobs]

    merged = inputs | old.inputs | {split: old.inputs.get(split, {}) | inputs[split] for split in SPLITS}
    data = replace(data, corpora=list(_with_overlap(old.corpora + corpora, data, parallel_map)), inputs=merged)
    data.save()
    remove(folder / _WORK)
    return data


def _begin(recipe: Recipe, new: dict[str, list[TextSet]], old: PreparedData) -> Inputs:
    """An unfinished attempt is continued if it was at the same data, and otherwise cleared away."""
    folder, attempt = old.folder, old.folder / _WORK / _ATTEMPT
    check_given_tokenizer(recipe)
    check_readable(each for sets in new.values() for each in sets)
    fetch([each for sets in new.values() for each in sets], recipe.checksums)
    made_here = ["tokenizer", *SPLITS]
    if attempt.exists():
        sweep(folder)
        saved = read_versioned(attempt, FORMAT)["inputs"]
        same_sets = all(list(saved[split]) == [each.name for each in new[split]] for split in SPLITS)
        if same_sets and not any(changed_inputs(recipe, saved)):
            return saved
    elif not old.corpora and (taken := [name for name in made_here if (folder / name).exists()]):
        raise PolymtError(f"{folder / taken[0]} exists, and polymt did not make it. Prepare into another folder.")
    kept = {folder / "corpora" / corpus.name for corpus in old.corpora} | {s.folder for s in old.valid + old.test}
    leftovers = [path for split in SPLITS for path in (folder / split).glob("*") if path not in kept]
    leftovers += [folder / "tokenizer"] * (not old.corpora) + [folder / _WORK / name for name in ("spill", "unpacked")]
    for path in leftovers if attempt.exists() else ():
        remove(path)
    if not attempt.exists() and any(not path.name.startswith(".") for path in (folder / _WORK).glob("*")):
        raise PolymtError(f"{folder / _WORK} exists, and polymt did not make it. Prepare into another folder.")
    inputs = record_inputs(recipe, new)
    write_json(attempt, {"format": FORMAT, "inputs": inputs})
    return inputs


def _require_examples(name: str, kept: int, dropped: dict[str, int], findings: Sequence[str] = ()) -> None:
    if not kept:
        reasons = ", ".join(f"{count:,} as {rule}" for rule, count in dropped.items())
        reasons += "".join(f". For one, {finding}" for finding in findings[:1])
        raise PolymtError(f"the corpus '{name}' " + (f"lost every line: {reasons}" if dropped else "is empty"))


def _spill(corpus: TextSet, reader: Reader, folder: Path, parallel_map: ParallelMap) -> Spill:
    with progress(f"reading {corpus.name}", None) as advance:
        spilled = spill(reader.runs(corpus), corpus, folder / _WORK / "spill" / corpus.name, parallel_map, advance)
    _require_examples(corpus.name, spilled.rows, spilled.tally.dropped)
    return spilled


def _hold_out(corpus: TextSet, spilled: Spill, count: int, folder: Path) -> HeldOutSet:
    if 2 * count > spilled.rows:
        raise PolymtError(
            f"a holdout of {count:,} lines would take over half of '{corpus.name}', which has {spilled.rows:,}"
        )
    if not corpus.clean.held_out:
        raise PolymtError(f"a holdout cannot leave '{corpus.name}', whose `clean` keeps held-out sentences")
    rows = spilled.sample(count)
    if len(corpus.languages) == 1:
        rows = [[line] for (text,) in rows for line in text.split("\n")]
    names = [f"the holdout of '{corpus.name}'"] * len(corpus.languages)
    return save_held_out(folder / "valid" / corpus.name, corpus.languages, [Run(names, 1, rows[:count])], corpus)


def _gathered(corpus: Corpus, text_set: TextSet, held_out: Sequence[HeldOutSet]) -> Corpus:
    _require_examples(
        corpus.name, corpus.examples, corpus.report["dropped"], corpus.report["findings"] if text_set.medium else ()
    )
    overlap = {each.title: 0 for each in held_out if text_set.clean.held_out}
    return replace(corpus, report=corpus.report | {"overlap": overlap})


def _with_overlap(corpora: Sequence[Corpus], data: PreparedData, parallel_map: ParallelMap) -> Iterator[Corpus]:
    """Shards are searched for each set that was not kept out of them when they were written."""
    for corpus in corpora:
        overlap = corpus.report["overlap"]
        if unchecked := [each for each in data.valid + data.test if each.title not in overlap]:
            say(f"Searching '{corpus.name}' for held-out sentences")
            overlap = overlap | count_overlap(corpus, unchecked, data.folder / "tokenizer", parallel_map)
        yield replace(corpus, report=corpus.report | {"overlap": overlap})
