"""One chunk of back-translation, as a worker does it."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from polymt.backtranslate.plan import Chunk, route
from polymt.backtranslate.quality import FLAWS, flaw_of, with_noise
from polymt.config.schema import BacktranslateStage
from polymt.corpus.mapping import Mapped
from polymt.corpus.reader import CorpusReader
from polymt.decode.searcher import Searcher, shared_searcher
from polymt.ragged import Ragged, starts_of
from polymt.seeds import generator
from polymt.store.saved import SavedModel
from polymt.text.pieces import EOS, UNK

DROP_RULES = ("too_long", "cut_off", *FLAWS)
_LINES_WORTH_COMPILING = 2_000_000


@dataclass(frozen=True)
class BacktranslateJob:
    model: SavedModel
    device: str
    stage: BacktranslateStage
    pivot: str | None
    foreign_ids: dict[str, np.ndarray]  # what the model may not write, in a language that it has never translated into
    key: tuple[int | str, ...]


def one_sentence_each(documents: Ragged, passes: np.ndarray) -> Ragged:
    """The model translates sentences, so a text of several gives one, and in each further pass its next."""
    sentences, counts = documents.split_at(EOS)
    return sentences.take(starts_of(counts) + (documents.lengths + passes) % counts)


def _translate(searcher: Searcher, texts: Ragged, source: str, to: str, job: BacktranslateJob, chunk: Chunk) -> Ragged:
    """A text that is empty, or whose translation fails, comes out empty."""
    rows = np.flatnonzero(texts.lengths)
    outputs = [""] * len(texts)
    key, banned = (*job.key, chunk.name, to), job.foreign_ids.get(to, np.zeros(0)).tolist()
    found = searcher.translate(texts.take(rows), source, to, job.stage.search, key, banned=banned)
    for row, (hypothesis, *_) in zip(rows, found, strict=True):
        outputs[row] = "" if hypothesis.cut_off else searcher.tokenizer.decode(hypothesis.tokens)
    # Tokenized anew, because a model may spell a word in pieces that real input never has.
    longest = searcher.longest - job.stage.tag
    return Ragged.of([ids if len(ids) <= longest else [] for ids in searcher.tokenizer.encode(outputs, to)])


def _sources(
    searcher: Searcher, real: dict[str, Ragged], languages: np.ndarray, job: BacktranslateJob, chunk: Chunk
) -> Ragged:
    """Each line in its language. Lines that take the same step are translated together, which is faster."""
    target, texts = chunk.target, real[chunk.target].tolist()
    steps: dict[tuple[int, str, str], list[int]] = {}
    for row, language in enumerate(languages.tolist()):
        way = route(target, language, job.model.history, job.pivot, named=bool(job.stage.pivot))
        for leg, step in enumerate(pairwise([target, *way])):
            steps.setdefault((leg, *step), []).append(row)
    for (_, before, after), rows in sorted(steps.items()):
        if after in real:  # a bitext's own pivot side is better than any translation into it
            made = real[after].take(np.array(rows))
        else:
            made = _translate(searcher, Ragged.of([texts[row] for row in rows]), before, after, job, chunk)
        for row, text in zip(rows, made.tolist(), strict=True):
            texts[row] = text
    return Ragged.of(texts)


def _flaws(
    searcher: Searcher, source: Ragged, target: Ragged, languages: np.ndarray, filter_: bool
) -> list[str | None]:
    tokenizer = searcher.tokenizer
    known = frozenset(tokenizer.languages)
    return [
        "cut_off" if not made else flaw_of(made, real, language, known) if filter_ else None
        for made, real, language in zip(
            tokenizer.decode_all(source.tolist()), tokenizer.decode_all(target.tolist()), languages, strict=True
        )
    ]


def back_translate_chunk(job: BacktranslateJob, chunk: Chunk) -> Mapped:
    searcher = shared_searcher(job.model, job.device, compiled=job.stage.lines >= _LINES_WORTH_COMPILING)
    rng, tokenizer = generator(*job.key, chunk.name), searcher.tokenizer
    columns = CorpusReader(chunk.corpus, (*job.key, chunk.corpus.name, chunk.target)).read(chunk.start, chunk.stop)
    if chunk.corpus.kind == "monolingual":
        first_pass = generator(*job.key).integers(1 << 20)  # so that each round begins elsewhere
        columns = [
            one_sentence_each(columns[0], first_pass + np.arange(chunk.start, chunk.stop) // chunk.corpus.examples)
        ]
    fits = np.max([column.lengths for column in columns], axis=0) <= searcher.longest
    real = {language: column.take(fits) for language, column in zip(chunk.corpus.languages, columns, strict=True)}
    languages = rng.choice(chunk.sources, fits.sum())

    source, target = _sources(searcher, real, languages, job, chunk), real[chunk.target]
    flaws = _flaws(searcher, source, target, languages, job.stage.filter)
    kept = rng.permutation(np.flatnonzero([flaw is None for flaw in flaws]))
    source = source.take(kept)
    if job.stage.noise:
        source = with_noise(source, tokenizer.starts_word, tokenizer.mask or UNK, rng)
    if job.stage.tag:
        assert tokenizer.synthetic_tag
        source = source.framed(before=[tokenizer.synthetic_tag])
    tags = Ragged.of([[tokenizer.tags[language]] for language in languages[kept]])
    return [source, target.take(kept), tags], Counter([*filter(None, flaws), *["too_long"] * int(np.sum(~fits))])
