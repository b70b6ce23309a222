"""The LSTM, ConvS2S and windowed attention do what their papers say."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from polymt.core.config.stages import Search
from polymt.core.ragged import Ragged
from polymt.data.text.pieces import EOS
from polymt.inference.search.beam import LogitConstraints, beam_search
from polymt.inference.search.decoders import ForcedDecoder, Request
from polymt.models.batch import pack
from polymt.models.config import ModelConfig
from polymt.models.layers.attention import WindowedAttention
from polymt.models.model import Model
from polymt.models.weights import InitialWeights
from tests.models.test_transformer import KERNELS, random_batch

BASE = ModelConfig(50, 2, 2, 12, 20, 1, "pre", 80)
SHAPES = {
    **{kind: replace(BASE, architecture="lstm", attention=kind) for kind in ("none", "bahdanau", "luong")},
    "conv": replace(BASE, architecture="conv", kernel_width=3),
    "window": replace(BASE, heads=2, window=2),
}
SHAPES |= {f"{name} alone": replace(SHAPES[name], encoder_layers=0) for name in ("luong", "conv")}
LENGTHS = st.lists(st.tuples(st.integers(1, 25), st.integers(1, 25)), min_size=1, max_size=5)


def model_of(shape):
    model, initial = Model(shape), InitialWeights(shape, 1)
    model.load(
        lambda name: initial(name) + 0.2 * torch.randn(initial(name).shape, generator=torch.manual_seed(len(name)))
    )
    model.configure(KERNELS, torch.float32)
    return model


@torch.no_grad()
def losses_of(model, batch):
    return model(model.to_device(pack(batch))).by_label[: batch.target_tokens.sum()]


@torch.no_grad()
def forced_logits(model, source, output):
    return ForcedDecoder(model, Request.of_one(source, [2, 4], len(output))).logits(output)


@pytest.mark.parametrize("name", SHAPES)
@settings(max_examples=8)
@given(LENGTHS)
def test_training_on_packed_rows_equals_stepping_through_each_sentence_alone(name, lengths):
    """So no token sees the future, or another sentence."""
    model, batch = model_of(SHAPES[name]), random_batch(lengths)
    outputs = [[*ids[2:], EOS] for ids in batch.decoder_input.tolist()]
    logits = torch.cat([forced_logits(model, *pair) for pair in zip(batch.source.tolist(), outputs, strict=True)])
    expected = functional.cross_entropy(logits, torch.tensor(np.concatenate(outputs)), reduction="none")
    torch.testing.assert_close(losses_of(model, batch), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("search", [Search(beam=3), Search(mbr=2)], ids=["beam", "samples"])
def test_a_search_scores_its_hypotheses_as_the_model_does(name, search):
    model, sources = model_of(SHAPES[name]), random_batch([(3, 1), (9, 1), (5, 1)]).source
    request = Request([(sources, Ragged.of([[2, 4]] * 3))], np.array([4, 9, 6]))
    with torch.no_grad():
        found = beam_search(model, request, LogitConstraints(search, [0, 1, 3], scored=True))
    for source, hypotheses in zip(sources.take(np.arange(3).repeat(search.draws or 1)).tolist(), found, strict=True):
        for each in hypotheses:
            output = [*each.tokens, EOS]
            expected = -functional.cross_entropy(forced_logits(model, source, output), torch.tensor(output))
            assert each.score == pytest.approx(float(expected), abs=1e-4)


@torch.no_grad()
def test_two_steps_of_luongs_decoder_written_out_by_hand():
    model, source = model_of(replace(SHAPES["luong"], decoder_layers=1)), [4, 7, 8, 9, 2]
    weights, memory = model.weights(), model.encode(Ragged.of([source]))[:5]
    table, lstm = weights["embedding.weight"], torch.nn.LSTMCell(24, 12)
    from_output, from_query = weights["decoder_0.gates_0"].chunk(2, dim=1)
    lstm.weight_ih.copy_(torch.cat([weights["decoder_0.from_token.weight"], from_output], dim=1))
    lstm.weight_hh.copy_(from_query)
    lstm.bias_ih.copy_(weights["decoder_0.from_token.bias"])
    lstm.bias_hh.copy_(torch.tensor([0, 1, 0, 0]).repeat_interleave(12))

    q = cell = h = torch.zeros(12)
    expected = []
    for y in (2, 30):
        q, cell = lstm(torch.cat([table[y] * 12**0.5, h]), (q, cell))
        z = (memory @ q).softmax(0) @ memory
        h = torch.tanh(weights["decoder_0.combine"] @ torch.cat([z, q]))
        expected.append(table @ h)
    torch.testing.assert_close(
        ForcedDecoder(model, Request.of_one(source, [2], 2)).logits([30, 31]), torch.stack(expected)
    )


def tokens_that_reach(model, place, length=41):
    """The source's places on which the encoder's state at `place` depends."""
    embedded = []
    model.embedding.register_forward_hook(lambda *arguments: embedded.append(arguments[-1]))
    state = model.encode(Ragged.of([[7] * length]))[place]
    (gradient,) = torch.autograd.grad(state[0], embedded)
    return gradient.abs().sum(1).nonzero()[:, 0].tolist()


def test_without_attention_the_source_is_read_from_right_to_left_and_only_the_last_state_is_seen():
    model = model_of(SHAPES["none"])
    assert tokens_that_reach(model, 2, length=6) == [2, 3, 4, 5]
    before = forced_logits(model, [4, 7, 8, 2], [9, 10])
    encode = model.encode
    model.encode = lambda sources: encode(sources) * (torch.arange(64) == 0)[:, None]
    torch.testing.assert_close(forced_logits(model, [4, 7, 8, 2], [9, 10]), before)


def test_bahdanaus_encoder_reads_both_ways_and_its_attention_comes_from_the_previous_state():
    assert tokens_that_reach(model_of(SHAPES["bahdanau"]), 2, length=6) == list(range(6))
    for kind, sees_newest_token in (("bahdanau", False), ("luong", True)):
        watched = []
        for token in (9, 10):
            with torch.no_grad():
                forced = ForcedDecoder(model_of(SHAPES[kind]), Request.of_one([4, 7, 8, 2], [2], 2))
                watched.append(forced.decoders.by_variant[0].watch_attention())
                forced.logits([token, 11])
        assert torch.equal(watched[0][1], watched[1][1]) != sees_newest_token


def test_six_convolutions_of_width_5_see_25_tokens():
    assert tokens_that_reach(model_of(replace(SHAPES["conv"], encoder_layers=6, kernel_width=5)), 20) == list(
        range(8, 33)
    )


def test_a_window_reaches_so_far_in_each_block():
    assert tokens_that_reach(model_of(SHAPES["window"]), 20) == list(range(16, 25))


@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), st.integers(1, 45), st.booleans())
def test_windowed_attention_is_full_attention_under_a_band(lengths, window, causal):
    sequence_ids = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    parts = torch.randn(len(sequence_ids), 3, 2, 4, generator=torch.manual_seed(0))
    distances = torch.arange(len(sequence_ids))[:, None] - torch.arange(len(sequence_ids))
    mask = (sequence_ids[:, None] == sequence_ids) & (distances.abs() <= window) & ((distances >= 0) | (not causal))
    expected = functional.scaled_dot_product_attention(*parts.permute(1, 2, 0, 3), mask).transpose(0, 1).flatten(1)
    torch.testing.assert_close(WindowedAttention(sequence_ids, window, causal).attend(parts), expected)


def test_a_window_that_covers_the_text_changes_nothing():
    batch, full = random_batch([(20, 9), (4, 18)]), replace(SHAPES["window"], window=None)
    torch.testing.assert_close(losses_of(model_of(replace(full, window=21)), batch), losses_of(model_of(full), batch))


def test_a_windows_work_grows_linearly():
    def operations(length):
        with (
            FlopCounterMode(display=False) as counter,
            torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        ):
            WindowedAttention(torch.zeros(length), 32, False).attend(torch.zeros(length, 3, 2, 8))
        return counter.get_total_flops()

    assert operations(4096) == 16 * operations(256) > 0


def test_a_recurrent_language_model_with_no_knowledge_has_the_vocabularys_size_as_its_perplexity():
    model, batch = model_of(SHAPES["luong alone"]), random_batch([(1, 9)])
    assert forced_logits(model, [], [7, 8]).softmax(1).sum(1).tolist() == pytest.approx([1, 1])
    model.decoder.blocks[0].combine.data.zero_()
    assert losses_of(model, batch).mean().exp() == pytest.approx(50)
