"""A recipe's raw text to a tokenizer, shards and a manifest. A finished folder can take more corpora and sets."""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, filterfalse
from pathlib import Path

from polymt.core.config.languages import modality_of
from polymt.core.config.recipe import SPLITS, Recipe, TextSet, TokenizerSpec
from polymt.core.console import progress, say
from polymt.core.errors import OutOfMemory, PolymtError, WorkersLost, redacted
from polymt.core.files import atomic_write, read_versioned, remove, remove_if_empty, sweep, write_json
from polymt.core.parallel import ParallelMap
from polymt.data.download import fetch
from polymt.data.formats.base import TextFile
from polymt.data.loader.sampler import divide
from polymt.data.prepare.changes import Inputs, added_sets, changed_inputs, record_inputs
from polymt.data.prepare.held_out import count_overlap, held_out_keys, key_of, save_held_out
from polymt.data.prepare.parts import can_be_divided, parts_of, unpack, unpacked
from polymt.data.prepare.repeats import find_repeats
from polymt.data.prepare.rows import Reader, Run, check_readable
from polymt.data.prepare.sharding import build_shard, gather_corpus, shard_jobs
from polymt.data.prepare.spill import Spill, chunked, is_spilled, spill
from polymt.data.shards.manifest import FORMAT, LATEST_FORMAT, MANIFEST, Corpus, HeldOutSet, PreparedData
from polymt.data.shards.remote import find_tokenizer
from polymt.data.text.adapt import adapt
from polymt.data.text.tokenizer import Tokenizer

_BYTES_PER_LINE = 500  # a longer line, or a document, counts as several

_WORK, _ATTEMPT = "work", "attempt.json"


def check_given_tokenizer(recipe: Recipe) -> None:
    if recipe.tokenizer.trim and not (recipe.tokenizer.adapt or recipe.tokenizer.path):
        raise PolymtError("tokenizer.trim needs a model to trim: set model.init, or tokenizer.adapt in a recipe")
    if recipe.tokenizer.path:
        known = find_tokenizer(recipe.tokenizer.path).languages
        if unknown := sorted(set(recipe.languages) - set(known)):
            raise PolymtError(
                f"the tokenizer in {recipe.tokenizer.path} has no tag for {', '.join(unknown)}, only for "
                f"{', '.join(known)}. Leave out tokenizer.path to train a new one, or use tokenizer.adapt."
            )


def make_tokenizer(recipe: Recipe, spills: Sequence[tuple[TextSet, Spill]], held_out: set[int], folder: Path) -> None:
    if recipe.tokenizer.path:
        with atomic_write(folder) as temporary:
            shutil.copytree(find_tokenizer(recipe.tokenizer.path).folder, temporary)
        return
    if recipe.tokenizer.adapt:
        # Balancing would leave out lines of the larger languages, and trimming their pieces.
        sample = balanced_sample(recipe.tokenizer.model_copy(update={"temperature": 1}), spills, held_out)
        adapt(find_tokenizer(recipe.tokenizer.adapt), sample, recipe.tokenizer.trim, folder)
        return
    sample = balanced_sample(recipe.tokenizer, spills, held_out)
    lines = [line for lines in sample.values() for line in lines]
    lines += [line.upper() for line in lines[:: round(1 / share)]] if (share := recipe.tokenizer.upper_case) else []
    say(f"Training a {recipe.tokenizer.type} tokenizer on {len(lines):,} lines")
    Tokenizer.train(lines, recipe.languages, recipe.tokenizer, folder)


def balanced_sample(
    spec: TokenizerSpec, spills: Sequence[tuple[TextSet, Spill]], held_out: set[int]
) -> dict[str, list[str]]:
    """Lines shared among languages by temperature. A language with too few for its share repeats them."""
    available: Counter[str] = Counter()
    spills = [(corpus, spilled) for corpus, spilled in spills if not modality_of(corpus.languages[-1])]
    if not spills:
        raise PolymtError("there is no text to make a tokenizer of. Add a corpus with some, or set tokenizer.path.")
    for corpus, spilled in spills:
        size = max(spilled.rows, spilled.text_bytes // len(corpus.languages) // _BYTES_PER_LINE)
        available.update(dict.fromkeys(filterfalse(modality_of, corpus.languages), size))
    quota = divide(min(spec.sample_lines, available.total()), available, spec.temperature)
    sample: dict[str, list[str]] = {language: [] for language in available}
    for corpus, spilled in spills:
        languages = list(filterfalse(modality_of, corpus.languages))
        wanted = {language: -(-quota[language] * spilled.rows // available[language]) for language in languages}
        unseen = held_out if corpus.clean.held_out else set()
        columns = list(zip(*spilled.sample(max(1, *wanted.values())), strict=True))[-len(languages) :]
        for (language, count), column in zip(wanted.items(), columns, strict=True):
            texts = [lines for text in column if (lines := [x for x in text.split("\n") if key_of(x) not in unseen])]
            sample[language] += (line for index in range(count if texts else 0) for line in texts[index % len(texts)])
    if not any(sample.values()):
        raise PolymtError("every training line is also in a validation or test set; `clean: false` keeps them")
    return sample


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
    try:
        return _add_sets(recipe, new, old, inputs, parallel_map)
    except (WorkersLost, OutOfMemory):
        raise  # the same command can continue
    except PolymtError:
        _clear_attempt(old)
        raise


def _add_sets(
    recipe: Recipe, new: dict[str, list[TextSet]], old: PreparedData, inputs: Inputs, parallel_map: ParallelMap
) -> PreparedData:
    folder = old.folder
    reader = Reader([text_set for sets in new.values() for text_set in sets], folder / _WORK / "unpacked")
    saved = {
        split: [
            save_held_out(folder / split / one.name, one.languages, reader.runs(one), one, one.has_documents)
            for one in new[split]
        ]
        for split in ("valid", "test")
    }
    spills = list(_spills(new["corpora"], reader, folder / _WORK, parallel_map))
    if recipe.holdout:
        saved["valid"] = [_hold_out(corpus, spilled, recipe.holdout, folder) for corpus, spilled in spills]
    data = replace(old, valid=old.valid + saved["valid"], test=old.test + saved["test"])

    keys = held_out_keys(data.valid + data.test)
    if not (folder / "tokenizer").exists():
        make_tokenizer(recipe, spills, set(keys.tolist()), folder / "tokenizer")
    repeats = find_repeats(spills, folder / _WORK / "repeats", parallel_map)
    jobs = [shard_jobs(corpus, spilled, repeats[corpus.name], keys, folder) for corpus, spilled in spills]
    with progress("writing shards", sum(map(len, jobs))) as advance:
        for _ in parallel_map(build_shard, (job for corpus in jobs for job in corpus)):
            advance()
    corpora = [_gathered(gather_corpus(of_corpus), of_corpus[0].corpus, data.valid + data.test) for of_corpus in jobs]

    merged = inputs | old.inputs | {split: old.inputs.get(split, {}) | inputs[split] for split in SPLITS}
    data = replace(data, corpora=list(_with_overlap(old.corpora + corpora, data, parallel_map)), inputs=merged)
    data.save()
    remove(folder / _WORK)
    return data


def _begin(recipe: Recipe, new: dict[str, list[TextSet]], old: PreparedData) -> Inputs:
    """An unfinished attempt is continued if it was at the same data, and otherwise cleared away."""
    folder, attempt = old.folder, old.folder / _WORK / _ATTEMPT
    check_given_tokenizer(recipe)
    check_readable(text_set for sets in new.values() for text_set in sets)
    fetch([text_set for sets in new.values() for text_set in sets], recipe.checksums)
    if attempt.exists():
        sweep(folder)
        saved = read_versioned(attempt, FORMAT)["inputs"]
        same_sets = all(list(saved[split]) == [text_set.name for text_set in new[split]] for split in SPLITS)
        if same_sets and not any(changed_inputs(recipe, saved)):
            return saved
        _clear_attempt(old)
    inputs = record_inputs(recipe, new)
    taken = [path for path in _folders_of(inputs, old) if path.exists()]
    if any(not path.name.startswith(".") for path in (folder / _WORK).glob("*")):
        taken += [folder / _WORK]
    if taken:
        raise PolymtError(f"{taken[0]} exists, and polymt did not make it. Prepare into another folder.")
    write_json(attempt, {"format": FORMAT, "inputs": redacted(inputs)})
    return inputs


def _folders_of(inputs: Inputs, old: PreparedData) -> list[Path]:
    """Those that preparing these inputs adds to `old`."""
    names = {split: list(inputs[split]) for split in SPLITS}
    names["valid"] += names["corpora"] if inputs["holdout"] else []
    folders = [
        old.folder / split / name for split in SPLITS for name in names[split] if name not in old.inputs.get(split, ())
    ]
    return folders if old.corpora else [*folders, old.folder / "tokenizer"]


def _clear_attempt(old: PreparedData) -> None:
    if (attempt := old.folder / _WORK / _ATTEMPT).exists():
        for path in [*_folders_of(read_versioned(attempt, FORMAT)["inputs"], old), old.folder / _WORK]:
            remove(path)
    for split in SPLITS:
        remove_if_empty(old.folder / split)


def made_in(folder: Path) -> list[Path]:
    """What preparing has made there, finished or not. Anything else in the folder is the user's."""
    nothing, made = PreparedData(folder, [], [], [], {}), list[Path]()
    for record, holder in ((folder / _WORK / _ATTEMPT, folder / _WORK), (folder / MANIFEST, folder / MANIFEST)):
        if record.exists():
            made += [*_folders_of(read_versioned(record, LATEST_FORMAT)["inputs"], nothing), holder]
    return made


def _require_examples(name: str, kept: int, dropped: dict[str, int], findings: Sequence[str] = ()) -> None:
    if not kept:
        reasons = ", ".join(f"{count:,} as {rule}" for rule, count in dropped.items())
        reasons += "".join(f". For one, {finding}" for finding in findings[:1])
        if "in_other_corpus" in dropped:
            reasons += ". To have its lines twice, give it `clean: {duplicates: false}`"
        raise PolymtError(f"the corpus '{name}' " + (f"lost every line: {reasons}" if dropped else "is empty"))


def _spills(
    corpora: Sequence[TextSet], reader: Reader, work: Path, parallel_map: ParallelMap
) -> Iterator[tuple[TextSet, Spill]]:
    plain, to_unpack = {}, list[tuple[TextFile, Path]]()
    for corpus in corpora:
        if not is_spilled(work / "cleaned" / corpus.name):
            groups = reader.aligned_files(corpus)
            if can_be_divided(corpus, groups):
                plain[corpus.name] = unpacked(groups, work / "plain" / corpus.name)
                to_unpack += zip(chain(*groups), (file.path for file in chain(*plain[corpus.name])), strict=True)
    for _ in parallel_map(unpack, to_unpack):  # those of all corpora at once, since a file keeps only one worker busy
        pass
    for corpus in corpora:
        with progress(f"reading {corpus.name}", None) as advance:
            is_divided = corpus.name in plain
            chunks = parts_of(corpus, plain[corpus.name], parallel_map) if is_divided else chunked(reader.runs(corpus))
            spilled = spill(chunks, corpus, work / "cleaned" / corpus.name, parallel_map, advance)
        remove(work / "plain" / corpus.name)
        _require_examples(corpus.name, spilled.rows, spilled.tally.dropped)
        yield corpus, spilled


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
        corpus.name, corpus.examples, corpus.report["dropped"], corpus.report["findings"] if text_set.modality else ()
    )
    overlap = {held_out_set.title: 0 for held_out_set in held_out if text_set.clean.held_out}
    return replace(corpus, report=corpus.report | {"overlap": overlap})


def _with_overlap(corpora: Sequence[Corpus], data: PreparedData, parallel_map: ParallelMap) -> Iterator[Corpus]:
    """Shards are searched for each set that was not kept out of them when they were written."""
    for corpus in corpora:
        overlap = corpus.report["overlap"]
        if unchecked := [held_out_set for held_out_set in data.valid + data.test if held_out_set.title not in overlap]:
            say(f"Searching '{corpus.name}' for held-out sentences")
            overlap = overlap | count_overlap(corpus, unchecked, data.folder / "tokenizer", parallel_map)
        yield replace(corpus, report=corpus.report | {"overlap": overlap})
