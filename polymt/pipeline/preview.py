"""What each stage will read, worked out before any has run. This is also how a bad stage is found early."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from polymt.backtranslate.plan import Chunk, plan_chunks, with_synthetic
from polymt.config.languages import known_language
from polymt.config.schema import BacktranslateStage, Config, ExportStage, Stage, TrainStage
from polymt.console import warn
from polymt.corpus.manifest import Corpus, HeldOutSet
from polymt.corpus.shards import Shard
from polymt.errors import PolymtError
from polymt.evaluate.job import plan_work
from polymt.model.shape import Shape
from polymt.model.store import History, SavedModel
from polymt.model.transformer import frozen_parameters
from polymt.pipeline.export import check_exportable
from polymt.stream.mixture import Stream, names_matching, plan_mixture
from polymt.text.tokenizer import Tokenizer


def _expected_corpora(name: str, chunks: Sequence[Chunk]) -> list[Corpus]:
    sizes: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(lambda: [0, 0]))
    for chunk in chunks:
        examples, tokens = chunk.corpus.count(chunk.corpus.languages.index(chunk.target))
        each = -(-(chunk.stop - chunk.start) // len(chunk.sources))
        for source in chunk.sources:
            sizes[chunk.target][source][0] += each
            sizes[chunk.target][source][1] += each * tokens // examples
    return [
        Corpus(
            Path(),
            name,
            "synthetic",
            [target],
            [Shard("", sum(n for n, _ in sources.values()), 0, "", 0)],
            [],
            dict(sources),
        )
        for target, sources in sizes.items()
    ]


def _check_training(stage: TrainStage, streams: list[Stream], shape: Shape, valid: list[HeldOutSet]) -> None:
    frozen_parameters(shape, stage.freeze)
    validated = {s.task for s in streams for one in valid if {s.target, *s.sources[:1]} <= set(one.languages)}
    if (stage.result == "best" or stage.patience) and not validated:
        raise PolymtError("`result: best` and `patience` need a validation set in the recipe, in the stage's languages")
    if stage.valid_metric != "loss" and "translate" in stage.tasks and "translate" not in validated:
        raise PolymtError(f"`valid_metric: {stage.valid_metric}` needs a validation set in a trained direction")


def _check_back_translation(
    name: str, stage: BacktranslateStage, corpora: list[Corpus], shape: Shape, writes: bool
) -> None:
    if not (writes and shape.translates):
        raise PolymtError("back-translation needs a model that was trained to translate, or to denoise")
    if any(corpus.name == name for corpus in corpora):
        raise PolymtError("a corpus has the same name, and this stage's own would be confused with it")


def _check_pieces(stage: Stage, tokenizer: Tokenizer) -> None:
    if isinstance(stage, BacktranslateStage) and stage.tag and tokenizer.synthetic_tag is None:
        raise PolymtError("`tag` needs the piece <bt>, which only a tokenizer that polymt trained has")
    if isinstance(stage, TrainStage) and "span_corruption" in stage.tasks and not tokenizer.sentinels:
        raise PolymtError("span_corruption needs sentinels, which only a tokenizer that polymt trained has")


def preview(
    config: Config,
    model: SavedModel | None,
    tokenizer: Tokenizer | None,  # None if it has yet to be trained
    corpora: Sequence[Corpus],
    languages: Collection[str],
    held_out: dict[str, list[HeldOutSet]],
) -> dict[str, list[Stream]]:
    """Each train stage's mixture. The sizes of synthetic corpora are estimates."""
    corpora, mixtures = list(corpora), {}
    shape, history = (model.shape, model.history) if model else (Shape.of(config.model, vocab_size=1), History())
    longest = (config.model.max_length or shape.max_length) - Tokenizer.overhead
    for name, stage in config.stages.items():
        try:
            if tokenizer:
                _check_pieces(stage, tokenizer)
            if isinstance(stage, ExportStage):
                for format_ in stage.formats:
                    check_exportable(shape, format_)
                continue
            if isinstance(stage, TrainStage):
                shape, history = shape.for_tasks(stage.tasks, config.model), history.plus((), (), tasks=stage.tasks)
                mixtures[name] = plan_mixture(stage, corpora, languages, longest)
                _check_training(stage, mixtures[name], shape, held_out["valid"])
                if stage.warmup > stage.total_steps:
                    warn(f"{name}: its {stage.total_steps:,} steps end before its `warmup`, so it never reaches `lr`")
                continue
            if stage.pivot:
                known_language(stage.pivot, languages)
            if isinstance(stage, BacktranslateStage):
                writes = model is not None or bool({"translate", "denoise"}.intersection(history.tasks))
                _check_back_translation(name, stage, corpora, shape, writes)
                corpora = with_synthetic(
                    corpora, stage, _expected_corpora(name, plan_chunks(stage, corpora, languages))
                )
            else:
                plan_work(stage, held_out[stage.split], sorted(languages), shape, history)
        except PolymtError as error:
            raise PolymtError(f"stages.{name}: {error}") from None
    for name, stage in config.stages.items():
        # `train.weights` may name a synthetic corpus that only later stages have.
        for pattern in stage.weights if isinstance(stage, TrainStage) else ():
            names_matching(pattern, {corpus.name for corpus in corpora}, f"corpus for stages.{name}.weights called")
    return mixtures
