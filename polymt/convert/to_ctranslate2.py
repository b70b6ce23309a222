"""Export for CTranslate2."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
from torch import Tensor

from polymt.convert.agreement import TOLERANCE, Disagreement, Reference, check_ids
from polymt.convert.to_transformers import write_record, write_tokenizer
from polymt.core.errors import require
from polymt.core.files import checksum
from polymt.data.text.pieces import BOS, EOS, UNK
from polymt.data.text.tokenizer import JSON_FILE, Tokenizer
from polymt.inference.search.int8 import quantized_weight
from polymt.models.config import ModelConfig
from polymt.models.io.find import CTRANSLATE2_WEIGHTS
from polymt.models.io.saved import SavedModel
from polymt.models.io.tensors import Weights
from polymt.models.layers.parts import EMBEDDING, fixed_positions

_INT8_TOLERANCE = 0.3  # in the mean log-probability of a token: rounding stays far below, and a wrong layer far above


def _set_matrix(part: Any, weight: Tensor, quantization: str) -> None:
    if quantization == "int8":
        weight, factors = quantized_weight(weight)
        part.weight_scale = factors.numpy()
    part.weight = weight.numpy()


def _fill(part: Any, read: Weights, name: str, quantization: str) -> None:
    weight, bias = read(f"{name}.weight"), read(f"{name}.bias") if f"{name}.bias" in read else None
    if name.endswith("norm"):
        part.gamma = weight
    else:
        _set_matrix(part, weight, quantization)
    if bias is not None:
        setattr(part, "beta" if name.endswith("norm") else "bias", bias)


def _fill_block(layer: Any, read: Weights, name: str, config: ModelConfig, quantization: str) -> None:
    attentions = [layer.self_attention, *([layer.attention] if name.startswith("decoder") else [])]
    names = [
        "feed_norm",
        "feed_out",
        "self_norm",
        "self_qkv",
        "self_out",
        "cross_norm",
        "cross_q",
        "cross_kv",
        "cross_out",
    ]
    parts = [
        layer.ffn.layer_norm,
        layer.ffn.linear_1,
        *(x for attention in attentions for x in (attention.layer_norm, *attention.linear)),
    ]
    for their_name, part in zip(names, parts, strict=False):
        _fill(part, read, f"{name}.{their_name}", quantization)
    if config.gated:
        halves = read(f"{name}.feed_in.weight").chunk(2)
        for part, half in zip((layer.ffn.linear_0, layer.ffn.linear_0_noact), halves, strict=True):
            _set_matrix(part, half, quantization)
    else:
        _fill(layer.ffn.linear_0, read, f"{name}.feed_in", quantization)
    if config.has_position_bias:
        layer.self_attention.relative_attention_bias = read(f"{name}.distances.weight")
        layer.self_attention.relative_attention_max_distance = np.int32(config.farthest_distance)
        for attention in attentions:
            attention.queries_scale = config.head_width**-0.5


def _spec(saved: SavedModel, quantization: str) -> Any:
    from ctranslate2.specs import TransformerSpec, common_spec

    config, read = saved.config, saved.weights
    spec = TransformerSpec.from_config(
        (config.encoder_layers, config.decoder_layers),
        config.heads,
        pre_norm=config.norm == "pre",
        activation=common_spec.Activation[{"gelu_new": "GELUTanh"}.get(config.activation, config.activation.upper())],
        layernorm_embedding=config.positions == "learned",
        relative_attention_bias=config.has_position_bias,
        ffn_glu=config.gated,
        rms_norm=config.has_position_bias,
    )
    for part in (spec.encoder.embeddings[0], spec.decoder.embeddings):
        _set_matrix(part, read(f"{EMBEDDING}.weight"), quantization)
    _set_matrix(spec.decoder.projection, read(f"{EMBEDDING if config.tied else 'output'}.weight"), quantization)
    if config.output_bias:
        spec.decoder.projection.bias = read("output.bias")
    if config.scale_output:
        spec.decoder.scale_outputs = config.width**-0.5
    for name, stack in (("encoder", spec.encoder), ("decoder", spec.decoder)):
        stack.scale_embeddings = math.sqrt(config.width) if config.scale_embedding else 1.0
        if not config.has_position_bias:
            table = f"{name}_positions.table"
            stack.position_encodings.encodings = read(table) if table in read else fixed_positions(config)
        if config.positions == "learned":
            _fill(stack.layernorm_embedding, read, f"{name}_positions.norm", quantization)
        if config.norm == "pre":
            _fill(stack.layer_norm, read, f"{name}_final.norm", quantization)
        for number, layer in enumerate(stack.layer):
            _fill_block(layer, read, f"{name}_{number}", config, quantization)

    pieces = saved.tokenizer.pieces()
    spec.register_source_vocabulary(pieces)
    spec.register_target_vocabulary(pieces)
    spec.config.bos_token, spec.config.eos_token, spec.config.unk_token = pieces[BOS], pieces[EOS], pieces[UNK]
    start = saved.tokenizer.template.decoder.split()[0]
    spec.config.decoder_start_token = {"end": pieces[EOS], "target": None}.get(start, start)
    spec.config.layer_norm_epsilon = config.norm_epsilon
    return spec


def forced_pieces(tokenizer: Tokenizer, decoder_prefix: Sequence[int]) -> list[str]:
    """CTranslate2 itself supplies a first token that is no tag."""
    return [tokenizer.pieces()[id_] for id_ in decoder_prefix if id_ in tokenizer.tags.values()]


def _check(saved: SavedModel, folder: Path, quantization: str) -> None:
    import ctranslate2

    encoder = tokenizers.Tokenizer.from_file(str(folder / JSON_FILE))
    encoder.encode_special_tokens = True

    def encode(line: str) -> list[int]:
        """CTranslate2 takes a piece that the model lacks for <unk>."""
        return [
            id_ if id_ < len(saved.tokenizer) else UNK for id_ in encoder.encode(line, add_special_tokens=False).ids
        ]

    check_ids(saved.tokenizer, encode, "CTranslate2")
    translator, reference, pieces = ctranslate2.Translator(str(folder)), Reference(saved), saved.tokenizer.pieces()
    gaps, regrets = [], []
    for probe in reference.probes():
        source, tag = [pieces[id_] for id_ in probe.source], forced_pieces(saved.tokenizer, probe.decoder_prefix)
        (result,) = translator.translate_batch(
            [source],
            target_prefix=[tag],
            beam_size=1,
            min_decoding_length=len(probe.decoder_prefix),
            max_decoding_length=probe.new_tokens,
            suppress_sequences=[[pieces[id_]] for id_ in saved.tokenizer.never_generated],
        )
        text = [piece for piece in result.hypotheses[0] if piece not in tag]
        output = [*map(encoder.token_to_id, text), EOS]
        logits = reference.logits(probe, output)
        theirs = torch.tensor(translator.score_batch([source], [tag + text])[0].log_probs[-len(output) :])
        gaps.append((logits.log_softmax(1)[range(len(output)), output] - theirs).abs())
        regrets.append(reference.regrets(logits, output)[:-1])  # the last may be the length limit's doing
    summary, tolerance = (torch.max, 2 * TOLERANCE) if quantization == "float32" else (torch.mean, _INT8_TOLERANCE)
    if not (gap := summary(torch.cat(gaps))) <= tolerance:
        raise Disagreement("CTranslate2", f"the log-probabilities differ by {gap:.2g}")
    if not summary(torch.cat(regrets)) <= tolerance:
        raise Disagreement("CTranslate2", "the greedy translations differ")


def write_ctranslate2(saved: SavedModel, folder: Path, quantization: str) -> None:
    require("ctranslate2")
    spec = _spec(saved, quantization)
    spec.validate()
    spec.optimize()  # stores the three embeddings as one
    spec.save(str(folder))
    write_tokenizer(saved.tokenizer, saved.config.max_length, folder)
    write_record(saved, folder, max_length=saved.config.max_length, checksum=checksum(folder / CTRANSLATE2_WEIGHTS))
    _check(saved, folder, quantization)
