"""A model's folder, and what the model was trained on.

The folder has `model.json`, `tokenizer/` and safetensors files of weights by name. Nothing is unpickled.
"""

import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import filterfalse, permutations
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from polymt.core.config.languages import Direction, modality_of
from polymt.core.config.stages import Search
from polymt.core.errors import PolymtError
from polymt.core.files import fingerprint, read_versioned, write_json
from polymt.core.migrations import upgrade_model
from polymt.data.text.tokenizer import Tokenizer
from polymt.models.config import CTRANSLATE2, ModelConfig
from polymt.models.io.tensors import TensorFile, TensorFiles, TensorReader, Weights
from polymt.models.model import Model

FORMAT = 3
DESCRIPTION = "model.json"
OWN_TOKENIZER = "polymt-tokenizer"  # its folder in an export


@dataclass(frozen=True)
class History:
    supervised: frozenset[Direction] = frozenset()
    synthetic: frozenset[Direction] = frozenset()
    corpora: tuple[str, ...] = ()  # a line about each, for the model card
    imported: str | None = None  # the name of the model that it started from, whose training is not known
    tasks: tuple[str, ...] = ()
    knows_import: bool = False  # whether `supervised` has all the imported model's directions after all
    usual_length: int | None = None  # in tokens: nearly all the pairs that it was trained on are no longer
    # For directions without bitext, the pivots that did best on validation with these very weights.
    measured: dict[Direction, list[str]] = field(default_factory=dict, hash=False)
    forgotten: frozenset[str] = frozenset()  # languages that it was once trained to write, and was then found not to
    context: int = 0  # the most pairs that it was trained to read before a sentence

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "History":
        return cls(
            supervised=frozenset(map(tuple, saved["supervised"])),
            synthetic=frozenset(map(tuple, saved["synthetic"])),
            corpora=tuple(saved["corpora"]),
            imported=saved["imported"],
            tasks=tuple(saved["tasks"]),
            knows_import=saved["knows_import"],
            usual_length=saved["usual_length"],
            measured={(source, to): pivots for source, *pivots, to in saved["measured"]},
            forgotten=frozenset(saved["forgotten"]),
            context=saved.get("context", 0),
        )

    def to_json(self) -> dict[str, Any]:
        routes = sorted([source, *pivots, to] for (source, to), pivots in self.measured.items())
        return asdict(self) | {
            "supervised": sorted(self.supervised),
            "synthetic": sorted(self.synthetic),
            "measured": routes,
            "forgotten": sorted(self.forgotten),
        }

    @property
    def is_whole(self) -> bool:
        return self.knows_import or not self.imported

    def only_source(self, target: str) -> str | None:
        sources = {source for source, to in self.supervised if to == target and not modality_of(source)}
        return sources.pop() if len(sources) == 1 else None

    def kind(self, direction: Direction) -> str:
        if direction in self.supervised:
            return "supervised"
        return "synthetic" if direction in self.synthetic else "zero-shot" if self.is_whole else "unknown"

    def plus(
        self,
        supervised: Iterable[Direction],
        synthetic: Iterable[Direction],
        corpora: Iterable[str] = (),
        tasks: Iterable[str] = (),
    ) -> "History":
        """For other weights, of which nothing has been measured."""
        return replace(
            self,
            measured={},
            forgotten=frozenset(),
            supervised=self.supervised.union(supervised),
            synthetic=self.synthetic.union(synthetic),
            corpora=tuple(dict.fromkeys([*self.corpora, *corpora])),
            tasks=tuple(dict.fromkeys([*self.tasks, *tasks])),
        )

    def has_written(self, language: str) -> bool:
        """Whether it has been trained to translate into the language, or may have been."""
        if language in self.forgotten:
            return False
        return not self.is_whole or any(target == language for _, target in self.supervised | self.synthetic)

    def among(self, languages: Collection[str]) -> "History":
        known = set(permutations([*languages, *{source for source, _ in self.supervised if modality_of(source)}], 2))
        return replace(self, supervised=self.supervised & known, synthetic=self.synthetic & known, measured={})

    def best_pivot(self) -> str | None:
        """The language with the most supervised directions. English wins a tie."""
        ends = Counter(() if self.imported else (language for direction in self.supervised for language in direction))
        return max(
            sorted(filterfalse(modality_of, ends)),
            key=lambda language: (ends[language], language == "en"),
            default=None,
        )

    @cached_property
    def _trained_targets(self) -> dict[str, list[str]]:
        """By source. Those that lead on to the most languages come first."""
        trained, targets = self.supervised | self.synthetic, defaultdict(list)
        ends = Counter(language for direction in self.supervised for language in direction)
        for source, to in sorted(trained, key=lambda direction: (-ends[direction[1]], direction[1] != "en", direction)):
            if to not in self.forgotten:
                targets[source].append(to)
        return dict(targets)

    def real_pivot(self, source: str, target: str) -> str | None:
        """A language that has real bitext with both."""
        pivots = self._trained_targets.get(source, ())
        return next((pivot for pivot in pivots if {(source, pivot), (pivot, target)} <= self.supervised), None)

    def pivots(self, source: str, target: str) -> list[str] | None:
        """The languages that a translation passes through. None if the model has no way.

        Unless validation showed otherwise, two legs with real bitext beat one without.
        """
        if (source, target) in self.measured:
            return self.measured[source, target]
        if source == target or (source, target) in self.supervised or not self.is_whole:
            return []
        if pivot := self.real_pivot(source, target):
            return [pivot]
        paths, reached = [[source]], {source}
        for path in paths:  # which grows meanwhile, the shortest first
            for language in self._trained_targets.get(path[-1], ()):
                if language == target:
                    return path[1:]
                if language not in reached:
                    reached.add(language)
                    paths.append([*path, language])
        return None

    def goes_through(self, pivot: str | None, source: str, target: str, named: bool = False) -> bool:
        """Whether a direction has no bitext and, unless the user named the pivot, both its legs have."""
        if pivot in (None, source, target) or (source, target) in self.supervised:
            return False
        return named or {(source, pivot), (pivot, target)} <= self.supervised


@dataclass(frozen=True)
class Adapter:
    base: str  # that model's folder, relative to this one's, so that a run can be moved
    base_fingerprint: str
    rank: int
    scale: float


class MergedWeights:
    """The base's weights with the adapter's added, so that no reader needs to know of LoRA."""

    def __init__(self, base: Weights, adapter: TensorReader, scale: float) -> None:
        self._base, self._own, self._scale = base, adapter, scale

    def __call__(self, name: str) -> Tensor:
        if name in self._own:  # the embeddings, for a new language
            return self._own(name)
        down, up = (f"{name.removesuffix('weight')}lora_{part}" for part in ("down", "up"))
        weight = self._base(name)
        return weight.addmm(self._own(up), self._own(down), alpha=self._scale) if down in self._own else weight

    def entries(self, name: str, start: int, stop: int) -> Tensor:
        return self(name).flatten()[start:stop]

    def __contains__(self, name: str) -> bool:
        return name in self._base

    def names_by_file(self) -> dict[str, list[str]]:
        return self._base.names_by_file()

    def verify(self) -> None:
        self._own.verify()
        self._base.verify()


@dataclass(frozen=True)
class SavedModel:
    folder: Path
    config: ModelConfig
    history: History
    files: TensorFiles = field(repr=False)
    adapter: Adapter | None = None
    partners: tuple["SavedModel", ...] = ()  # with them, it searches and rates as an ensemble
    baseline: "SavedModel | None" = None  # a baseline that did better on validation, in these directions:
    baseline_directions: frozenset[Direction] = frozenset()
    reranked: frozenset[Direction] = frozenset()  # those of them in which the network chooses among its translations
    address: str = ""  # a server's, or a sentence encoder's folder. Then `folder` has only a tokenizer

    def __str__(self) -> str:
        return self.address or str(self.folder)

    @classmethod
    def open(cls, folder: Path) -> Self:
        saved = upgrade_model(read_versioned(folder / DESCRIPTION, FORMAT))
        history = History.from_json(saved["trained_on"])
        files = {name: TensorFile(**file) for name, file in saved["files"].items()}
        return cls(
            folder,
            ModelConfig.from_json(saved["shape"]),
            history,
            files,
            saved["adapter"] and Adapter(**saved["adapter"]),
        )

    def together_with(self, partners: Sequence["SavedModel"]) -> Self:
        history, members = self.history, list[SavedModel]([self, *partners])
        for partner in partners:
            tokenizers = [(member.tokenizer.fingerprint, member.tokenizer.template) for member in (self, partner)]
            if tokenizers[0] != tokenizers[1]:
                raise PolymtError(f"an ensemble needs one tokenizer, and {self.folder} and {partner.folder} have two")
            history = history.plus(partner.history.supervised, partner.history.synthetic)
        if partners:
            for member in members:
                if not member.config.is_encoder_decoder:
                    raise PolymtError(f"{member} is {member.config.kind}, and cannot be in an ensemble")
        if not partners:
            return self
        network = replace(self, baseline=None, baseline_directions=frozenset(), reranked=frozenset())
        return replace(network, history=history, partners=tuple(partners))

    @property
    def members(self) -> list["SavedModel"]:
        return [self, *self.partners]

    def save_metadata(self, tokenizer: Path) -> None:
        """Complete a folder whose weights have been written."""
        shutil.copytree(tokenizer, self.folder / "tokenizer")
        self.save_description()

    def save_description(self) -> None:
        description = {
            "format": FORMAT,
            "shape": asdict(self.config),
            "trained_on": self.history.to_json(),
            "files": {name: asdict(file) for name, file in self.files.items()},
            "adapter": self.adapter and asdict(self.adapter),
        }
        write_json(self.folder / DESCRIPTION, description)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.folder / (OWN_TOKENIZER if self.config.architecture == CTRANSLATE2 else "tokenizer"))

    @property
    def stored_tensors(self) -> TensorReader:
        return TensorReader(self.folder, self.files)

    def require_weights(self) -> None:
        if not self.config.has_weights:
            raise PolymtError(f"this needs a neural model's weights, and {self} is {self.config.kind}")

    @property
    def weights(self) -> Weights:
        self.require_weights()
        if self.adapter is None:
            return self.stored_tensors
        return MergedWeights(self.base.weights, self.stored_tensors, self.adapter.scale)

    @property
    def base(self) -> "SavedModel":
        """The model that its adapter is for."""
        assert self.adapter
        folder = (self.folder / self.adapter.base).resolve()
        base = SavedModel.open(folder) if (folder / DESCRIPTION).is_file() else None
        if base is None or base.fingerprint != self.adapter.base_fingerprint:
            raise PolymtError(f"{self.folder} holds only LoRA's weights, and the model that they adapt is not {folder}")
        return base

    @property
    def fingerprint(self) -> str:
        if self.address:  # it may move
            return fingerprint(self.history.imported)
        base = [self.adapter.base_fingerprint] if self.adapter else []
        partners = [partner.fingerprint for partner in self.partners]
        return fingerprint([file.checksum for _, file in sorted(self.files.items())] + base + partners)

    @property
    def translators_fingerprint(self) -> str:
        """Of all that its translations depend on."""
        others = [self.baseline.fingerprint, sorted(self.baseline_directions)] if self.baseline else []
        others += [self.address] if self.address else []
        return fingerprint([self.fingerprint, *others, *sorted(self.reranked)]) if others else self.fingerprint

    def can_write(self, language: str) -> bool:
        """Whether it has been trained to translate into the language, or may have been before it was imported."""
        has_new_tag = language in self.tokenizer.template.related and not self.tokenizer.template.chat
        return (replace(self.history, imported=None) if has_new_tag else self.history).has_written(language)

    def pivots(self, source: str, to: str) -> list[str] | None:
        """The languages that a translation passes through. None if the model has no way."""
        is_measured = (source, to) in self.history.measured
        return self.history.pivots(source, to) if is_measured or self.can_write(to) else None

    def uses_baseline(self, source: str | None, to: str, search: Search | None = None) -> bool:
        """Whether a baseline translates that direction. It gives way to the network for a search that it cannot do."""
        has_won = (source, to) in self.baseline_directions and (search is None or search.is_plain)
        return self.config.is_baseline or has_won

    def has_cross_attention(self, source: str | None, to: str) -> bool:
        return self.config.is_encoder_decoder and not self.uses_baseline(source, to)

    def reranks(self, source: str | None, to: str, search: Search) -> bool:
        return (source, to) in self.reranked and search.is_plain and search.beam > 1

    def verify(self) -> None:
        (self.weights if self.config.has_weights else self.stored_tensors).verify()
        Tokenizer(self.tokenizer.folder)

    def load(self, device: torch.device, precision: torch.dtype = torch.float32) -> Model:
        """For search."""
        self.require_weights()
        self.verify()
        model = Model(self.config)
        model.load_for_search(self.weights, device, precision)
        return model


def model_of(stage: Path, result: dict[str, Any]) -> SavedModel:
    """A stage that did not beat the model that it began with names that one."""
    return SavedModel.open(Path(os.path.normpath(stage / result["model"])))


def with_baseline(model: SavedModel, stage: Path, result: dict[str, Any]) -> SavedModel:
    """`result` is that of the train stage that made the model."""
    if not (found := result.get("baseline")):
        return model
    baseline = SavedModel.open(stage.parent / found["model"])
    directions, reranked = (frozenset(map(tuple, found.get(key, ()))) for key in ("directions", "reranked"))
    return replace(model, baseline=baseline, baseline_directions=directions, reranked=reranked)
