"""`kind: backtranslate`: restartable chunks of back-translation, gathered into one corpus for each target language."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import regex

from polymt.core.config.languages import is_text_to_text, known_language
from polymt.core.config.stages import BacktranslateStage
from polymt.core.console import say, warn
from polymt.core.errors import PolymtError
from polymt.core.parallel import ParallelMap
from polymt.core.ragged import Ragged, starts_of
from polymt.core.seeds import generator
from polymt.data.loader.sampler import allowed_corpora, allowed_directions, divide, divide_within
from polymt.data.objectives.noise import words_of
from polymt.data.shards.manifest import Corpus, CorpusReader
from polymt.data.shards.synthetic import (
    CHUNKS,
    Mapped,
    MappedChunks,
    by_shard,
    expected_synthetic,
    load_corpora,
    map_corpus,
    save_corpora,
    write_corpus,
)
from polymt.data.shards.webdataset import Examples
from polymt.data.text.identify import other_language
from polymt.data.text.pieces import EOS, UNK
from polymt.data.text.tokenizer import Tokenizer
from polymt.data.text.words import MIN_TELLING_SIZE, loops, text_size
from polymt.inference.search.searcher import piece_counts
from polymt.inference.teacher import CHUNK_LINES, Teacher
from polymt.models.io.saved import History
from polymt.pipeline.stages.base import Plan, StageResult, StageStart
from polymt.pipeline.stages.teacher import TeacherStageKind

_FOREIGN_SHARE = 0.005

FLAWS = ("copied", "looping", "length", "off_target")

_MAX_RATIO, _RATIO_SLACK = 2, 15  # in letters
_MOST_SHARED, _WORDS_TO_TELL = 0.8, 4
_WORD = regex.compile(r"[\p{L}\p{M}]+")
_DELETED, _BLANKED, _FARTHEST_MOVE = 0.1, 0.1, 3  # Edunov et al. 2018

DROP_RULES = ("too_long", "cut_off", *FLAWS)


@dataclass(frozen=True)
class BacktranslateChunk:
    """A range of one corpus's text in the `target` language. Each line gets one of the `sources`, drawn at random."""

    corpus: Corpus
    target: str
    sources: list[str]
    start: int
    stop: int

    @property
    def name(self) -> str:
        return f"{self.target}.{self.corpus.name}.{self.start}"


def route(target: str, source: str, history: History, pivot: str | None, named: bool = False) -> list[str]:
    """The languages that text in `target` passes through to become `source`. Without bitext, the pivot is one."""
    return [str(pivot), source] if history.goes_through(pivot, target, source, named) else [source]


def plan_chunks(
    stage: BacktranslateStage, corpora: Sequence[Corpus], languages: Collection[str], size: int = CHUNK_LINES
) -> list[BacktranslateChunk]:
    """Monolingual text and each side of a bitext serve alike, but a line never gets a source that it already has."""
    if not (stage.languages or stage.directions):  # an imported model may know hundreds more
        languages = {language for corpus in corpora for language in corpus.languages}
    directions = {
        (source, target) for source, target in allowed_directions(stage, languages) if not is_text_to_text(target)
    }
    pools = [
        BacktranslateChunk(corpus, target, sources, 0, corpus.drawable_lines)
        for corpus in allowed_corpora(stage, corpora)
        if corpus.kind != "synthetic"
        for target in corpus.languages
        if (sources := sorted({source for source, to in directions if to == target} - set(corpus.languages)))
    ]
    if not pools:
        raise PolymtError(
            "there is nothing to back-translate: it needs monolingual text, or a direction that some bitext lacks"
        )
    available: Counter[str] = Counter()
    for pool in pools:
        available[pool.target] += pool.stop

    chunks = []
    for target, lines in divide_within(stage.lines, available, stage.temperature).items():
        of_target = [pool for pool in pools if pool.target == target]
        for pool, count in zip(
            of_target, divide(lines, {n: p.stop for n, p in enumerate(of_target)}).values(), strict=True
        ):
            starts = range(0, count, size)
            chunks += [
                BacktranslateChunk(pool.corpus, target, pool.sources, at, min(at + size, count)) for at in starts
            ]
    return chunks


def foreign_ids(language: str, corpora: Sequence[Corpus], vocabulary: int) -> np.ndarray:
    """The ids that the language's text hardly has. A model that is new to it would copy its input with them."""
    counts = piece_counts(language, corpora, vocabulary)
    rarest_first = np.argsort(counts, kind="stable")
    return np.setdiff1d(rarest_first[np.cumsum(counts[rarest_first]) < _FOREIGN_SHARE * counts.sum()], [EOS])


def with_synthetic(corpora: Sequence[Corpus], stage: BacktranslateStage, made: Sequence[Corpus]) -> list[Corpus]:
    """The corpora after the stage."""
    kept = [corpus for corpus in corpora if (corpus.kind, corpus.name) != ("synthetic", stage.replaces)]
    if stage.replaces and len(kept) == len(corpora):
        raise PolymtError(f"it replaces '{stage.replaces}', which is no back-translation stage before it")
    return [*kept, *(replace(corpus, name=stage.replaces or corpus.name) for corpus in made)]


def flaw_of(made: str, real: str, language: str, among: Collection[str]) -> str | None:
    """`made` should be `real`, in `language`."""
    words, real_words = _WORD.findall(made.casefold()), set(_WORD.findall(real.casefold()))
    shared = sum(word in real_words for word in words)
    if made == real or (len(words) >= _WORDS_TO_TELL and shared > _MOST_SHARED * len(words)):
        return "copied"
    if loops(made) and not loops(real):
        return "looping"
    shorter, longer = sorted(text_size(text) + _RATIO_SLACK for text in (made, real))
    if longer > _MAX_RATIO * shorter:
        return "length"
    is_telling = text_size("".join(words)) >= MIN_TELLING_SIZE
    return "off_target" if is_telling and other_language(made, language, among) else None


def with_noise(texts: Ragged, starts_word: np.ndarray, mask_id: int, rng: np.random.Generator) -> Ragged:
    """Words are deleted, replaced by a mask, and moved a few places. No text becomes empty."""
    if not len(texts):
        return texts
    words, counts = words_of(texts, starts_word)
    text_of, fates = np.repeat(np.arange(len(texts)), counts), rng.random(len(words))
    deleted = fates < _DELETED
    deleted &= (np.bincount(text_of, deleted) < counts)[text_of]
    blanked = fates > 1 - _BLANKED
    order = np.lexsort([np.arange(len(words)) + rng.uniform(0, _FARTHEST_MOVE + 1, len(words)), text_of])
    order = order[~deleted[order]]
    chosen = Ragged.concatenate([words, Ragged.of([[mask_id]])]).take(np.where(blanked[order], len(words), order))
    return Ragged(chosen.tokens, np.bincount(text_of[order], chosen.lengths, len(texts)).astype(np.int64))


@dataclass(frozen=True)
class BacktranslateJob:
    teacher: Teacher
    stage: BacktranslateStage
    pivot: str | None
    foreign_ids: dict[str, np.ndarray]  # what the model may not write, in a language that it has never translated into
    key: tuple[int | str, ...]


def one_sentence_each(documents: Ragged, passes: np.ndarray) -> Ragged:
    """The model translates sentences, so a text of several gives one, and in each further pass its next."""
    sentences, counts = documents.split_at(EOS)
    return sentences.take(starts_of(counts) + (documents.lengths + passes) % counts)


def _translate(texts: Ragged, source: str, to: str, job: BacktranslateJob, chunk: BacktranslateChunk) -> Ragged:
    key, banned = (*job.key, chunk.name, to), job.foreign_ids.get(to, np.zeros(0)).tolist()
    teacher = replace(job.teacher, longest=job.teacher.longest - job.stage.tag)
    return teacher.translate(texts, source, to, job.stage.search, key, banned)


def _sources(
    real: dict[str, Ragged], languages: np.ndarray, job: BacktranslateJob, chunk: BacktranslateChunk
) -> Ragged:
    """Each line in its language. Lines that take the same step are translated together, which is faster."""
    target, texts = chunk.target, real[chunk.target].tolist()
    steps: dict[tuple[int, str, str], list[int]] = {}
    for row, language in enumerate(languages.tolist()):
        way = route(target, language, job.teacher.model.history, job.pivot, named=bool(job.stage.pivot))
        for leg, step in enumerate(pairwise([target, *way])):
            steps.setdefault((leg, *step), []).append(row)
    for (_, before, after), rows in sorted(steps.items()):
        if after in real:  # a bitext's own pivot side is better than any translation into it
            made = real[after].take(np.array(rows))
        else:
            made = _translate(Ragged.of([texts[row] for row in rows]), before, after, job, chunk)
        for row, text in zip(rows, made.tolist(), strict=True):
            texts[row] = text
    return Ragged.of(texts)


def flaws_of(
    tokenizer: Tokenizer, outputs: Ragged, originals: Ragged, languages: Iterable[str], filter_: bool
) -> list[str | None]:
    """Each output should be its original, in its language."""
    known = frozenset(tokenizer.languages)
    return [
        "cut_off" if not made else flaw_of(made, real, language, known) if filter_ else None
        for made, real, language in zip(
            tokenizer.decode_all(outputs.tolist()), tokenizer.decode_all(originals.tolist()), languages, strict=True
        )
    ]


def real_lines(corpus: Corpus, language: str, start: int, stop: int, key: tuple[int | str, ...]) -> Examples:
    """Each of the corpus's columns. Monolingual text gives one sentence of each document in a pass."""
    columns = CorpusReader(corpus, (*key, corpus.name, language)).read(start, stop)
    if corpus.kind != "monolingual":
        return columns
    first_pass = generator(*key).integers(1 << 20)  # so that each round begins elsewhere
    return [one_sentence_each(columns[0], first_pass + np.arange(start, stop) // corpus.examples)]


def back_translate_chunk(job: BacktranslateJob, chunk: BacktranslateChunk) -> Mapped:
    rng, tokenizer = generator(*job.key, chunk.name), job.teacher.tokenizer
    columns = real_lines(chunk.corpus, chunk.target, chunk.start, chunk.stop, job.key)
    fits = np.max([column.lengths for column in columns], axis=0) <= job.teacher.longest
    real = {language: column.take(fits) for language, column in zip(chunk.corpus.languages, columns, strict=True)}
    languages = rng.choice(chunk.sources, fits.sum())

    source, target = _sources(real, languages, job, chunk), real[chunk.target]
    flaws = flaws_of(tokenizer, source, target, languages, job.stage.filter)
    kept = rng.permutation(np.flatnonzero([flaw is None for flaw in flaws]))
    source = source.take(kept)
    if job.stage.noise:
        source = with_noise(source, tokenizer.starts_word, tokenizer.mask or UNK, rng)
    if job.stage.tag:
        assert tokenizer.synthetic_tag
        source = source.wrapped(before=[tokenizer.synthetic_tag])
    tags = Ragged.of([[tokenizer.tags[language]] for language in languages[kept]])
    return [source, target.take(kept), tags], Counter([*filter(None, flaws), *["too_long"] * int(np.sum(~fits))])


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
    chunks, key = plan_chunks(stage, corpora, languages, teacher.chunk_lines), (seed, folder.name)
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
        of_target = [chunk for chunk in chunks if chunk.target == target]
        shards = (
            map(results.load, [of_target[at] for at in numbers]) for numbers in by_shard(len(of_target), (*key, target))
        )
        made.append(write_corpus(folder / target, folder.name, "synthetic", [target], shards, tokenizer.tags))
    _report(folder.name, made, is_filtered)
    save_corpora(folder, made)


def _report(name: str, corpora: list[Corpus], is_filtered: bool) -> None:
    dropped = sum((Counter(corpus.report["dropped"]) for corpus in corpora), Counter())
    kept = sum(corpus.examples for corpus in corpora)
    into = ", ".join(f"{corpus.examples:,} into {corpus.languages[0]}" for corpus in corpora)
    reasons = "".join(f"; dropped {count:,} as {rule}" for rule, count in dropped.items())
    if dropped.total() > kept:
        advice = "Train the model for longer first" + (", or set `filter: false`" if is_filtered else "")
        raise PolymtError(f"only {kept:,} lines were usable{reasons}. {advice}.")
    say(f"{name}: {kept:,} synthetic pairs: {into}{reasons}")


def _expected_corpora(name: str, chunks: Sequence[BacktranslateChunk]) -> list[Corpus]:
    sizes: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(lambda: [0, 0]))
    for chunk in chunks:
        examples, tokens = chunk.corpus.count(chunk.corpus.languages.index(chunk.target))
        lines_each = -(-(chunk.stop - chunk.start) // len(chunk.sources))
        for source in chunk.sources:
            sizes[chunk.target][source][0] += lines_each
            sizes[chunk.target][source][1] += lines_each * tokens // examples
    return [expected_synthetic(name, target, dict(sources)) for target, sources in sizes.items()]


class Backtranslate(TeacherStageKind):
    stage: BacktranslateStage
    activity = "back-translating"

    def plan(self, before: Plan) -> Plan:
        stage = self.stage
        if stage.tag and before.tokenizer and before.tokenizer.synthetic_tag is None:
            raise PolymtError("`tag` needs the piece <bt>, which only a tokenizer that polymt trained has")
        if stage.pivot:
            known_language(stage.pivot, before.languages)
        self.require_translator(before, ())
        self.require_free_name(before)
        chunks = plan_chunks(stage, before.corpora, before.languages)
        self.teacher_shape(before, {code for chunk in chunks for code in (chunk.target, *chunk.sources)})
        return replace(before, corpora=with_synthetic(before.corpora, stage, _expected_corpora(self.name, chunks)))

    def make_corpora(self, start: StageStart, teacher: Teacher, parallel_map: ParallelMap) -> None:
        back_translate(self.stage, self.folder, teacher, start.corpora, self.config.seed, parallel_map)

    def after(self, start: StageStart, result: StageResult) -> StageStart:
        return replace(start, corpora=with_synthetic(start.corpora, self.stage, load_corpora(self.folder)))
