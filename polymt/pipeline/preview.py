"""What each stage will read, worked out before any has run. This is also how a bad stage is found early."""

from collections.abc import Collection, Mapping, Sequence

from polymt.config.schema import Config
from polymt.corpus.manifest import Corpus, HeldOutSet
from polymt.errors import PolymtError
from polymt.model.shape import Shape
from polymt.stages import stage_named
from polymt.stages.seam import Mixture, Plan
from polymt.store.history import History
from polymt.store.saved import SavedModel
from polymt.text.tokenizer import Tokenizer


def preview(
    config: Config,
    model: SavedModel | None,
    tokenizer: Tokenizer | None,  # None if it has yet to be trained
    corpora: Sequence[Corpus],
    languages: Collection[str],
    held_out: dict[str, list[HeldOutSet]],
) -> Mapping[str, Mixture]:
    """Each train stage's mixture. The sizes of synthetic corpora are estimates."""
    shape, history = (model.shape, model.history) if model else (Shape.of(config.model, vocab_size=1), History())
    plan = Plan(tokenizer, languages, list(corpora), held_out, shape, history)
    stages = [stage_named(name, config) for name in config.stages]
    for stage in stages:
        try:
            plan = stage.plan(plan)
        except PolymtError as error:
            raise PolymtError(f"stages.{stage.name}: {error}") from None
    for stage in stages:
        stage.check_whole_plan(plan)
    return plan.mixtures
