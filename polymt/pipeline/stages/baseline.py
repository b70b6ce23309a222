"""`kind: baseline`."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import permutations
from pathlib import Path
from typing import Any

from polymt.core.config.languages import is_text_to_text, known_language
from polymt.core.config.load import load_rules
from polymt.core.config.stages import BaselineStage, Rules
from polymt.core.console import progress, say
from polymt.core.errors import Damaged, PolymtError
from polymt.core.files import atomic_write, checksum, fingerprint
from polymt.data.loader.sampler import allowed_corpora, allowed_directions, allowed_languages
from polymt.data.shards.manifest import Corpus
from polymt.distributed.workers import Workers
from polymt.models.config import ModelConfig
from polymt.models.io.saved import History, SavedModel
from polymt.models.io.tensors import TensorFile
from polymt.pipeline.stages.base import STARTING_MODEL, Fingerprints, Plan, StageKind, StageResult, StageStart
from polymt.smt.tables import write_small
from polymt.smt.training import BaselineTraining
from polymt.training.logging.metrics import MetricsLog

_MODEL = "model"


class BaselineKind(StageKind):
    stage: BaselineStage
    reads_corpora = True

    def _rules(self, languages: Collection[str]) -> dict[tuple[str, ...], Rules]:
        files = [load_rules(Path(file)) for file in self.stage.rules]
        by_direction = {
            tuple(known_language(code, languages) for code in (rules.source, rules.target)): rules for rules in files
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
            tables = {*directions}
            for source, to in directions:
                has_more_text = any(to in corpus.languages and source not in corpus.languages for corpus in corpora)
                if has_more_text and stage.method == "phrases":
                    tables.add((to,))
        if not tables:
            raise PolymtError(f"there is no data for the method '{stage.method}'. Check its corpora and directions.")
        return sorted(tables)

    def _described(self, tables: list[tuple[str, ...]], pieces: int) -> tuple[ModelConfig, History]:
        model_config = ModelConfig.without_layers(self.stage.method, pieces)
        return model_config, History(frozenset((table[0], table[1]) for table in tables if len(table) == 2))

    def settings(self) -> dict[str, Any]:
        return self.stage.model_dump(mode="json", exclude={"rules"})

    def inputs(self, start: StageStart) -> Fingerprints:
        rules = fingerprint([rules.model_dump() for rules in self._rules(start.data.tokenizer.languages).values()])
        return super().inputs(start) | {STARTING_MODEL: None, "file of rules": rules}

    def damage(self, result: StageResult) -> str | None:
        try:
            SavedModel.open(self.folder / _MODEL).verify()
        except (Damaged, FileNotFoundError) as error:
            return str(error)
        return None

    def plan(self, before: Plan) -> Plan:
        return replace(before, baseline=self._described(self._tables(before.corpora, before.languages), 1))

    def run(self, start: StageStart, workers: Workers, log: MetricsLog) -> StageResult:
        say(f"{self.name}: making a baseline from {self.stage.method}", style="bold")
        tokenizer, tables = start.data.tokenizer, self._tables(start.corpora, start.data.tokenizer.languages)
        with atomic_write(self.folder / _MODEL) as temporary:
            temporary.mkdir()
            for direction, rules in self._rules(tokenizer.languages).items():
                write_small(temporary, "rules", direction, rules.model_dump())
            training = BaselineTraining(
                self.name, self.stage, self._corpora(start.corpora), start.data.valid, tokenizer, temporary
            )
            with workers.for_data() as parallel_map, progress(self.name, len(tables)) as advance:
                for _ in parallel_map(training.language_model, [table[0] for table in tables if len(table) == 1]):
                    advance()
                directions = [(table[0], table[1]) for table in tables if len(table) == 2 and not self.stage.rules]
                for _ in parallel_map(training.translation_table, directions):  # tuning needs the language models
                    advance()
            files = {path.name: TensorFile(checksum(path), []) for path in sorted(temporary.iterdir())}
            SavedModel(temporary, *self._described(tables, len(tokenizer)), files).save_metadata(tokenizer.folder)
        return {"model": _MODEL}

    def after(self, start: StageStart, result: StageResult) -> StageStart:
        return replace(start, baseline=SavedModel.open(self.folder / _MODEL)) if result else start
