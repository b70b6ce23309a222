"""Export for CTranslate2."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
import torch
from torch import Tensor

from polymt.convert.agreement import TOLERANCE, Disagreement, Reference, check_ids
from polymt.convert.to_transformers import write_tokenizer
from polymt.errors import require
from polymt.kernels.int8 import quantized_weight
from polymt.model.parts import EMBEDDING
from polymt.model.transformer.positions import fixed_positions
from polymt.store.saved import SavedModel
from polymt.text.backends import JSON_FILE
from polymt.text.pieces import BOS, EOS, UNK
from polymt.text.tokenizer import Tokenizer

_INT8_TOLERANCE = 0.3  # in the mean log-probability of a token: rounding stays far below, and a wrong layer far above


def _set_matrix(part: Any, weight: Tensor, quantization: str) -> None:
    if quantization == "int8":
        weight, factors = quantized_weight(weight)
        part.weight_scale = factors.numpy()
    part.weight = weight.numpy()


def _spec(saved: SavedModel, quantization: str) -> Any:
    from ctranslate2.specs import TransformerSpec, common_spec

    shape, read, is_learned = saved.shape, saved.weights, saved.shape.positions == "learned"
    spec = TransformerSpec.from_config(
        (shape.encoder_layers, shape.decoder_layers),
        shape.heads,
        pre_norm=shape.norm == "pre",
        activation=common_spec.Activation[shape.activation.upper()],
        layernorm_embedding=is_learned,
    )

    def fill(part: Any, name: str) -> None:
        weight, bias = read(f"{name}.weight"), read(f"{name}.bias")
        if name.endswith("norm"):
            part.gamma, part.beta = weight, bias
        else:
            _set_matrix(part, weight, quantization)
            part.bias = bias

    for part in (spec.encoder.embeddings[0], spec.decoder.embeddings, spec.decoder.projection):
        _set_matrix(part, read(f"{EMBEDDING}.weight"), quantization)
    for name, stack in (("encoder", spec.encoder), ("decoder", spec.decoder)):
        stack.scale_embeddings = math.sqrt(shape.width) if shape.scale_embedding else 1.0
        if is_learned:
            stack.position_encodings.encodings = read(f"{name}_positions.table")
            fill(stack.layernorm_embedding, f"{name}_positions.norm")
        else:
            stack.position_encodings.encodings = fixed_positions(shape)
        if shape.norm == "pre":
            fill(stack.layer_norm, f"{name}_final.norm")
        for number, layer in enumerate(stack.layer):
            names = ["feed_norm", "feed_in", "feed_out", "self_norm", "self_qkv", "self_out"]
            parts = [layer.ffn.layer_norm, layer.ffn.linear_0, layer.ffn.linear_1]
            parts += [layer.self_attention.layer_norm, *layer.self_attention.linear]
            if name == "decoder":
                names += ["cross_norm", "cross_q", "cross_kv", "cross_out"]
                parts += [layer.attention.layer_norm, *layer.attention.linear]
            for own, part in zip(names, parts, strict=True):
                fill(part, f"{name}_{number}.{own}")

    pieces = saved.tokenizer.pieces()
    spec.register_source_vocabulary(pieces)
    spec.register_target_vocabulary(pieces)
    spec.config.bos_token, spec.config.eos_token, spec.config.unk_token = pieces[BOS], pieces[EOS], pieces[UNK]
    spec.config.decoder_start_token = pieces[EOS] if saved.tokenizer.scheme.decoder.startswith("end") else None
    return spec


def forced_pieces(tokenizer: Tokenizer, opening: Sequence[int]) -> list[str]:
    """CTranslate2 supplies a first `</s>` itself."""
    return [tokenizer.pieces()[id_] for id_ in opening if id_ != EOS]


def _check(saved: SavedModel, folder: Path, quantization: str) -> None:
    import ctranslate2

    encoder = tokenizers.Tokenizer.from_file(str(folder / JSON_FILE))
    encoder.encode_special_tokens = True
    check_ids(saved.tokenizer, lambda line: encoder.encode(line, add_special_tokens=False).ids, "CTranslate2")
    translator, reference, pieces = ctranslate2.Translator(str(folder)), Reference(saved), saved.tokenizer.pieces()
    gaps, regrets = [], []
    for probe in reference.probes():
        source, tag = [pieces[id_] for id_ in probe.source], forced_pieces(saved.tokenizer, probe.opening)
        (result,) = translator.translate_batch(
            [source],
            target_prefix=[tag],
            beam_size=1,
            min_decoding_length=len(probe.opening),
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
    write_tokenizer(saved.tokenizer, saved.shape.max_length, folder)
    _check(saved, folder, quantization)
