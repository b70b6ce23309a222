"""One chunk of back-translation, as a worker does it."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from polymt.backtranslate.plan import Chunk, route
from polymt.backtranslate.quality import FLAWS, flaw_of, with_noise
from polymt.config.schema import BacktranslateStage
from polymt.corpus.ragged import Ragged, starts_of
from polymt.corpus.reader import CorpusReader
from polymt.corpus.shards import Examples, columns_of
from polymt.decode.decoder import Decoder, shared_decoder
from polymt.files import flush_to_disk, written_aside
from polymt.model.store import SavedModel
from polymt.seeds import generator
from polymt.text.pieces import EOS, UNK

DROP_RULES = ("too_long", "cut_off", *FLAWS)


@dataclass(frozen=True)
class ChunkTask:
    chunk: Chunk
    model: SavedModel
    device: str
    stage: BacktranslateStage
    pivot: str | None
    foreign_ids: dict[str, np.ndarray]  # what the model may not write, in a language that it has never translated into
    key: tuple[int | str, ...]
    path: Path


def one_sentence_each(documents: Ragged, passes: np.ndarray) -> Ragged:
    """The model translates sentences, so a text of several gives one, and in each further pass its next."""
    sentences, counts = documents.split_at(EOS)
    return sentences.take(starts_of(counts) + (documents.lengths + passes) % counts)


def _translate(decoder: Decoder, texts: Ragged, source: str, to: str, task: ChunkTask) -> Ragged:
    """A text that is empty, or whose translation fails, comes out empty."""
    rows = np.flatnonzero(texts.lengths)
    outputs = [""] * len(texts)
    key, banned = (*task.key, task.chunk.name, to), task.foreign_ids.get(to, np.zeros(0)).tolist()
    found = decoder.translate(texts.take(rows), source, to, task.stage.search, key, banned=banned)
    for row, (hypothesis, *_) in zip(rows, found, strict=True):
        outputs[row] = "" if hypothesis.cut_off else decoder.tokenizer.decode(hypothesis.tokens)
    # Tokenized anew, because a model may spell a word in pieces that real input never has.
    longest = decoder.longest - task.stage.tag
    return Ragged.of([ids if len(ids) <= longest else [] for ids in decoder.tokenizer.encode(outputs)])


def _sources(decoder: Decoder, real: dict[str, Ragged], languages: np.ndarray, task: ChunkTask) -> Ragged:
    """Each line in its language. Lines that take the same step are translated together, which is faster."""
    target, texts = task.chunk.target, real[task.chunk.target].tolist()
    steps: dict[tuple[int, str, str], list[int]] = {}
    for row, language in enumerate(languages.tolist()):
        way = route(target, language, task.model.history, task.pivot, named=bool(task.stage.pivot))
        for leg, step in enumerate(pairwise([target, *way])):
            steps.setdefault((leg, *step), []).append(row)
    for (_, before, after), rows in sorted(steps.items()):
        if after in real:  # a bitext's own pivot side is better than any translation into it
            made = real[after].take(np.array(rows))
        else:
            made = _translate(decoder, Ragged.of([texts[row] for row in rows]), before, after, task)
        for row, text in zip(rows, made.tolist(), strict=True):
            texts[row] = text
    return Ragged.of(texts)


def _flaws(decoder: Decoder, source: Ragged, target: Ragged, languages: np.ndarray, filter_: bool) -> list[str | None]:
    tokenizer = decoder.tokenizer
    known = frozenset(tokenizer.languages)
    return [
        "cut_off" if not made else flaw_of(made, real, language, known) if filter_ else None
        for made, real, language in zip(
            tokenizer.decode_all(source.tolist()), tokenizer.decode_all(target.tolist()), languages, strict=True
        )
    ]


def back_translate_chunk(task: ChunkTask) -> None:
    chunk, decoder = task.chunk, shared_decoder(task.model, task.device)
    rng, tokenizer = generator(*task.key, chunk.name), decoder.tokenizer
    columns = CorpusReader(chunk.corpus, (*task.key, chunk.corpus.name, chunk.target)).read(chunk.start, chunk.stop)
    if chunk.corpus.kind == "monolingual":
        first_pass = generator(*task.key).integers(1 << 20)  # so that each round begins elsewhere
        columns = [
            one_sentence_each(columns[0], first_pass + np.arange(chunk.start, chunk.stop) // chunk.corpus.examples)
        ]
    fits = np.max([column.lengths for column in columns], axis=0) <= decoder.longest
    real = {language: column.take(fits) for language, column in zip(chunk.corpus.languages, columns, strict=True)}
    languages = rng.choice(chunk.sources, fits.sum())

    source, target = _sources(decoder, real, languages, task), real[chunk.target]
    flaws = _flaws(decoder, source, target, languages, task.stage.filter)
    kept = rng.permutation(np.flatnonzero([flaw is None for flaw in flaws]))
    source = source.take(kept)
    if task.stage.noise:
        source = with_noise(source, tokenizer.starts_word, tokenizer.mask or UNK, rng)
    if task.stage.tag:
        assert tokenizer.synthetic_tag
        source = source.framed(before=[tokenizer.synthetic_tag])
    tags = Ragged.of([[tokenizer.tags[language]] for language in languages[kept]])
    _save(task.path, [source, target.take(kept), tags], Counter([*flaws, *["too_long"] * int(np.sum(~fits))]))


def _save(path: Path, examples: Examples, flaws: Counter[str | None]) -> None:
    with written_aside(path) as aside:
        with aside.open("wb") as file:
            tokens = np.concatenate([column.tokens for column in examples])
            dropped = [flaws[rule] for rule in DROP_RULES]
            np.savez(file, tokens=tokens, lengths=np.stack([column.lengths for column in examples]), dropped=dropped)
        flush_to_disk(aside)


def load_chunk(path: Path) -> tuple[Examples, dict[str, int]]:
    with np.load(path) as saved:
        return columns_of(saved["lengths"], saved["tokens"]), dict(
            zip(DROP_RULES, saved["dropped"].tolist(), strict=True)
        )
