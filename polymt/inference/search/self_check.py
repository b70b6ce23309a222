"""Before search uses a fast kernel, that must give what its reference implementation gives."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from polymt.core.ragged import Ragged
from polymt.data.text.pieces import EOS
from polymt.inference.search.decoders import ForcedDecoder, Request, configured_as
from polymt.models.kernels.options import (
    REFERENCE,
    KernelOptions,
    require_close,
)
from polymt.models.kernels.search import best_tokens, reference_best_tokens
from polymt.models.layers.parts import normal
from polymt.models.model import Model
from polymt.models.transformer.fused import FusedLinear

_SOURCE_TOKENS, _TOKENS_ON_CPU = 150, 40  # enough for each kernel's loop to turn several times
_TOKENS_ONE_BY_ONE = 5  # for a decoder that cannot take them in one pass


@contextmanager
def _with_few_blocks(model: Model) -> Iterator[None]:
    """A language model's blocks all use the same kernels, and the reference would take long over them."""
    blocks = model.decoder.blocks
    model.decoder.blocks = torch.nn.ModuleList(blocks[:2]) if model.config.is_prompted else blocks
    try:
        yield
    finally:
        model.decoder.blocks = blocks


def check_kernels(model: Model, kernel_options: KernelOptions) -> None:
    count = _TOKENS_ON_CPU if model.device.type == "cpu" else _SOURCE_TOKENS
    count = min(count if model.config.architecture == "transformer" else _TOKENS_ONE_BY_ONE, model.config.max_length)
    ids, results = np.linspace(EOS, model.config.vocab_size - 1, count).astype(int)[::-1].tolist(), []
    for options, ranking in ((kernel_options, best_tokens), (REFERENCE, reference_best_tokens)):
        with configured_as(model, options), _with_few_blocks(model):
            if model.config.decoder_layers:
                output = ids if model.config.is_joinable else ids[:_TOKENS_ONE_BY_ONE]
                logits = ForcedDecoder(model, Request.of_one(ids, [EOS], len(output) - 1)).logits(output)
            else:
                logits = model.encode(Ragged.of([ids]))[: len(ids)]
        best, _, totals = ranking(logits, torch.zeros_like(logits[0]), 2, True)
        results.append((logits, torch.cat([best.flatten(), totals])))
    for found, expected, what in zip(*results, ("the model's output", "the ranking"), strict=True):
        require_close(found, expected, model.precision, what)
    if isinstance(output := model.head.fast_predictor, FusedLinear):
        vectors = normal(torch.Size([7, model.config.width]), 1.0, seed=0)
        penalties = torch.zeros(model.config.vocab_size)
        expected = output(vectors).log_softmax(1).topk(2).values
        require_close(output.best(vectors, penalties, 2, True)[1], expected, model.precision, "the fused ranking")
