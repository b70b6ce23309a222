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
    saved.require_weights()
    if not {"lm", "prefix_lm"}.intersection(saved.history.tasks):
        raise PolymtError("this model cannot continue a prompt: it was trained on neither lm nor prefix_lm")
    longest = searcher.max_length - tokenizer.overhead
    prompts = Ragged.of(tokenizer.encode(line.strip() for line in lines))
    for row in np.flatnonzero(prompts.lengths >= longest):
        raise PolymtError(
            f"stdin:{first_line + row}: this prompt has {prompts.lengths[row]:,} tokens, which leaves no room in the "
            f"model's {longest:,}"
        )
    encoder_reads_it = saved.config.is_encoder_decoder and "lm" not in saved.history.tasks
    special, outputs = tokenizer.special_tokens(language, language), [""] * len(lines)
    seeds = np.array([derive_seed(seed, first_line + row) for row in range(len(lines))])
    # A request's decoder prefixes have one length. A model that reads prompts needs only their last token there.
    kinds = np.minimum(prompts.lengths, 1) if saved.config.is_prompted else prompts.lengths
    for kind in np.unique(kinds):
        rows = np.flatnonzero(kinds == kind)
        texts, nothing = prompts.take(rows), Ragged.empty(len(rows))
        source, given = (texts, nothing) if encoder_reads_it else (nothing, texts)
        variant = source.wrapped(special.before_source, special.after_source), given.wrapped(special.decoder_prefix)
        if saved.config.is_prompted and kind:
            has_no_opening = tokenizer.template.chat and tokenizer.template.decoder == "end"
            whole = texts if has_no_opening else variant[0].followed_by(variant[1])
            is_last = whole.positions == (whole.lengths - 1).repeat(whole.lengths)
            variant = whole.keep(~is_last), whole.keep(is_last)
        request = Request([variant], np.minimum(max_tokens, longest - texts.lengths), seeds[rows])
        constraints = LogitConstraints(
            search,
            tokenizer.never_generated,
            may_be_empty=bool(kind),
            fills_limit=bool(tokenizer.fixed_length),
            line_ends=tokenizer.line_ends,
        )
        found = searcher.search(request, texts.lengths + max_tokens, constraints)
        for row, prompt, (best, *_) in zip(rows, texts.tolist(), found, strict=True):
            outputs[row] = normalize(tokenizer.decode(prompt + best.tokens))
    return outputs
