"""What a family of transformers' models tells the importer and the exporter."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, get_args

import torch
from torch import Tensor

from polymt.core.config.languages import Direction, language_if_any
from polymt.core.console import warn
from polymt.core.errors import PolymtError
from polymt.data.text.pieces import Pieces
from polymt.data.text.template import PromptTemplate
from polymt.models.config import Activation, ModelConfig


@dataclass(frozen=True)
class TensorSource:
    """Where one of polymt's weights lies in transformers' model."""

    names: Sequence[str]  # the tensors that are stacked in it
    transposed: bool = False
    factor: float = 1.0  # polymt's over theirs, in the first of those tensors
    skipped_rows: int = 0  # at the start of theirs, and never used
    offset: float = 0.0  # polymt's less theirs
    shares: Sequence[int] = ()  # of the rows, where those tensors' are not equal

    def gathered(self, theirs: dict[str, Tensor]) -> Tensor:
        first, *others = (theirs[name].T if self.transposed else theirs[name] for name in self.names)
        return torch.cat([first * self.factor + self.offset, *others])[self.skipped_rows :].contiguous()

    def scattered(self, ours: Tensor, skipped: Tensor | None) -> dict[str, Tensor]:
        if self.skipped_rows:
            ours = torch.cat([ours.new_zeros(self.skipped_rows, ours.shape[1]) if skipped is None else skipped, ours])
        shares = self.shares or [1] * len(self.names)
        first, *others = ours.split([len(ours) * share // sum(shares) for share in shares])
        parts = (part.T if self.transposed else part for part in ((first - self.offset) / self.factor, *others))
        return {
            name: part.clone(memory_format=torch.contiguous_format)
            for name, part in zip(self.names, parts, strict=True)
        }


@dataclass(frozen=True)
class Languages:
    """How a model is told which language to write, and what is known of its training."""

    tags: dict[str, str]  # each language's piece; one that the vocabulary lacks is added
    template: PromptTemplate
    directions: Sequence[Direction] = ()
    has_no_others: bool = False
    tasks: Sequence[str] = ()
    target_table: Pieces | None = field(default=None, repr=False)


class Family(ABC):
    """A new one is a subclass, and a line in `FAMILIES`."""

    model_types: ClassVar[tuple[str, ...]]  # transformers' names

    @abstractmethod
    def config_from(self, hf_config: Any) -> ModelConfig:
        """The importer fills in `family`, `tied` and `output_bias`."""

    @abstractmethod
    def hf_config_of(self, config: ModelConfig) -> dict[str, Any] | None:
        """None if this family cannot hold the model. The exporter adds the special ids."""

    @abstractmethod
    def place_of(self, name: str, config: ModelConfig) -> TensorSource | None:
        """None for a weight that the family has no use for, such as a head."""

    @abstractmethod
    def languages_of(self, tokenizer: Any, table: Pieces, hf_config: Any) -> Languages: ...

    def text_model(self, transformers: Any, model: Any) -> Any:
        """The part of it that is imported."""
        return model

    def table_of(self, tokenizer: Any) -> Pieces:
        """In transformers' order."""
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise PolymtError(f"polymt does not know its tokenizer, {type(tokenizer).__name__}")
        return Pieces.from_json(tokenizer.backend_tokenizer.to_str())

    def first_pieces(self, tokenizer: Any) -> list[str]:
        """What serves as BOS, PAD, EOS and UNK. A name that the vocabulary lacks is added."""
        return ["<s>", "<pad>", "</s>", "<unk>"]

    def simplify(self, theirs: dict[str, Tensor], config: ModelConfig) -> None:  # noqa: B027
        """Before importing: fold into other tensors what polymt has no weight for."""

    def complete(self, theirs: dict[str, Tensor], config: ModelConfig) -> None:  # noqa: B027
        """After exporting: add the tensors that polymt has no weight for."""


def activation_named(name: str) -> Any:
    name = {"silu": "swish", "gelu_pytorch_tanh": "gelu_new"}.get(name, name)
    if name not in get_args(Activation):
        raise PolymtError(f"its activation is {name}, and polymt has {', '.join(get_args(Activation))}")
    return name


def tags_by_language(tags: dict[str, str]) -> dict[str, str]:
    """`tags` has each piece's language code."""
    found: dict[str, str] = {}
    unusable = []
    for piece, code in tags.items():
        language = language_if_any(code)
        if language is None or language in found:
            unusable.append(piece)
        else:
            found[language] = piece
    if unusable:
        warn(f"these tags name no language, or the same as another tag, and cannot be used: {' '.join(unusable)}")
    if not found:
        raise PolymtError("its vocabulary has no language tags")
    return found


def unused_tags(languages: Sequence[str]) -> dict[str, str]:
    """For a model whose input has no tag. polymt still tells languages apart by these."""
    return {language: f"<2{language}>" for language in languages}
