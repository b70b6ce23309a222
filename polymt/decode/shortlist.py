"""The pieces that a language's text uses, which are all that a search into it needs to score."""

from collections.abc import Sequence

import numpy as np

from polymt.corpus.manifest import MANIFEST, Corpus, PreparedData
from polymt.corpus.reader import CorpusReader
from polymt.errors import PolymtError
from polymt.layout import run_holding
from polymt.store.saved import SavedModel
from polymt.text.pieces import BOS, EOS, PAD, UNK

_LINES_TO_COUNT = 50_000  # of each corpus


def piece_counts(language: str, corpora: Sequence[Corpus], vocab_size: int) -> np.ndarray:
    counts = np.zeros(vocab_size, np.int64)
    for corpus in corpora:
        if language in corpus.languages and corpus.kind != "synthetic":
            column = corpus.languages.index(language)
            (text,) = CorpusReader(corpus, (), [column]).read(0, min(corpus.examples, _LINES_TO_COUNT))
            counts += np.bincount(text.tokens, minlength=vocab_size)
    return counts


def shortlist_of(language: str, model: SavedModel) -> np.ndarray:
    """Ascending ids, from the data of the run that the model lies in."""
    run = run_holding(model.folder)
    data = PreparedData.load(run / "data") if run and (run / "data" / MANIFEST).is_file() else None
    if data is None or data.tokenizer.fingerprint != model.tokenizer.fingerprint:
        raise PolymtError(f"a shortlist is made from the training data, and {model.folder} does not lie beside its own")
    counts = piece_counts(language, data.corpora, len(model.tokenizer))
    if not counts.any():
        raise PolymtError(f"a shortlist is made from the training data, which has no text in {language}")
    return np.union1d([BOS, PAD, EOS, UNK], np.flatnonzero(counts))
