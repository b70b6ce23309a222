"""What goes around a text, and what opens the decoder's input."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from polymt.core.config.languages import english_name, is_text_to_text, task_of
from polymt.data.text.pieces import EOS


@dataclass(frozen=True)
class SpecialTokens:
    """The ids around a source text, and those that open the decoder's input."""

    before_source: tuple[int, ...]
    after_source: tuple[int, ...]
    decoder_prefix: tuple[int, ...]
    between: tuple[tuple[int, ...], tuple[int, ...]] = ((EOS,), (EOS,))  # after each side of a pair before the source

    def pairs(self, pairs: Sequence[tuple[list[int], list[int]]], room: int) -> list[int]:
        """What goes before a source: the last pairs that fit."""
        ids: list[int] = []
        for source, target in reversed(pairs):
            pair = [*source, *self.between[0], *target, *self.between[1]]
            if len(pair) + len(ids) > room:
                break
            ids = pair + ids
        return ids


@dataclass(frozen=True)
class PromptTemplate:
    """The special ids, and what goes around the `text` and opens the decoder's input.

    That is the `source` or `target` language's tag, the `end`, a `prompt` that names both, or any piece by its name.
    """

    tags: dict[str, int]
    mask: int | None
    encoder: str = "target text end"
    decoder: str = "end target"
    base: str | None = None  # the fingerprint of the tokenizer that this one was adapted from
    related: dict[str, str] = field(default_factory=dict)  # for each language that `base` lacks, one that it has
    absent: int = 0  # the last pieces, which take part in cutting a text, but are <unk> to the model
    target_side: list[str] = field(default_factory=list)  # the languages that the tokenizer's second set of pieces cuts
    # An imported language model is asked in words. These pieces go before that message, and between it and the reply.
    chat: list[list[str]] = field(default_factory=list)

    @property
    def layout(self) -> tuple[str, str]:
        return self.encoder, self.decoder

    @property
    def uses_prompts(self) -> bool:
        return "prompt" in self.encoder.split()


def prompt_for(source: str, target: str) -> str:
    """As T5 was trained."""
    if is_text_to_text(target):
        return {"summary": "summarize:"}.get(name := task_of(target), f"{name}:")
    return f"translate {english_name(source)} to {english_name(target)}:"
