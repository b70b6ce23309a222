"""One chunk of back-translation, as a worker does it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from polymt.backtranslate.plan import Chunk, route
from polymt.backtranslate.quality import FLAWS, flaw_of, with_noise
from polymt.config.stages import BacktranslateStage
from polymt.corpus.manifest import Corpus
from polymt.corpus.mapping import Mapped
from polymt.corpus.reader import CorpusReader
from polymt.corpus.shards import Examples
from polymt.decode.teacher import Teacher
from polymt.ragged import Ragged, starts_of
from polymt.seeds import generator
from polymt.text.pieces import EOS, UNK
from polymt.text.tokenizer import Tokenizer

DROP_RULES = ("too_long", "cut_off", *FLAWS)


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


def _translate(texts: Ragged, source: str, to: str, job: BacktranslateJob, chunk: Chunk) -> Ragged:
    key, banned = (*job.key, chunk.name, to), job.foreign_ids.get(to, np.zeros(0)).tolist()
    teacher = replace(job.teacher, longest=job.teacher.longest - job.stage.tag)
    return teacher.translate(texts, source, to, job.stage.search, key, banned)


def _sources(real: dict[str, Ragged], languages: np.ndarray, job: BacktranslateJob, chunk: Chunk) -> Ragged:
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


def back_translate_chunk(job: BacktranslateJob, chunk: Chunk) -> Mapped:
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
        source = source.framed(before=[tokenizer.synthetic_tag])
    tags = Ragged.of([[tokenizer.tags[language]] for language in languages[kept]])
    return [source, target.take(kept), tags], Counter([*filter(None, flaws), *["too_long"] * int(np.sum(~fits))])
