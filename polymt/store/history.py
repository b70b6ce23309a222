"""What a model has really been trained on, and the pivot that follows from it."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, replace
from itertools import filterfalse, permutations
from typing import Any

from polymt.config.languages import Direction, medium_of


@dataclass(frozen=True)
class History:
    supervised: frozenset[Direction] = frozenset()
    synthetic: frozenset[Direction] = frozenset()
    corpora: tuple[str, ...] = ()  # a line about each, for the model card
    imported: str | None = None  # the name of the model that it started from, whose training is not known
    tasks: tuple[str, ...] = ()
    knows_import: bool = False  # whether `supervised` has all the imported model's directions after all

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "History":
        supervised, synthetic = ([(a, b) for a, b in saved[kind]] for kind in ("supervised", "synthetic"))
        origin = cls(imported=saved["imported"], knows_import=saved.get("knows_import", False))
        return origin.plus(supervised, synthetic, saved["corpora"], saved.get("tasks", ()))

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"supervised": sorted(self.supervised), "synthetic": sorted(self.synthetic)}

    @property
    def is_whole(self) -> bool:
        return self.knows_import or not self.imported

    def only_source(self, target: str) -> str | None:
        sources = {source for source, to in self.supervised if to == target and not medium_of(source)}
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
        return replace(
            self,
            supervised=self.supervised.union(supervised),
            synthetic=self.synthetic.union(synthetic),
            corpora=tuple(dict.fromkeys([*self.corpora, *corpora])),
            tasks=tuple(dict.fromkeys([*self.tasks, *tasks])),
        )

    def has_written(self, language: str) -> bool:
        """Whether it has been trained to translate into the language, or may have been."""
        return not self.is_whole or any(target == language for _, target in self.supervised | self.synthetic)

    def among(self, languages: Collection[str]) -> "History":
        known = set(permutations([*languages, *{source for source, _ in self.supervised if medium_of(source)}], 2))
        return replace(self, supervised=self.supervised & known, synthetic=self.synthetic & known)

    def best_pivot(self) -> str | None:
        """The language with the most supervised directions. English wins a tie."""
        ends = Counter(() if self.imported else (language for direction in self.supervised for language in direction))
        return max(
            sorted(filterfalse(medium_of, ends)), key=lambda language: (ends[language], language == "en"), default=None
        )

    def goes_through(self, pivot: str | None, source: str, target: str, named: bool = False) -> bool:
        """Whether a direction has no bitext and, unless the user named the pivot, both its legs have."""
        if pivot in (None, source, target) or (source, target) in self.supervised:
            return False
        return named or {(source, pivot), (pivot, target)} <= self.supervised
