"""The packed model against transformers' padded one, and its loss against torch's."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from polymt.config.schema import ModelSpec
from polymt.corpus.ragged import Ragged
from polymt.model.dropout import Dropout
from polymt.model.layers import Pass
from polymt.model.loss import cross_entropy
from polymt.model.packing import pack
from polymt.model.shape import Shape
from polymt.model.short_attention import LONGEST
from polymt.model.transformer import Transformer, initial_weight, parameter_sizes
from polymt.seeds import generator
from polymt.stream.batch import NO_LABEL, Batch
from polymt.text.pieces import PAD
from polymt.text.tokenizer import Frame
from tools.peer import padded

CPU = torch.device("cpu")
LENGTHS = st.lists(st.tuples(st.integers(1, 98), st.integers(1, 98)), min_size=1, max_size=24)


def random_model(norm="pre", width=24):
    model = Transformer(Shape(50, 2, 2, width, 40, 2, norm, 300))
    model.load(
        lambda name, size: (
            initial_weight(1, name, size) + 0.1 * torch.randn(size, generator=torch.manual_seed(len(name)))
        )
    )
    return model


def random_batch(lengths):
    rng = generator(len(lengths))
    source, target = (Ragged.of([rng.integers(5, 50, n).tolist() for n in side]) for side in zip(*lengths, strict=True))
    return Batch.of(source, target, Frame((4,), (2,), (2, 4)))


def as_transformers_names(ours, shape):
    """Weights or gradients under the names of MBart and Bart."""
    theirs = {"shared.weight": ours["embedding.weight"]}
    for stack, layers in (("encoder", shape.encoder_layers), ("decoder", shape.decoder_layers)):
        theirs[f"{stack}.embed_positions.weight"] = functional.pad(ours[f"{stack}_positions.table"], (0, 0, 2, 0))
        parts = {f"{stack}_positions.norm": ["layernorm_embedding"], f"{stack}_final.norm": ["layer_norm"]}
        for n in range(layers):
            names = {
                "self_qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
                "self_out": ["self_attn.out_proj"],
                "self_norm": ["self_attn_layer_norm"],
                "cross_q": ["encoder_attn.q_proj"],
                "cross_kv": ["encoder_attn.k_proj", "encoder_attn.v_proj"],
                "cross_out": ["encoder_attn.out_proj"],
                "cross_norm": ["encoder_attn_layer_norm"],
                "feed_in": ["fc1"],
                "feed_out": ["fc2"],
                "feed_norm": ["final_layer_norm"],
            }
            parts |= {f"{stack}_{n}.{own}": [f"layers.{n}.{name}" for name in others] for own, others in names.items()}
        for own, others in parts.items():
            for kind in ("weight", "bias"):
                if f"{own}.{kind}" in ours:
                    pieces = ours[f"{own}.{kind}"].chunk(len(others))
                    theirs |= {f"{stack}.{name}.{kind}": piece for name, piece in zip(others, pieces, strict=True)}
    return theirs


def transformers_twin(model):
    shape, family = model.shape, "MBart" if model.shape.norm == "pre" else "Bart"
    sizes = {
        "layers": (shape.encoder_layers, shape.decoder_layers),
        "ffn_dim": [shape.feed_forward] * 2,
        "attention_heads": [shape.heads] * 2,
    }
    config = getattr(transformers, f"{family}Config")(
        vocab_size=shape.vocab_size,
        d_model=shape.width,
        max_position_embeddings=shape.max_length,
        scale_embedding=True,
        **{f"{stack}_{key}": both[n] for key, both in sizes.items() for n, stack in enumerate(["encoder", "decoder"])},
    )
    twin = getattr(transformers, f"{family}ForConditionalGeneration")(config).eval()
    weights = as_transformers_names(dict(model.named_parameters()), shape)
    assert weights.keys() == dict(twin.model.named_parameters()).keys()
    twin.model.load_state_dict(weights, strict=False)
    return twin


@pytest.mark.parametrize("norm", ["pre", "post"])
@pytest.mark.parametrize("too_long_for_the_kernel", [[], [(LONGEST + 1, 9)]])
@settings(max_examples=8)
@given(LENGTHS)
def test_loss_and_every_gradient_equal_transformers(norm, too_long_for_the_kernel, lengths):
    model, batch = random_model(norm), random_batch(lengths + too_long_for_the_kernel)
    twin, source = transformers_twin(model), padded(batch.source, PAD)
    logits = twin(source, source != PAD, padded(batch.decoder_input, PAD)).logits
    labels = padded(batch.labels, NO_LABEL).flatten()
    expected = functional.cross_entropy(logits.flatten(0, 1), labels, ignore_index=NO_LABEL, label_smoothing=0.1)
    loss = model(Pass(pack(batch, 2, CPU), label_smoothing=0.1))[0] / batch.target_tokens.sum()
    expected.backward()
    loss.backward()
    torch.testing.assert_close(loss, expected)
    gradients = as_transformers_names({name: p.grad for name, p in model.named_parameters()}, model.shape)
    torch.testing.assert_close(
        gradients, {name: p.grad for name, p in twin.model.named_parameters()}, atol=1e-5, rtol=1e-4
    )


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_the_chunked_loss_equals_the_plain_one_over_many_chunks(smoothing):
    torch.manual_seed(0)
    hidden, table = (torch.randn(rows, 8).mul(2).requires_grad_() for rows in (700, 20_000))
    labels, weights = torch.randint(20_000, (700,)), torch.rand(700)
    total, each = cross_entropy(hidden, table, labels, weights, smoothing)
    expected = functional.cross_entropy(hidden @ table.T, labels, label_smoothing=smoothing, reduction="none") * weights
    torch.testing.assert_close(each, expected, atol=1e-4, rtol=1e-5)
    gradients = [torch.autograd.grad(loss / 7, (hidden, table)) for loss in (total, expected.sum())]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_activation_checkpointing_changes_no_gradient_with_dropout_on():
    def gradients(recompute, key):
        model = random_model()
        model(Pass(pack(random_batch([(5, 9), (30, 12)]), 2, CPU), 0.3, 0.1, key), recompute=recompute)[0].backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    assert torch.equal(gradients(True, (1,)), gradients(False, (1,)))
    assert not torch.allclose(gradients(True, (1,)), gradients(True, (2,)))


def test_dropout_drops_its_rate_and_keeps_the_mean():
    dropout = Dropout(0.1, (1,), CPU)
    first, second = dropout(torch.ones(999, 301)), dropout(torch.ones(999, 301))
    assert (first == 0).float().mean().item() == pytest.approx(0.1, abs=0.003)
    assert first.mean().item() == pytest.approx(1, abs=0.003)
    assert not torch.equal(first, second)


def test_the_large_preset_has_mbarts_size():
    sizes = parameter_sizes(Shape.of(ModelSpec(preset="large", max_length=1024), vocab_size=250_027))
    with torch.device("meta"):
        mbart = transformers.MBartModel(transformers.MBartConfig(vocab_size=250_027))
    assert sum(map(np.prod, sizes.values())) == mbart.num_parameters() - 2 * 2 * 1024  # it has two unused positions


def test_compiled_layers_give_the_same_gradients_and_never_recompile_for_a_new_length():
    def gradients(lengths, compiled):
        model.zero_grad()
        model(Pass(pack(random_batch(lengths), 2, CPU), 0.1, key=(1,), compiled=compiled))[0].backward()
        return [parameter.grad for parameter in model.parameters()]

    model, other_lengths = random_model(), [(90, 70), (60, 95), (3, 50)]
    with torch.compiler.set_stance(force_backend="eager"):  # which traces alike, and needs no compiler
        gradients([(5, 9), (70, 12)], True)
        with torch._dynamo.config.patch(error_on_recompile=True):
            torch.testing.assert_close(gradients(other_lengths, True), gradients(other_lengths, False))
