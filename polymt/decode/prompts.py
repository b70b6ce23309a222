"""A language model's continuations of prompts."""

from collections.abc import Sequence

import numpy as np
import torch

from polymt.config.schema import Search
from polymt.corpus.ragged import Ragged
from polymt.decode.decoder import Decoder
from polymt.decode.stepper import Stepper
from polymt.errors import PolymtError
from polymt.seeds import derive_seed
from polymt.text.lines import normalize


def continue_prompts(
    decoder: Decoder, lines: Sequence[str], language: str, search: Search, max_tokens: int, seed: int, first_line: int
) -> list[str]:
    """Each line, followed by what the model adds to it."""
    tokenizer, saved = decoder.tokenizer, decoder.saved
    if not {"lm", "prefix_lm"}.intersection(saved.history.tasks):
        raise PolymtError("this model cannot continue a prompt: it was trained on neither lm nor prefix_lm")
    prompts = Ragged.of(tokenizer.encode(line.strip() for line in lines))
    for row in np.flatnonzero(prompts.lengths >= decoder.longest):
        raise PolymtError(
            f"stdin:{first_line + row}: this prompt has {prompts.lengths[row]:,} tokens, which leaves no room in the "
            f"model's {decoder.longest:,}"
        )
    encoder_reads_it = saved.shape.translates and "lm" not in saved.history.tasks
    frame, generator = tokenizer.frame(language, language), torch.Generator(decoder.device)
    generator.manual_seed(derive_seed(seed, first_line))
    outputs = [""] * len(lines)
    for length in np.unique(prompts.lengths):  # the rows of a batch must be at the same position
        same = np.flatnonzero(prompts.lengths == length)
        for part in decoder.batches(np.full(len(same), length + max_tokens), search.draws or search.beam):
            texts, nothing = prompts.take(same[part]), Ragged.empty(len(part))
            source, given = (texts, nothing) if encoder_reads_it else (nothing, texts)
            limits = np.full(len(part), min(max_tokens, decoder.longest - length))
            with decoder.computing():
                sources = source.framed(frame.before_source, frame.after_source)
                stepper = Stepper(decoder.model, sources, given.framed(frame.opening).tolist())
                found = decoder.search(stepper, decoder.rules(limits, may_be_empty=bool(length)), search, generator)
            for row, prompt, (best, *_) in zip(same[part], texts.tolist(), found, strict=True):
                outputs[row] = normalize(tokenizer.decode(prompt + best.tokens))
    return outputs
