"""The back-translation stage: restartable chunks, gathered into one corpus for each target language."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from polymt.backtranslate.generate import DROP_RULES, BacktranslateJob, back_translate_chunk
from polymt.backtranslate.plan import Chunk, foreign_ids, plan_chunks
from polymt.config.languages import known_language
from polymt.config.schema import BacktranslateStage
from polymt.console import say, warn
from polymt.corpus.manifest import FORMAT, MANIFEST, Corpus, histogram_of, merge_histograms
from polymt.corpus.mapping import MappedChunks, map_corpus
from polymt.corpus.shards import Examples, write_shard
from polymt.errors import PolymtError
from polymt.files import read_versioned, remove, write_json
from polymt.parallel import ParallelMap
from polymt.seeds import generator
from polymt.store.saved import SavedModel

_CHUNKS_PER_SHARD = 1000


def back_translate(
    stage: BacktranslateStage,
    folder: Path,
    model: SavedModel,
    corpora: Sequence[Corpus],
    seed: int,
    device: str,
    parallel_map: ParallelMap,
) -> None:
    if not (folder / MANIFEST).exists():
        languages = model.tokenizer.languages
        pivot = known_language(stage.pivot, languages) if stage.pivot else model.history.best_pivot()
        chunks, key = plan_chunks(stage, corpora, languages), (seed, folder.name)
        unwritten = {code for chunk in chunks for code in chunk.sources if not model.history.has_written(code)}
        foreign = {language: foreign_ids(language, corpora, len(model.tokenizer)) for language in unwritten}
        if (lines := sum(chunk.stop - chunk.start for chunk in chunks)) < stage.lines:
            warn(f"{folder.name}: there are only {lines:,} lines to back-translate, not {stage.lines:,}")
        job, results = (
            BacktranslateJob(model, device, stage, pivot, foreign, key),
            MappedChunks(folder / "chunks", DROP_RULES),
        )
        map_corpus(chunks, partial(back_translate_chunk, job), results, parallel_map)
        made = [
            _gather(folder / target, job, [chunk for chunk in chunks if chunk.target == target], results)
            for target in sorted({chunk.target for chunk in chunks})
        ]
        _report(folder.name, made, stage.filter)
        write_json(folder / MANIFEST, {"format": FORMAT, "corpora": [c.to_json() for c in made if c.examples]})
    remove(folder / "chunks")


def synthetic_corpora(folder: Path) -> list[Corpus]:
    manifest = read_versioned(folder / MANIFEST, FORMAT)
    return [Corpus.from_json(folder / saved["languages"][0], saved) for saved in manifest["corpora"]]


def _gather(folder: Path, job: BacktranslateJob, chunks: list[Chunk], results: MappedChunks) -> Corpus:
    language_of = {tag: language for language, tag in job.model.tokenizer.tags.items()}
    histograms = []
    sources: dict[str, list[int]] = {}
    dropped: Counter[str] = Counter()

    def parts(some: np.ndarray) -> Iterator[Examples]:
        for index in some:
            examples, its_drops = results.load(chunks[index])
            dropped.update(its_drops)
            histograms.append(histogram_of(examples))
            _, target, tags = examples
            for tag in np.unique(tags.tokens):
                counts = sources.setdefault(language_of[tag], [0, 0])
                counts[0] += int(np.sum(tags.tokens == tag))
                counts[1] += int(target.lengths[tags.tokens == tag].sum())
            yield examples

    order = generator(*job.key, folder.name).permutation(len(chunks))  # so that each shard mixes the corpora
    groups = np.array_split(order, -(-len(order) // _CHUNKS_PER_SHARD))
    shards = [write_shard(folder / f"{number:05d}.tar", parts(group)) for number, group in enumerate(groups)]
    shards = [shard for shard in shards if shard.examples]
    corpus = Corpus(
        folder, folder.parent.name, "synthetic", [folder.name], shards, merge_histograms(histograms), sources
    )
    return replace(
        corpus, report={"read": corpus.examples + dropped.total(), "kept": corpus.examples, "dropped": dict(+dropped)}
    )


def _report(name: str, corpora: list[Corpus], is_filtered: bool) -> None:
    dropped = sum((Counter(corpus.report["dropped"]) for corpus in corpora), Counter())
    kept = sum(corpus.examples for corpus in corpora)
    into = ", ".join(f"{corpus.examples:,} into {corpus.languages[0]}" for corpus in corpora)
    reasons = "".join(f"; dropped {count:,} as {rule}" for rule, count in dropped.items())
    if dropped.total() > kept:
        advice = "Train the model for longer first" + ", or set `filter: false`" * is_filtered
        raise PolymtError(f"only {kept:,} lines were usable{reasons}. {advice}.")
    say(f"{name}: {kept:,} synthetic pairs: {into}{reasons}")
