"""A task turns clean examples into what the encoder reads and the decoder predicts."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from polymt.config.schema import Noise
from polymt.corpus.ragged import Ragged
from polymt.errors import PolymtError
from polymt.stream.noise import infill, pack_instances, permute_sentences
from polymt.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class TaskContext:
    tokenizer: Tokenizer
    longest: int  # the most tokens that a text may have, before it is framed
    noise: Noise


# From text in the target language, and its counterpart in the source language if there is one, to (input, target).
Task = Callable[[Ragged, Ragged, TaskContext, np.random.Generator], tuple[Ragged, Ragged]]


def translate(source: Ragged, target: Ragged, context: TaskContext, rng: np.random.Generator) -> tuple[Ragged, Ragged]:
    fits = np.maximum(source.lengths, target.lengths) <= context.longest
    return source.take(fits), target.take(fits)


def denoise(_: Ragged, text: Ragged, context: TaskContext, rng: np.random.Generator) -> tuple[Ragged, Ragged]:
    noise, tokenizer = context.noise, context.tokenizer
    if tokenizer.mask is None:
        raise PolymtError("denoising needs a mask, and this tokenizer has none. Prepare with tokenizer.adapt.")
    instances = pack_instances(text, context.longest)
    shuffled = permute_sentences(instances, rng) if noise.permute_sentences else instances
    noised = infill(shuffled.joined(), tokenizer.starts_word, tokenizer.mask, noise.mask, noise.span_length, rng)
    return noised.truncated(context.longest), instances.joined()  # inserted masks can lengthen a text


TASKS: dict[str, Task] = {"translate": translate, "denoise": denoise}
