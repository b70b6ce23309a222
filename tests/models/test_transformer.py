"""The packed model against transformers' padded one, and its loss against torch's."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import polymt as api
from polymt.core.config.model import ModelSpec
from polymt.core.ragged import Ragged
from polymt.core.seeds import generator
from polymt.data.batch import NO_LABEL, Batch
from polymt.data.text.pieces import PAD
from polymt.data.text.template import SpecialTokens
from polymt.models.batch import pack
from polymt.models.config import ModelConfig
from polymt.models.head import OutputTable, cross_entropy
from polymt.models.kernels.attention import LONGEST_ON_CPU
from polymt.models.kernels.options import REFERENCE, KernelOptions, has_kernels
from polymt.models.layers.dropout import MASKS_PER_LAYER, Dropout, LongMask, draw_starts
from polymt.models.model import Model
from polymt.models.weights import InitialWeights, parameter_sizes
from tests.support import refusal, small_job, weights
from tools.peer import padded

CPU = torch.device("cpu")
LENGTHS = st.lists(st.tuples(st.integers(1, 98), st.integers(1, 98)), min_size=1, max_size=24)


KERNELS = KernelOptions(kernels=has_kernels(CPU))


def random_model(norm="pre", width=24, kernel_options=KERNELS, **traits):
    model = Model(replace(ModelConfig(50, 2, 2, width, 40, 2, norm, 300), **traits))
    initial = InitialWeights(model.config, 1)
    model.load(
        lambda name: initial(name) + 0.1 * torch.randn(initial(name).shape, generator=torch.manual_seed(len(name)))
    )
    model.configure(kernel_options, torch.float32)
    return model


def gradients_of(model):
    return {name: parameter.grad for name, parameter in model.weights().items()}


def random_batch(lengths):
    rng = generator(len(lengths))
    source, target = (Ragged.of([rng.integers(5, 50, n).tolist() for n in side]) for side in zip(*lengths, strict=True))
    return Batch.of(source, target, SpecialTokens((4,), (2,), (2, 4)))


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
    shape, family = model.config, "MBart" if model.config.norm == "pre" else "Bart"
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
    weights = as_transformers_names(model.weights(), shape)
    assert weights.keys() == dict(twin.model.named_parameters()).keys()
    twin.model.load_state_dict(weights, strict=False)
    return twin


@pytest.mark.parametrize("norm", ["pre", "post"])
@pytest.mark.parametrize(
    ("kernel_options", "too_long_for_the_kernel"),
    [(KERNELS, []), (KERNELS, [(LONGEST_ON_CPU + 1, 9)]), (REFERENCE, [])],
)
@settings(max_examples=8)
@given(LENGTHS)
def test_loss_and_every_gradient_equal_transformers(norm, kernel_options, too_long_for_the_kernel, lengths):
    model, batch = random_model(norm, kernel_options=kernel_options), random_batch(lengths + too_long_for_the_kernel)
    twin, source = transformers_twin(model), padded(batch.source, PAD)
    logits = twin(source, source != PAD, padded(batch.decoder_input, PAD)).logits
    labels = padded(batch.labels, NO_LABEL).flatten()
    expected = functional.cross_entropy(logits.flatten(0, 1), labels, ignore_index=NO_LABEL, label_smoothing=0.1)
    loss = model(model.to_device(replace(pack(batch), label_smoothing=0.1))).total / batch.target_tokens.sum()
    expected.backward()
    loss.backward()
    torch.testing.assert_close(loss, expected)
    gradients = as_transformers_names(gradients_of(model), model.config)
    torch.testing.assert_close(
        gradients, {name: p.grad for name, p in twin.model.named_parameters()}, atol=1e-5, rtol=1e-4
    )


@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize(("kernel_options", "padding"), [(KERNELS, 0), (KERNELS, 29), (REFERENCE, 0), (REFERENCE, 29)])
def test_the_chunked_loss_equals_the_plain_one_over_many_chunks(smoothing, kernel_options, padding):
    torch.manual_seed(0)
    hidden, table = (torch.randn(rows, 8).mul(2).requires_grad_() for rows in (700, 20_003))
    labels, weights = torch.randint(20_003, (700,)), torch.rand(700)
    total, each = cross_entropy(
        hidden,
        OutputTable(table, functional.pad(table.detach(), (0, 0, 0, padding)), kernel_options),
        labels,
        weights,
        smoothing,
    )
    expected = functional.cross_entropy(hidden @ table.T, labels, label_smoothing=smoothing, reduction="none") * weights
    torch.testing.assert_close(each, expected, atol=1e-4, rtol=1e-5)
    gradients = [torch.autograd.grad(loss / 7, (hidden, table)) for loss in (total, expected.sum())]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_dropout_drops_its_rate_and_keeps_the_mean():
    like, starts = torch.ones(999, 301), torch.from_numpy(draw_starts(["layer"], (1,)))
    dropout = Dropout(LongMask(0.1, CPU, torch.float32).covering(like.numel()), starts)
    first, second = dropout.mask(0, like), dropout.mask(MASKS_PER_LAYER - 1, like)
    assert (first == 0).float().mean().item() == pytest.approx(0.1, abs=0.003)
    assert first.mean().item() == pytest.approx(1, abs=0.003)
    assert not torch.equal(first, second)


def test_a_long_mask_is_the_same_however_it_grew():
    at_once, gradually = (LongMask(0.3, CPU, torch.float32) for _ in range(2))
    gradually.covering(1)
    assert all(map(torch.equal, at_once.covering(5_000_000), gradually.covering(5_000_000)))


def test_compiled_code_finds_the_same_mask_in_its_bits():
    like, starts = torch.ones(99, 31), torch.from_numpy(draw_starts(["layer"], (1,))).int()
    dropout = Dropout(LongMask(0.3, CPU, torch.bfloat16).covering(like.numel()), starts)
    assert torch.equal(torch.compile(Dropout.mask, backend="eager")(dropout, 1, like), dropout.mask(1, like))


def test_the_large_preset_has_mbarts_size():
    sizes = parameter_sizes(ModelConfig.of(ModelSpec(preset="large", max_length=1024), vocab_size=250_027))
    with torch.device("meta"):
        mbart = transformers.MBartModel(transformers.MBartConfig(vocab_size=250_027))
    assert sum(map(np.prod, sizes.values())) == mbart.num_parameters() - 2 * 2 * 1024  # it has two unused positions


def test_a_kind_of_normalisation_trains_translates_and_is_not_exported_as_another(toy_folder, tmp_path):
    run = api.run(small_job(toy_folder, tmp_path / "run", model={"norm_type": "rmsnorm"}))
    assert "encoder_0.self_norm.weight" in weights(run) and "encoder_0.self_norm.bias" not in weights(run)
    assert len(api.Translator.load(run).translate(["3 May"], "de", source="en")) == 1
    assert "norm_type rmsnorm cannot be exported" in refusal("export", run, tmp_path / "out")
    with pytest.raises(api.PolymtError, match=r"no 'rms_norm'.*rmsnorm"):
        api.run(small_job(toy_folder, tmp_path / "other", model={"norm_type": "rms_norm"}))
