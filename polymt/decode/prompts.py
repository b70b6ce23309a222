"""A language model's continuations of prompts."""

from collections.abc import Sequence

import numpy as np
import torch

from polymt.config.search import Search
from polymt.decode.moves import Rules
from polymt.decode.searcher import Searcher
from polymt.decode.steppers import Request
from polymt.errors import PolymtError
from polymt.ragged import Ragged
from polymt.seeds import derive_seed
from polymt.text.lines import normalize


def continue_prompts(
    searcher: Searcher, lines: Sequence[str], language: str, search: Search, max_tokens: int, seed: int, first_line: int
) -> list[str]:
    """Each line, followed by what the model adds to it."""
    tokenizer, saved = searcher.tokenizer, searcher.saved
    if not {"lm", "prefix_lm"}.intersection(saved.history.tasks):
        raise PolymtError("this model cannot continue a prompt: it was trained on neither lm nor prefix_lm")
    prompts = Ragged.of(tokenizer.encode(line.strip() for line in lines))
    for row in np.flatnonzero(prompts.lengths >= searcher.longest):
        raise PolymtError(
            f"stdin:{first_line + row}: this prompt has {prompts.lengths[row]:,} tokens, which leaves no room in the "
            f"model's {searcher.longest:,}"
        )
    encoder_reads_it = saved.shape.translates and "lm" not in saved.history.tasks
    frame, generator = tokenizer.frame(language, language), torch.Generator(searcher.device)
    generator.manual_seed(derive_seed(seed, first_line))
    outputs = [""] * len(lines)
    for length in np.unique(prompts.lengths):  # a request's openings have one length
        rows = np.flatnonzero(prompts.lengths == length)
        texts, nothing = prompts.take(rows), Ragged.empty(len(rows))
        source, given = (texts, nothing) if encoder_reads_it else (nothing, texts)
        framing = source.framed(frame.before_source, frame.after_source), given.framed(frame.opening)
        request = Request([framing], np.full(len(rows), min(max_tokens, searcher.longest - length)))
        rules = Rules(
            search, tokenizer.never_generated, may_be_empty=bool(length), fills_limit=bool(tokenizer.picture_size)
        )
        found = searcher.search(request, np.full(len(rows), length + max_tokens), rules, generator)
        for row, prompt, (best, *_) in zip(rows, texts.tolist(), found, strict=True):
            outputs[row] = normalize(tokenizer.decode(prompt + best.tokens))
    return outputs
