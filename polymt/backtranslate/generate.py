"""One chunk of back-translation, as a worker does it."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from polymt.backtranslate.plan import Chunk, route
from polymt.config.schema import Search
from polymt.corpus.ragged import Ragged, starts_of
from polymt.corpus.reader import CorpusReader
from polymt.corpus.shards import Examples, columns_of
from polymt.decode.decoder import Decoder, shared_decoder
from polymt.files import flush_to_disk, written_aside
from polymt.model.store import SavedModel
from polymt.seeds import generator
from polymt.text.pieces import EOS

DROP_RULES = ("too_long", "cut_off")


@dataclass(frozen=True)
class ChunkTask:
    chunk: Chunk
    model: SavedModel
    device: str
    search: Search
    pivot: str | None
    key: tuple[int | str, ...]
    path: Path


def _one_sentence_each(documents: Ragged, rng: np.random.Generator) -> Ragged:
    """The model translates sentences, so a text of several gives one, drawn at random."""
    sentences, counts = documents.split_at(EOS)
    return sentences.take(starts_of(counts) + rng.integers(counts))


def _translate(decoder: Decoder, texts: Ragged, source: str, to: str, task: ChunkTask) -> Ragged:
    """A text that is empty, or whose translation fails, comes out empty."""
    rows = np.flatnonzero(texts.lengths)
    outputs = [""] * len(texts)
    found = decoder.translate(texts.take(rows), source, to, task.search, (*task.key, task.chunk.name, to))
    for row, (hypothesis, *_) in zip(rows, found, strict=True):
        outputs[row] = "" if hypothesis.cut_off else decoder.tokenizer.decode(hypothesis.tokens)
    # Tokenized anew, because a model may spell a word in pieces that real input never has.
    return Ragged.of([ids if len(ids) <= decoder.longest else [] for ids in decoder.tokenizer.encode(outputs)])


def back_translate_chunk(task: ChunkTask) -> None:
    chunk, decoder = task.chunk, shared_decoder(task.model, task.device)
    rng = generator(*task.key, chunk.name)
    columns = CorpusReader(chunk.corpus, (*task.key, chunk.corpus.name, chunk.target)).read(chunk.start, chunk.stop)
    if chunk.corpus.kind == "monolingual":
        columns = [_one_sentence_each(columns[0], rng)]
    fits = np.max([column.lengths for column in columns], axis=0) <= decoder.longest
    real = {language: column.take(fits) for language, column in zip(chunk.corpus.languages, columns, strict=True)}
    drawn = rng.integers(len(chunk.sources), size=fits.sum())

    sources, targets, tags = [], [], []
    for index in np.unique(drawn):
        source, target = chunk.sources[index], real[chunk.target].take(drawn == index)
        text = target
        for before, language in pairwise([chunk.target, *route(chunk.target, source, task.model.history, task.pivot)]):
            if language in real:  # a bitext's own pivot side is better than any translation into it
                text = real[language].take(drawn == index)
            else:
                text = _translate(decoder, text, before, language, task)
        sources.append(text.take(text.lengths > 0))
        targets.append(target.take(text.lengths > 0))
        tags += [[decoder.tokenizer.tags[source]]] * len(sources[-1])
    examples = [Ragged.concatenate(sources), Ragged.concatenate(targets), Ragged.of(tags)]
    order = rng.permutation(len(tags))
    _save(task.path, [column.take(order) for column in examples], [len(fits) - len(drawn), len(drawn) - len(tags)])


def _save(path: Path, examples: Examples, dropped: list[int]) -> None:
    with written_aside(path) as aside:
        with aside.open("wb") as file:
            tokens = np.concatenate([column.tokens for column in examples])
            np.savez(file, tokens=tokens, lengths=np.stack([column.lengths for column in examples]), dropped=dropped)
        flush_to_disk(aside)


def load_chunk(path: Path) -> tuple[Examples, dict[str, int]]:
    with np.load(path) as saved:
        return columns_of(saved["lengths"], saved["tokens"]), dict(
            zip(DROP_RULES, saved["dropped"].tolist(), strict=True)
        )
