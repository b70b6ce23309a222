"""The back-translation stage: restartable chunks, gathered into one corpus for each target language."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from polymt.backtranslate.generate import DROP_RULES, BacktranslateJob, back_translate_chunk
from polymt.backtranslate.plan import foreign_ids, plan_chunks
from polymt.config.languages import known_language
from polymt.config.stages import BacktranslateStage
from polymt.console import say, warn
from polymt.corpus.made import by_shard, save_made, write_corpus
from polymt.corpus.manifest import Corpus
from polymt.corpus.mapping import CHUNKS, MappedChunks, map_corpus
from polymt.decode.teacher import Teacher
from polymt.errors import PolymtError
from polymt.parallel import ParallelMap
from polymt.text.tokenizer import Tokenizer


def back_translate(
    stage: BacktranslateStage,
    folder: Path,
    teacher: Teacher,
    corpora: Sequence[Corpus],
    seed: int,
    parallel_map: ParallelMap,
) -> None:
    languages, history = teacher.tokenizer.languages, teacher.model.history
    pivot = known_language(stage.pivot, languages) if stage.pivot else history.best_pivot()
    if stage.search.vote:
        pivot = None  # the search itself goes both ways
    chunks, key = plan_chunks(stage, corpora, languages), (seed, folder.name)
    unwritten = {code for chunk in chunks for code in chunk.sources if not history.has_written(code)}
    foreign = {
        code: foreign_ids(code, corpora, len(teacher.tokenizer)) for code in unwritten if teacher.shares_tokenizer
    }
    if (lines := sum(chunk.stop - chunk.start for chunk in chunks)) < stage.lines:
        warn(f"{folder.name}: there are only {lines:,} lines to back-translate, not {stage.lines:,}")
    job = BacktranslateJob(replace(teacher, lines=stage.lines), stage, pivot, foreign, key)
    results = MappedChunks(folder / CHUNKS, DROP_RULES)
    map_corpus(chunks, partial(back_translate_chunk, job), results, parallel_map)
    gather_synthetic(folder, chunks, results, teacher.tokenizer, key, stage.filter)


def gather_synthetic(
    folder: Path,
    chunks: Sequence[Any],
    results: MappedChunks,
    tokenizer: Tokenizer,
    key: tuple[int | str, ...],
    is_filtered: bool,
) -> None:
    """One corpus for each `target` that the chunks have."""
    made = []
    for target in sorted({chunk.target for chunk in chunks}):
        own = [chunk for chunk in chunks if chunk.target == target]
        shards = (map(results.load, [own[at] for at in numbers]) for numbers in by_shard(len(own), (*key, target)))
        made.append(write_corpus(folder / target, folder.name, "synthetic", [target], shards, tokenizer.tags))
    _report(folder.name, made, is_filtered)
    save_made(folder, made)


def _report(name: str, corpora: list[Corpus], is_filtered: bool) -> None:
    dropped = sum((Counter(corpus.report["dropped"]) for corpus in corpora), Counter())
    kept = sum(corpus.examples for corpus in corpora)
    into = ", ".join(f"{corpus.examples:,} into {corpus.languages[0]}" for corpus in corpora)
    reasons = "".join(f"; dropped {count:,} as {rule}" for rule, count in dropped.items())
    if dropped.total() > kept:
        advice = "Train the model for longer first" + ", or set `filter: false`" * is_filtered
        raise PolymtError(f"only {kept:,} lines were usable{reasons}. {advice}.")
    say(f"{name}: {kept:,} synthetic pairs: {into}{reasons}")
