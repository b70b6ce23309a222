"""Checks that another library's copy of a model computes what polymt's does."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from polymt.convert.vocabulary import their_order
from polymt.core.config.languages import is_text_to_text
from polymt.core.errors import PolymtError
from polymt.core.ragged import Ragged
from polymt.data.text.lines import normalize
from polymt.data.text.pieces import BOS, EOS, PAD, UNK
from polymt.data.text.tokenizer import ORIGINAL, Tokenizer
from polymt.inference.search.decoders import ForcedDecoder, Request
from polymt.models.io.saved import SavedModel

TOLERANCE = 2e-3  # in a logit
MAX_NEW_TOKENS = 12

_LINES = [
    "Two dogs run across a field, and a man watches.",
    "Příliš žluťoučký kůň stojí 3,50 € («vraiment ?»).",
    "Дети играют в парке. 子供たちが公園で遊んでいる。",
    "الأطفال يلعبون บ้าน 🙂",
]


class Disagreement(PolymtError):
    def __init__(self, library: str, what: str) -> None:
        super().__init__(f"the check failed, so nothing was written: in {library} and polymt, {what}")


def check_ids(tokenizer: Tokenizer, encode: Callable[[str], list[int]], library: str, checks_tags: bool = True) -> None:
    """On several scripts, on runs of the vocabulary's own pieces, and on typed tags."""
    rng, text_ids = random.Random(0), tokenizer.text_ids.tolist()
    drawn = tokenizer.decode_all([rng.choices(text_ids, k=8) for _ in range(200)])
    if checks_tags and not (tokenizer.folder / ORIGINAL).is_dir():
        for id_ in (EOS, *tokenizer.tags.values()):
            if id_ in encode(f"Type {tokenizer.pieces()[id_]} or{tokenizer.pieces()[id_]}"):
                raise Disagreement(library, f"a typed {tokenizer.pieces()[id_]} is not read as text")
    for line in (tokenizer.as_trained(normalize(line.strip())) for line in _LINES + drawn):
        theirs = encode(line)
        if tokenizer.template.target_side and UNK in theirs:
            continue  # Marian may give one <unk> for a run of letters, of which polymt spells those that it has
        if (tokenizer.folder / ORIGINAL).is_dir() and (UNK in theirs or "<0x" in line) and tokenizer.is_byte.any():
            continue  # transformers' T5Tokenizer has no use for a vocabulary's bytes
        if theirs != tokenizer.encode([line])[0]:
            raise Disagreement(library, f"the token ids of {line!r} differ")


@dataclass(frozen=True)
class Probe:
    source: list[int]  # with its special tokens
    decoder_prefix: list[int]
    new_tokens: int


class Reference:
    def __init__(self, saved: SavedModel) -> None:
        self._saved, self.model = saved, saved.load(torch.device("cpu"))

    def probes(self) -> Iterator[Probe]:
        tokenizer = self._saved.tokenizer
        sources = [language for language in tokenizer.languages if not is_text_to_text(language)]
        known = set(their_order(tokenizer))  # Marian has no tag for a language that it only reads
        targets = [code for code in tokenizer.languages if tokenizer.tags[code] in known] or tokenizer.languages
        longest = min(self._saved.config.max_length - tokenizer.overhead, 32)
        for at, ids in enumerate(tokenizer.encode(_LINES)):
            special = tokenizer.special_tokens(sources[at % len(sources)], targets[(at + 1) % len(targets)])
            source = [*special.before_source, *ids[:longest], *special.after_source]
            yield Probe(source, list(special.decoder_prefix), min(MAX_NEW_TOKENS, longest))

    @torch.inference_mode()
    def logits(self, probe: Probe, output: list[int]) -> Tensor:
        """[output, vocabulary]: what each token of `output` was chosen from."""
        return ForcedDecoder(self.model, Request.of_one(probe.source, probe.decoder_prefix, len(output))).logits(output)

    def regrets(self, logits: Tensor, output: list[int]) -> Tensor:
        """How far each token is below polymt's greedy choice. A tie may go either way."""
        allowed = logits.index_fill(1, torch.tensor(self._saved.tokenizer.never_generated), -torch.inf)
        allowed[0, EOS] = -torch.inf
        return allowed.amax(1) - allowed[range(len(output)), output]


def generation_settings(saved: SavedModel) -> dict[str, Any]:
    """With these, transformers' search keeps to polymt's rules."""
    tokenizer, theirs = saved.tokenizer, _their_ids(saved.tokenizer)
    first = tokenizer.languages[0]
    decoder_prefix = [theirs[id_] for id_ in tokenizer.special_tokens(first, first).decoder_prefix]
    settings = {
        "eos_token_id": theirs[EOS],
        "pad_token_id": theirs.get(PAD, theirs[EOS]),
        # Unlike suppress_tokens, this lets a forced tag pass.
        "bad_words_ids": [[theirs[id_]] for id_ in tokenizer.never_generated if id_ in theirs],
        "max_length": saved.config.max_length,
    }
    if not saved.config.is_encoder_decoder:
        return settings
    return settings | {
        "decoder_start_token_id": decoder_prefix[0],
        "forced_bos_token_id": decoder_prefix[1] if len(tokenizer.tags) == 1 < len(decoder_prefix) else None,
        "min_length": len(decoder_prefix) + 1,
        "num_beams": 4,
        "early_stopping": True,
    }


def _their_ids(tokenizer: Tokenizer) -> dict[int, int]:
    return {ours: theirs for theirs, ours in enumerate(their_order(tokenizer))}


def _translation_gap(
    reference: Reference, probe: Probe, model: Any, order: list[int], theirs: dict[int, int]
) -> Tensor:
    source = torch.tensor([[theirs[id_] for id_ in probe.source]])
    (start, *forced) = map(theirs.get, probe.decoder_prefix)
    generated = model.generate(
        source,
        attention_mask=torch.ones_like(source),
        decoder_start_token_id=start,
        forced_bos_token_id=forced[0] if forced else None,
        num_beams=1,
        max_length=len(probe.decoder_prefix) + probe.new_tokens,
    )
    output = [order[id_] for id_ in generated[0, len(probe.decoder_prefix) :].tolist()]
    ours = reference.logits(probe, output)
    if not reference.regrets(ours, output).max() <= 2 * TOLERANCE:
        raise Disagreement("transformers", "the greedy translations differ")
    return ours[:, order] - model(input_ids=source, decoder_input_ids=generated[:, :-1]).logits[0, -len(output) :]


def _one_stacks_gap(reference: Reference, probe: Probe, model: Any, order: list[int], theirs: dict[int, int]) -> Tensor:
    text, polymts_model = [id_ for id_ in probe.source[1:-1] if id_ in theirs][: probe.new_tokens], reference.model
    if polymts_model.config.encoder_layers:
        ids = [BOS, *text, EOS]
        ours = polymts_model.head.predictor()(
            polymts_model.head.task_heads["masked"](polymts_model.encode(Ragged.of([ids]))[: len(ids)])
        )
    elif polymts_model.config.is_prompted:
        known = [id_ for id_ in probe.source if id_ in theirs]
        ids, ours = [*known, *probe.decoder_prefix, *text[:-1]], reference.logits(replace(probe, source=known), text)
    else:
        ids, ours = [*probe.decoder_prefix, *text[:-1]], reference.logits(probe, text)
    return ours[:, order] - model(torch.tensor([[theirs[id_] for id_ in ids]])).logits[0, -len(ours) :]


@torch.inference_mode()
def check_transformers(saved: SavedModel, model: Any, tokenizer: Any) -> float:
    """Returns the largest difference in a logit."""
    order, theirs, reference = their_order(saved.tokenizer), _their_ids(saved.tokenizer), Reference(saved)

    def encode(line: str) -> list[int]:
        return [order[id_] for id_ in tokenizer(line, add_special_tokens=False).input_ids]

    check_ids(saved.tokenizer, encode, "transformers", checks_tags=bool(saved.config.decoder_layers))
    if saved.config.is_encoder_decoder:
        model.generation_config = type(model.generation_config)(**generation_settings(saved))
    gap_of = _translation_gap if saved.config.is_encoder_decoder else _one_stacks_gap
    gap = float(torch.stack([gap_of(reference, p, model, order, theirs).abs().max() for p in reference.probes()]).max())
    if not gap <= TOLERANCE:
        raise Disagreement("transformers", f"the logits differ by {gap:.2g}")
    return gap
