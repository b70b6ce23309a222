"""Each objective's invariants, and its paper's rates."""

from collections import Counter
from itertools import groupby

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from polymt.core.config.training import TrainSettings
from polymt.core.ragged import Ragged
from polymt.core.registry import TEXT_TASKS
from polymt.core.seeds import generator
from polymt.data.batch import NO_LABEL, Batch
from polymt.data.objectives.noise import geometric_spans
from polymt.data.objectives.tasks import Context
from polymt.data.text.pieces import EOS
from polymt.models.batch import pack
from polymt.models.config import ModelConfig
from polymt.models.model import Model
from polymt.models.weights import InitialWeights

TEXTS = st.lists(st.lists(st.integers(400, 700), min_size=1, max_size=30), min_size=1, max_size=6)
SEEDS = st.integers(0, 999)


@pytest.fixture(scope="module")
def tokenizer(toy_data):
    return toy_data.tokenizer


@pytest.fixture(scope="module")
def make(tokenizer):
    def batch_of(task, texts, sources=None, seed=1, has_encoder=True, longest=600, **stage):
        context = Context(tokenizer, longest, TrainSettings(**stage), has_encoder, "en", "de", generator(seed))
        return TEXT_TASKS[task].make_batch(Ragged.of(sources or texts), Ragged.of(texts), context)

    return batch_of


def long_texts(length=500):
    return generator(length).integers(400, 700, (60_000 // length, length)).tolist()


def inputs_and_targets(batch):
    return [row[1:-1] for row in batch.source.tolist()], [row[2:] for row in batch.decoder_input.tolist()]


@pytest.mark.parametrize("task", list(TEXT_TASKS))
@settings(max_examples=15)
@given(TEXTS, SEEDS)
def test_an_example_fits_the_model_and_weighs_as_much_as_its_clean_text(make, task, texts, seed):
    longest = 30 if TEXT_TASKS[task].reads == "text" else 61
    batch = make(task, texts, seed=seed, longest=longest, corruption={"share": 0.5, "span_length": 1})
    copies = 2 if TEXT_TASKS[task].reads == "joined pairs" else 1
    assert batch.sizes().max() <= longest + 2
    assert batch.target_tokens.sum() == copies * (sum(map(len, texts)) + len(batch))
    weight = pack(batch).labels.weights.sum().item()
    assert weight == pytest.approx(batch.target_tokens.sum() * (2 if task == "span_boundary" else 1))


@given(TEXTS, SEEDS, st.floats(0.01, 0.5), st.floats(1, 9))
def test_span_corruptions_input_and_target_rebuild_the_text(make, tokenizer, texts, seed, share, length):
    batch = make("span_corruption", texts, seed=seed, corruption={"share": share, "span_length": length})
    for text, source, target in zip(texts, *inputs_and_targets(batch), strict=True):
        spans = {}
        for token in target:
            if token in tokenizer.sentinels:
                span = spans[token] = []
            else:
                span.append(token)
        assert list(spans) == tokenizer.sentinels[: len(spans)] and all(spans.values())
        assert [each for token in source for each in spans.get(token, [token])] == text
        assert all(len(list(run)) == 1 for is_span, run in groupby(source, spans.__contains__) if is_span)


def test_span_corruption_hides_15_percent_in_spans_of_3(make, tokenizer):
    targets = np.concatenate(inputs_and_targets(make("span_corruption", long_texts()))[1])
    spans = np.isin(targets, tokenizer.sentinels).sum()
    assert (len(targets) - spans) / 60_000 == pytest.approx(0.15, abs=0.002)
    assert (len(targets) - spans) / spans == pytest.approx(3, abs=0.05)


@given(TEXTS, SEEDS)
def test_barts_noises_each_change_only_what_they_should(make, tokenizer, texts, seed):
    def noised(**noise):
        sources, targets = inputs_and_targets(make("denoise", texts, seed=seed, noise={"mask": 0} | noise))
        assert targets == texts
        return zip(sources, texts, strict=True)

    for source, text in noised(rotate=True):
        assert source in [text[at:] + text[:at] for at in range(len(text))]
    for source, text in noised(mask_tokens=0.3):
        assert all(token in (own, tokenizer.mask) for token, own in zip(source, text, strict=True))
    for source, text in noised(delete_tokens=0.3):
        rest = iter(text)
        assert all(token in rest for token in source)
    for source, text in noised(mask=0.2, rotate=True, mask_tokens=0.2, delete_tokens=0.2):
        assert set(Counter(source) - Counter(text)) <= {tokenizer.mask}


def test_barts_noises_have_their_rates(make, tokenizer):
    def sources(**noise):
        return inputs_and_targets(make("denoise", [[*range(400, 410)]] * 5000, noise={"mask": 0} | noise))[0]

    assert np.mean(np.array(sources(mask_tokens=0.25)) == tokenizer.mask, axis=0) == pytest.approx(0.25, abs=0.025)
    assert np.mean(list(map(len, sources(delete_tokens=0.25)))) == pytest.approx(7.5, abs=0.05)
    assert np.bincount(np.array(sources(rotate=True))[:, 0])[400:] == pytest.approx(500, abs=80)


@pytest.mark.parametrize("task", ["mlm", "tlm", "span_boundary"])
@pytest.mark.parametrize("length", [20, 250])
def test_15_percent_are_chosen_and_then_masked_80_10_10(make, tokenizer, task, length):
    batch = make(task, long_texts(length))
    chosen = batch.masked_labels.tokens != NO_LABEL
    seen, wanted = batch.source.tokens[chosen], batch.masked_labels.tokens[chosen]
    assert chosen.sum() / (120_000 if task == "tlm" else 60_000) == pytest.approx(0.15, abs=0.01)
    assert np.mean(seen == tokenizer.mask) == pytest.approx(0.8, abs=0.03)
    assert np.mean(seen == wanted) == pytest.approx(0.1, abs=0.025)
    assert set(seen) <= {tokenizer.mask, *tokenizer.text_ids}
    assert make(task, long_texts(length), seed=2).source.tolist() != batch.source.tolist()


@given(TEXTS, SEEDS, st.sampled_from(["mlm", "span_boundary"]))
def test_whole_words_are_chosen_and_the_labels_rebuild_the_text(make, tokenizer, texts, seed, task):
    batch = make(task, texts, seed=seed, masking={"whole_words": True})
    for text, source, labels in zip(texts, batch.source.tolist(), batch.masked_labels.tolist(), strict=True):
        assert [token if label == NO_LABEL else label for token, label in zip(source, labels, strict=True)][
            1:-1
        ] == text
        chosen = [label != NO_LABEL for label in labels[1:-1]]
        assert any(chosen)
        assert all(chosen[at] == chosen[at - 1] for at in range(1, len(text)) if not tokenizer.starts_word[text[at]])


def test_spanberts_spans_have_a_mean_of_3_8_words():
    lengths = geometric_spans(generator(1))(50_000)
    assert (lengths.min(), lengths.max(), lengths.mean()) == (1, 10, pytest.approx(3.8, abs=0.05))


@given(TEXTS, SEEDS)
def test_a_span_is_predicted_from_the_unmasked_tokens_around_it(make, texts, seed):
    batch = Batch.concatenate([make("lm", texts), make("span_boundary", texts, seed=seed)])
    vectors = pack(batch)
    rows, spans = (
        [row for row in vectors.labels.masked_rows.tolist() if row],
        vectors.labels.spans.view(3, -1).T.tolist(),
    )
    masked = set(rows)
    assert len(rows) == sum(batch.span_labels.tokens != NO_LABEL)
    for row, (before, after, place) in zip(rows, spans, strict=False):
        assert before + 1 + place == row < after
        assert masked.intersection(range(before, after + 1)) == set(range(before + 1, after))


@given(TEXTS, SEEDS)
def test_camlm_shows_the_masks_only_the_other_language(make, tokenizer, texts, seed):
    others = [[token - 50 for token in text[::2]] for text in texts]
    batch = make("camlm", texts, others, seed)
    rows = zip(
        texts, others, batch.source.tolist(), batch.masked_labels.tolist(), batch.positions.tolist(), strict=True
    )
    for text, other, source, labels, places in rows:
        start = len(other) + 2
        assert source[1:] == [*other, EOS, *[tokenizer.mask] * (len(source) - start - 1), EOS]
        assert labels[start:-1] == [text[place - start] for place in places[start:-1]] != []


@given(TEXTS, SEEDS, st.booleans())
def test_prefix_lm_predicts_what_follows_the_prefix(make, texts, seed, has_encoder):
    batch = make("prefix_lm", texts, seed=seed, has_encoder=has_encoder)
    for text, source, read, labels in zip(texts, *inputs_and_targets(batch), batch.labels.tolist(), strict=True):
        *predicted, end = [label for label in labels if label != NO_LABEL]
        assert source + read == text
        assert (predicted, end) == (text[-len(predicted) :], EOS)
        assert 0 < len(predicted) < max(len(text), 2)


@pytest.mark.parametrize("encoder_layers", [0, 1])
@settings(max_examples=10)
@given(st.integers(2, 120), st.data())
def test_no_prediction_depends_on_its_own_token_a_later_one_or_another_example(make, encoder_layers, length, data):
    shape = ModelConfig(701, encoder_layers, 2, 16, 16, 2, "pre", 128)
    model = Model(shape)
    model.load(InitialWeights(shape, 1))
    text, at = generator(length).integers(400, 700, length).tolist(), data.draw(st.integers(0, length - 1))
    changed = [*text[:at], *(token - 1 for token in text[at:])]
    outputs = []
    model.decoder.register_forward_hook(lambda *call: outputs.append(call[-1]))
    for tokens in (text, changed):
        model(model.to_device(pack(make("lm", [tokens, tokens[::-1]]))))
    first, second = (hidden[1:] for hidden in outputs)  # from the tag, which predicts the first token
    torch.testing.assert_close(first[: at + 1], second[: at + 1])
    assert not torch.allclose(first[at + 1], second[at + 1])
