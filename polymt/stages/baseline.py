"""`kind: baseline`."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import permutations
from pathlib import Path
from typing import Any

from polymt.baselines.training import Training, table_file, write_table
from polymt.cluster.workers import Workers
from polymt.config.languages import is_text_to_text, known_language
from polymt.config.load import load_rules
from polymt.config.rules import Rules
from polymt.config.stages import BaselineStage
from polymt.console import progress, say
from polymt.corpus.manifest import Corpus
from polymt.errors import Damaged, PolymtError
from polymt.files import checksum, fingerprint, written_aside
from polymt.model.shape import Shape
from polymt.stages.record import STARTING_MODEL, Fingerprints, Result
from polymt.stages.seam import Plan, StageKind, Start
from polymt.store.history import History
from polymt.store.saved import SavedModel
from polymt.store.tensors import TensorFile
from polymt.stream.mixture import allowed_corpora, allowed_directions, allowed_languages
from polymt.train.log import MetricsLog

_MODEL = "model"


class BaselineKind(StageKind):
    stage: BaselineStage
    reads_corpora = True

    def _rules(self, languages: Collection[str]) -> dict[tuple[str, ...], Rules]:
        files = [load_rules(Path(file)) for file in self.stage.rules]
        by_direction = {
            tuple(known_language(code, languages) for code in (own.source, own.target)): own for own in files
        }
        if len(by_direction) < len(files):
            raise PolymtError("two files of rules are for the same direction")
        return by_direction

    def _corpora(self, corpora: Sequence[Corpus]) -> list[Corpus]:
        return [corpus for corpus in allowed_corpora(self.stage, corpora) if corpus.kind != "synthetic"]

    def _tables(self, corpora: Sequence[Corpus], languages: Collection[str]) -> list[tuple[str, ...]]:
        """The directions that get a table, and the languages that get a language model."""
        stage, corpora = self.stage, self._corpora(corpora)
        if stage.method == "rules":
            return list(self._rules(languages))
        if stage.method == "ngram":
            present = {code for corpus in corpora for code in corpus.languages if not is_text_to_text(code)}
            tables: set[tuple[str, ...]] = {
                (code,) for code in present.intersection(allowed_languages(stage, languages))
            }
        else:
            paired = {pair for corpus in corpora for pair in permutations(corpus.languages, 2)}
            directions = paired & allowed_directions(stage, languages)
            tables = {*directions, *((target,) for _, target in directions if stage.method == "phrases")}
        if not tables:
            raise PolymtError(f"there is no data for the method '{stage.method}'. Check its corpora and directions.")
        return sorted(tables)

    def _described(self, tables: list[tuple[str, ...]], pieces: int) -> tuple[Shape, History]:
        shape = Shape(pieces, 0, 0, 0, 0, 0, "pre", max_length=1 << 14, architecture=self.stage.method)
        return shape, History(frozenset((table[0], table[1]) for table in tables if len(table) == 2))

    def settings(self) -> dict[str, Any]:
        return self.stage.model_dump(mode="json", exclude={"rules"})

    def inputs(self, start: Start) -> Fingerprints:
        rules = fingerprint([own.model_dump() for own in self._rules(start.data.tokenizer.languages).values()])
        return super().inputs(start) | {STARTING_MODEL: None, "file of rules": rules}

    def damage(self, result: Result) -> str | None:
        try:
            SavedModel.open(self.folder / _MODEL).verify()
        except (Damaged, FileNotFoundError) as error:
            return str(error)
        return None

    def plan(self, before: Plan) -> Plan:
        return replace(before, baseline=self._described(self._tables(before.corpora, before.languages), 1))

    def run(self, start: Start, workers: Workers, log: MetricsLog) -> Result:
        say(f"{self.name}: making a baseline from {self.stage.method}", style="bold")
        tokenizer, tables = start.data.tokenizer, self._tables(start.corpora, start.data.tokenizer.languages)
        with written_aside(self.folder / _MODEL) as aside:
            aside.mkdir()
            for direction, rules in self._rules(tokenizer.languages).items():
                write_table(aside / table_file("rules", *direction), rules.model_dump())
            training = Training(self.name, self.stage, self._corpora(start.corpora), tokenizer, aside)
            with workers.for_data() as parallel_map, progress(self.name, len(tables)) as advance:
                for _ in parallel_map(training.make, () if self.stage.rules else tables):
                    advance()
            files = {path.name: TensorFile(checksum(path), []) for path in sorted(aside.iterdir())}
            SavedModel(aside, *self._described(tables, len(tokenizer)), files).describe(tokenizer.folder)
        return {"model": _MODEL}

    def after(self, start: Start, result: Result) -> Start:
        return replace(start, baseline=SavedModel.open(self.folder / _MODEL)) if result else start
