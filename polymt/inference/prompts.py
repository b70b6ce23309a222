"""A language model's continuations of prompts."""

from collections.abc import Sequence

import numpy as np

from polymt.core.config.stages import Search
from polymt.core.errors import PolymtError
from polymt.core.ragged import Ragged
from polymt.core.seeds import derive_seed
from polymt.data.text.lines import normalize
from polymt.inference.search.beam import LogitConstraints
from polymt.inference.search.decoders import Request
from polymt.inference.search.searcher import Searcher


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
    encoder_reads_it = saved.config.translates and "lm" not in saved.history.tasks
    special, outputs = tokenizer.special_tokens(language, language), [""] * len(lines)
    seeds = np.array([derive_seed(seed, first_line + row) for row in range(len(lines))])
    for length in np.unique(prompts.lengths):  # a request's openings have one length
        rows = np.flatnonzero(prompts.lengths == length)
        texts, nothing = prompts.take(rows), Ragged.empty(len(rows))
        source, given = (texts, nothing) if encoder_reads_it else (nothing, texts)
        variant = source.wrapped(special.before_source, special.after_source), given.wrapped(special.decoder_prefix)
        request = Request([variant], np.full(len(rows), min(max_tokens, searcher.longest - length)), seeds[rows])
        constraints = LogitConstraints(
            search, tokenizer.never_generated, may_be_empty=bool(length), fills_limit=bool(tokenizer.fixed_length)
        )
        found = searcher.search(request, np.full(len(rows), length + max_tokens), constraints)
        for row, prompt, (best, *_) in zip(rows, texts.tolist(), found, strict=True):
            outputs[row] = normalize(tokenizer.decode(prompt + best.tokens))
    return outputs
