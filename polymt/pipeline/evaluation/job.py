"""What an evaluation measures."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import permutations
from pathlib import Path

import numpy as np

from polymt.core.config.languages import are_translations, is_text_to_text, known_language, modality_of
from polymt.core.config.stages import EvaluateStage
from polymt.core.errors import PolymtError
from polymt.data.loader.sampler import allowed_directions, allowed_languages, allowed_media, names_matching
from polymt.data.shards.manifest import HeldOutSet
from polymt.data.text.lines import read_lines
from polymt.inference.options import require_plain_search
from polymt.models.config import ModelConfig
from polymt.models.io.saved import History, SavedModel
from polymt.pipeline.evaluation.comet import COMMAND, INSTALL, checkpoint_of, require_plain_checkpoint


@dataclass(frozen=True)
class Evaluation:
    stage: EvaluateStage
    folder: Path
    model: SavedModel
    device: str
    encoding: str = "utf-8"  # of the search's examples

    @property
    def pivot(self) -> str | None:
        named = self.stage.pivot
        return known_language(named, self.model.tokenizer.languages) if named else self.model.history.best_pivot()


@lru_cache(maxsize=512)
def _filled(path: Path, _changed_at: int) -> np.ndarray:
    return np.array([bool(line.strip()) for line in read_lines(path)])


@dataclass(frozen=True)
class Route:
    test: HeldOutSet
    source: str
    target: str
    pivot: str | None = None

    @property
    def scored_lines(self) -> np.ndarray:
        """The indices of those with both a source and a reference. A blank one is missing."""
        source, target = (self.test.path(language) for language in (self.source, self.target))
        return np.flatnonzero(_filled(source, source.stat().st_mtime_ns) & _filled(target, target.stat().st_mtime_ns))

    def path(self, folder: Path) -> Path:
        via = f".via-{self.pivot}" if self.pivot else ""
        return folder / "translations" / self.test.name / f"{self.source}.to-{self.target}{via}.txt"


@dataclass(frozen=True)
class Work:
    translation: list[Route]
    retrieval: list[Route]
    perplexity: list[tuple[HeldOutSet, str]]


def plan_work(
    stage: EvaluateStage,
    sets: Sequence[HeldOutSet],
    languages: Sequence[str],
    model_config: ModelConfig,
    history: History,
) -> Work:
    """Whatever the model can do. Here `corpora` names test sets."""
    comet = stage.comet and checkpoint_of(stage.comet)
    for path in filter(None, (stage.spbleu, comet)):
        if not Path(path).is_file():
            raise PolymtError(f"{path} is not a file")
    if comet:
        require_plain_checkpoint(comet)
    if comet and not (comet.endswith(".ckpt") and shutil.which(COMMAND)):
        raise PolymtError(f"`comet` needs a .ckpt file, and {COMMAND} in PATH: {INSTALL}")
    if stage.corpora:
        names = [test.name for test in sets]
        chosen = {name for pattern in stage.corpora for name in names_matching(pattern, names, f"{stage.split} set")}
        sets = [test for test in sets if test.name in chosen]
    media = allowed_media(stage, filter(model_config.reads, (test.languages[0] for test in sets)))
    directions, allowed = allowed_directions(stage, languages, media), allowed_languages(stage, languages)
    routes = [Route(test, *pair) for test in sets for pair in permutations(test.languages, 2) if pair in directions]
    routes = [r for r in routes if modality_of(r.source) or not modality_of(r.test.languages[0])]  # as in training
    if model_config.is_baseline:  # it has no way to try any other direction
        require_plain_search(stage.search)
        pivot, known = history.best_pivot(), history.supervised
        routes = [r for r in routes if (r.source, r.target) in known or history.goes_through(pivot, r.source, r.target)]
    texts = [(test, code) for test in sets for code in test.languages if code in allowed and not is_text_to_text(code)]
    has_learnt = not model_config.is_prompted or history.imported or "translate" in history.tasks
    translation = routes if model_config.translates and has_learnt else []
    is_language_model = "lm" in history.tasks or not (model_config.encoder_layers or model_config.translates)
    is_elsewhere = not (model_config.has_weights or model_config.is_baseline)
    work = Work(
        translation=translation,
        retrieval=[
            route for route in routes if model_config.encoder_layers and are_translations([route.source, route.target])
        ],
        perplexity=texts
        if is_language_model and not (is_elsewhere or (model_config.is_prompted and translation))
        else [],
    )
    if not any(vars(work).values()):
        needed = "two" if model_config.encoder_layers else "one"
        raise PolymtError(f"there is nothing to evaluate: no {stage.split} set has {needed} of the model's languages")
    return work
