"""What each stage will read, worked out before any has run. This is also how a bad stage is found early."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from polymt.backtranslate.plan import Chunk, plan_chunks
from polymt.config.languages import known_language
from polymt.config.schema import BacktranslateStage, Config, ExportStage, TrainStage
from polymt.convert import require
from polymt.corpus.manifest import Corpus, HeldOutSet
from polymt.corpus.shards import Shard
from polymt.errors import PolymtError
from polymt.evaluate.stage import direct_routes
from polymt.model.shape import Shape
from polymt.model.store import SavedModel
from polymt.model.transformer import frozen_parameters
from polymt.pipeline.export import PACKAGES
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


def preview(
    config: Config,
    model: SavedModel | None,
    corpora: Sequence[Corpus],
    languages: Collection[str],
    held_out: dict[str, list[HeldOutSet]],
) -> dict[str, list[Stream]]:
    """Each train stage's mixture. The sizes of synthetic corpora are estimates."""
    corpora, mixtures, translates = list(corpora), {}, model is not None
    shape = model.shape if model else Shape.of(config.model, vocab_size=1)
    longest = (config.model.max_length or shape.max_length) - Tokenizer.overhead
    for name, stage in config.stages.items():
        try:
            if isinstance(stage, ExportStage):
                for format_ in stage.formats:
                    require(PACKAGES[format_])
                continue
            if isinstance(stage, TrainStage):
                mixtures[name] = plan_mixture(stage, corpora, languages, longest)
                frozen_parameters(shape, stage.freeze)
                translates |= "translate" in stage.tasks
                if stage.result == "best" and not held_out["valid"]:
                    raise PolymtError("`result: best` needs a validation set in the recipe")
                continue
            if stage.pivot:
                known_language(stage.pivot, languages)
            if not isinstance(stage, BacktranslateStage):
                direct_routes(stage, held_out[stage.split], sorted(languages))
            elif not translates:
                raise PolymtError("back-translation needs a model that was trained to translate")
            elif any(corpus.name == name for corpus in corpora):
                raise PolymtError("a corpus has the same name, and this stage's own would be confused with it")
            else:
                corpora += _expected_corpora(name, plan_chunks(stage, corpora, languages))
        except PolymtError as error:
            raise PolymtError(f"stages.{name}: {error}") from None
    for name, stage in config.stages.items():
        # `train.weights` may name a synthetic corpus that only later stages have.
        for pattern in stage.weights if isinstance(stage, TrainStage) else ():
            names_matching(pattern, {corpus.name for corpus in corpora}, f"corpus for stages.{name}.weights called")
    return mixtures
