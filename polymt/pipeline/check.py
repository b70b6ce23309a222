"""What a config would do, shown before it is run."""

from collections.abc import Sequence
from pathlib import Path

from polymt.cluster.planning import count_parameters, memory_per_worker, producers_needed
from polymt.config.recipe import Recipe, TextSet
from polymt.config.schema import Cluster, Config, TrainStage
from polymt.console import print_table
from polymt.corpus.estimate import estimated_corpora
from polymt.corpus.manifest import HeldOutSet, PreparedData
from polymt.corpus.prepare import load_prepared
from polymt.corpus.sources import missing_downloads, require_files
from polymt.model.shape import Shape
from polymt.pipeline.folder import refuse_changes
from polymt.pipeline.preview import preview
from polymt.stream.mixture import Stream


def mixtures_of(config: Config) -> tuple[dict[str, list[Stream]] | None, int, str]:
    """Check every stage against the data. Returns the mixtures if known, the vocabulary's size, and a caveat."""
    recipe = config.data
    data = load_prepared(recipe, config.run_dir / "data") if isinstance(recipe, Recipe) else PreparedData.load(recipe)
    if data:
        held_out = {"valid": data.valid, "test": data.test}
        return preview(config, data.corpora, data.tokenizer.languages, held_out), len(data.tokenizer), ""
    assert isinstance(recipe, Recipe)
    require_files(recipe)

    def expected(sets: Sequence[TextSet]) -> list[HeldOutSet]:
        return [HeldOutSet(Path(text_set.label), text_set.languages) for text_set in sets]

    held_out = {
        "valid": expected(recipe.valid if isinstance(recipe.valid, list) else recipe.corpora),
        "test": expected(recipe.test),
    }
    readable = not missing_downloads(recipe)
    mixtures = preview(config, estimated_corpora(recipe, readable), recipe.languages, held_out)
    if not readable:
        return None, recipe.tokenizer.vocab_size, "Run `polymt fetch` to see the mixture."
    return mixtures, recipe.tokenizer.vocab_size, "The data is not prepared yet, so its sizes are estimated."


def _print_mixture(name: str, stage: TrainStage, streams: list[Stream]) -> None:
    budget = stage.total_steps * stage.batch_tokens
    rows = [
        [s.task, s.label, s.corpus.name, f"{s.tokens:,}", f"{s.share:.1%}", f"{s.share * budget / s.tokens:,.2f}"]
        for s in streams
    ]
    title = f"{name}: {stage.total_steps:,} steps of {stage.batch_tokens:,} target tokens"
    print_table(title, ["task", "languages", "corpus", "tokens", "share", "epochs"], rows, text_columns=3)


def _layouts(own: Cluster, shape: Shape) -> list[Cluster]:
    workers = own.workers if own.workers > 1 else 8
    layers = shape.encoder_layers + shape.decoder_layers
    depths = sorted({2, 4, own.pipeline_stages} - {1})
    return [
        Cluster(),
        *(Cluster(workers=workers, zero=zero) for zero in range(4)),
        *(Cluster(workers=workers, zero=1, pipeline_stages=n) for n in depths if workers % n == 0 and n <= layers),
    ]


def _layout_name(cluster: Cluster) -> str:
    if cluster.workers == 1:
        return "one process"
    return f"{cluster.pipeline_stages} pipeline stages" if cluster.pipeline_stages > 1 else f"ZeRO-{cluster.zero}"


def _print_memory(config: Config, shape: Shape, device: str) -> None:
    stages = [stage for stage in config.stages.values() if isinstance(stage, TrainStage)]
    rows = []
    for layout in _layouts(config.cluster, shape):
        memory = max((memory_per_worker(shape, stage, layout, device) for stage in stages), key=lambda m: m.total)
        name = _layout_name(layout) + (" (this config)" if _layout_name(layout) == _layout_name(config.cluster) else "")
        parts = (memory.state, memory.activations, memory.workspace, memory.total)
        rows.append([name, str(layout.workers), *(f"{part / 2**30:.2f}" for part in parts)])
    title = f"Calculated memory per {'GPU' if device == 'cuda' else 'CPU worker'}, in GiB"
    print_table(title, ["layout", "workers", "state", "activations", "workspace", "total"], rows)


def check(config: Config) -> None:
    refuse_changes(config)
    mixtures, vocab_size, caveat = mixtures_of(config)
    for name, stage in config.stages.items():
        if mixtures and isinstance(stage, TrainStage):
            _print_mixture(name, stage, mixtures[name])
    shape, device = Shape.of(config.model, vocab_size), "cpu" if config.cluster.device == "cpu" else "cuda"
    print(
        f"\nModel: {count_parameters(shape):,} parameters; {shape.encoder_layers}+{shape.decoder_layers} layers of "
        f"width {shape.width}, vocabulary {vocab_size:,}"
    )
    _print_memory(config, shape, device)
    print(f"\nProducers needed: {producers_needed(shape, config.cluster.workers, device)}")
    print(f"The config is valid. {caveat}".strip())
