import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from polymt.core.config.training import TrainSettings
from polymt.core.ragged import Ragged
from polymt.core.seeds import generator
from polymt.data.objectives.noise import infill, pack_instances
from polymt.data.objectives.tasks import Context, denoise
from polymt.data.shards.manifest import CorpusReader
from polymt.data.text.pieces import EOS
from tests.support import prepare_files

MASK = 4
STARTS_WORD = np.arange(100) % 2 == 0
SENTENCE = st.lists(st.integers(10, 99), min_size=1, max_size=30)


@pytest.mark.parametrize("share", [0, 0.15, 0.35, 0.6])
@pytest.mark.parametrize("words", [3, 12, 400])
def test_the_share_of_words_removed_is_what_the_config_says(share, words):
    texts = Ragged.of([[10, 11] * words] * (60_000 // words))
    noised = infill(texts, STARTS_WORD, MASK, share, 3.5, generator(1))
    assert 1 - np.sum(noised.tokens == 10) / np.sum(texts.tokens == 10) == pytest.approx(share, abs=0.005)


def test_spans_have_the_mean_length_and_fall_anywhere():
    texts = Ragged.of([list(range(10, 1010))] * 1000)
    noised = infill(texts, np.ones(1010, bool), MASK, 0.35, 3.5, generator(1))
    assert 0.35 * len(texts.tokens) / np.sum(noised.tokens == MASK) == pytest.approx(3.5, rel=0.02)
    kept_by_tenth = np.bincount(noised.tokens, minlength=1010)[10:].reshape(10, -1).mean(1) / 1000
    assert kept_by_tenth == pytest.approx(0.65, abs=0.02)


@given(st.lists(SENTENCE, min_size=1, max_size=5), st.floats(0, 0.9), st.integers(0, 99))
def test_each_mask_stands_for_a_run_of_whole_words(texts, share, seed):
    noised = infill(Ragged.of(texts), STARTS_WORD, MASK, share, 3.5, generator(seed))
    for text, tokens in zip(texts, noised.tolist(), strict=True):
        written = "".join(f"{'|' if STARTS_WORD[token] or not at else '+'}{token}" for at, token in enumerate(text))
        pattern = "".join(r"(\|\d\d(\+\d\d)*)*(?!\+)" if token == MASK else rf"[|+]{token}" for token in tokens)
        assert re.fullmatch(pattern, written)


@given(st.lists(st.lists(SENTENCE, min_size=1, max_size=6), min_size=1, max_size=5), st.integers(1, 60))
def test_packing_loses_nothing_and_never_crosses_documents(documents, longest):
    stored = Ragged.of([[token for sentence in document for token in [EOS, *sentence]][1:] for document in documents])
    instances = pack_instances(stored, longest).joined()
    assert instances.tokens.tolist() == [token for document in documents for sentence in document for token in sentence]
    assert instances.lengths.max() <= longest
    document_ends = np.cumsum([sum(map(len, document)) for document in documents])
    assert set(document_ends) <= set(np.cumsum(instances.lengths))


def test_the_sentences_of_a_line_are_permuted_in_the_input_alone(tmp_path):
    lines = [f"First comes {n} here. Then it rains. At last we stop." for n in range(60)]
    data = prepare_files(tmp_path, {"en": lines}, corpora=[{"files": {"en": "en"}}])
    (text,) = CorpusReader(data.corpora[0], ()).read(0, 60)
    batch = denoise.make_batch(
        text, text, Context(data.tokenizer, 200, TrainSettings(noise={"mask": 0}), True, "en", "en", generator(1))
    )
    sides = batch.source, batch.decoder_input
    inputs, targets = ([data.tokenizer.decode(ids) for ids in side.tolist()] for side in sides)
    assert sorted(targets) == sorted(lines)
    assert all(sorted(a.split()) == sorted(b.split()) for a, b in zip(inputs, targets, strict=True))
    assert len({tuple(re.findall("First|Then|At", line)) for line in inputs}) == 6
