"""What a config would do, shown before it is run."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from rich.filesize import decimal

from polymt.cluster.workers import usable_cores
from polymt.config.model import PRESETS
from polymt.config.recipe import Recipe
from polymt.config.schema import Cluster, Config
from polymt.config.stages import TrainStage
from polymt.console import print_table, warn
from polymt.convert.families import require_transformer
from polymt.corpus.estimate import can_be_sampled, corpus_sizes, estimated_corpus, preparing_cost
from polymt.corpus.manifest import HeldOutSet
from polymt.corpus.prepare import existing_data, is_complete
from polymt.corpus.sources import missing_downloads, require_local_files
from polymt.corpus.store import find_tokenizer, open_prepared
from polymt.corpus.vocabulary import check_given_tokenizer
from polymt.devices import gpu_memory, pick_device
from polymt.errors import PolymtError
from polymt.model.shape import Shape
from polymt.model.weights import count_parameters
from polymt.pipeline.folder import refuse_changes
from polymt.pipeline.initial import check_tokenizer, models_to_download, starting_model, tokenizer_source
from polymt.pipeline.preview import preview
from polymt.planning.duration import H100_FLOPS, USED_ON_GPUS, flops_here, training_seconds
from polymt.planning.memory import MICRO_BATCH_ON_CPUS, memory_per_worker, producers_needed, split_for
from polymt.stages.seam import Mixture
from polymt.stream.mixture import Stream

_LEAST_TOKENS_PER_PIECE, _USUAL_TOKENS_PER_PIECE, _VOCABULARY_FOR_ANY_TEXT = 30, 100, 1000
_MOST_PARAMETERS_PER_TOKEN = 15
_UNITS = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}


@dataclass(frozen=True)
class Outlook:
    mixtures: Mapping[str, Mixture]  # empty where the corpora's sizes are not known
    shape: Shape
    remarks: tuple[str, ...] = ()


def outlook_of(config: Config) -> Outlook:
    """Check every stage against the data, or against a guess at it."""
    model, recipe = starting_model(config), config.data
    if isinstance(recipe, Recipe):
        recipe = recipe.adapting(tokenizer_source(config, model))
    data = existing_data(recipe, config.run_dir / "data") if isinstance(recipe, Recipe) else open_prepared(recipe)

    def shape_with(vocab_size: int) -> Shape:
        return replace(model.shape, vocab_size=vocab_size) if model else Shape.of(config.model, vocab_size)

    if data and (not isinstance(recipe, Recipe) or is_complete(recipe, data)):
        if model:
            check_tokenizer(data.tokenizer, model, config)
        held_out = {"valid": data.valid, "test": data.test}
        mixtures = preview(config, model, data.tokenizer, data.corpora, data.tokenizer.languages, held_out)
        return Outlook(mixtures, shape_with(len(data.tokenizer)))
    assert isinstance(recipe, Recipe)
    require_local_files(recipe.every_set)
    check_given_tokenizer(recipe)
    corpora, sizes = recipe.sets["corpora"], corpus_sizes(recipe)
    sets = recipe.sets | ({"valid": corpora} if recipe.holdout else {})
    held_out = {split: [HeldOutSet(Path(s.name), s.languages) for s in sets[split]] for split in ("valid", "test")}
    given = (place := recipe.tokenizer.path or recipe.tokenizer.adapt) and find_tokenizer(place)
    languages = {*recipe.languages, *(given.languages if given and not recipe.tokenizer.trim else ())}
    mixtures = preview(config, model, given or None, list(map(estimated_corpus, corpora, sizes)), languages, held_out)
    shape = shape_with(len(given) if given else recipe.tokenizer.vocab_size)
    caveats = ("The vocabulary is counted before trimming, which preparing does.",) * recipe.tokenizer.trim
    if missing_downloads(recipe):
        return Outlook({}, shape, (*caveats, "Run `polymt fetch` to see the mixture, and what preparing takes."))

    cores = config.cluster.workers * (config.cluster.threads or 1)
    cost = preparing_cost(corpora, sizes, shape.vocab_size, cores)
    remark = (
        f"Preparing, estimated: {decimal(round(cost.text_bytes))} of text become {decimal(round(cost.shard_bytes))} "
        f"in {cost.files:,} files. It needs {decimal(round(cost.peak_bytes))} and {cost.peak_files:,} files at its "
        f"peak, and {cost.seconds / 3600:.2f} hours on {cores} core{'s' * (cores > 1)}, tokenizer training aside."
    )
    for corpus, size in zip(corpora, sizes, strict=True):
        if recipe.holdout and can_be_sampled(corpus) and 2 * recipe.holdout > size.lines:
            warn(f"'{corpus.name}' has about {size.lines:,.0f} lines, and preparing refuses to hold out over half")
    if all(map(can_be_sampled, corpora)):
        return Outlook(mixtures, shape, (*caveats, remark, "The mixture is estimated, until the data is prepared."))
    return Outlook({}, shape, (*caveats, remark, "The mixture of text in archives is known once it is prepared."))


def _print_languages(recipe: Recipe) -> None:
    written: dict[str, dict[str, None]] = {}
    for text_set in recipe.every_set:
        for column in text_set.columns:
            written.setdefault(column.language, {})[column.written] = None
    names = [
        language + ("" if list(codes) == [language] else f" (written {', '.join(codes)})")
        for language, codes in sorted(written.items())
    ]
    print(f"Languages: {', '.join(names)}")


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
    stages, gpu_bytes, rows = config.train_stages.values(), gpu_memory(pick_device()) if device == "cuda" else None, []
    for layout in _layouts(config.cluster, shape):
        each = [memory_per_worker(shape, s, layout, split_for(shape, s, layout, gpu_bytes), device) for s in stages]
        memory = max(each, key=lambda memory: memory.total)
        name = _layout_name(layout) + (" (this config)" if _layout_name(layout) == _layout_name(config.cluster) else "")
        parts = (memory.state, memory.activations, memory.workspace, memory.total)
        rows.append([name, str(layout.workers), *(f"{part / 2**30:.2f}" for part in parts)])
    title = f"Calculated memory per {'GPU' if device == 'cuda' else 'CPU worker'}, in GiB"
    print_table(title, ["layout", "workers", "state", "activations", "workspace", "total"], rows)
    if device == "cuda" and not gpu_bytes and any(stage.micro_batch_tokens == "auto" for stage in stages):
        print(f"That is for micro-batches of {MICRO_BATCH_ON_CPUS:,} tokens. A GPU with more room gets larger ones.")


def _warn_of_size(config: Config, outlook: Outlook, shape: Shape) -> None:
    """A pretrained model brings what it needs to know."""
    real = [s for mixture in outlook.mixtures.values() for s in mixture.streams if s.corpus.kind != "synthetic"]
    tokens = sum({(stream.corpus.name, stream.target): stream.tokens for stream in real}.values())
    if config.model.init or not tokens:
        return
    if shape.vocab_size > max(tokens / _LEAST_TOKENS_PER_PIECE, _VOCABULARY_FOR_ANY_TEXT):
        fitting = max(float(f"{tokens / _USUAL_TOKENS_PER_PIECE:.1g}"), _VOCABULARY_FOR_ANY_TEXT)
        warn(
            f"a vocabulary of {shape.vocab_size:,} is far too large for about {tokens:,} tokens of text: most pieces "
            f"are too rare to learn. Try a tokenizer.vocab_size of {fitting:.0f}."
        )
    if (parameters := count_parameters(shape)) > _MOST_PARAMETERS_PER_TOKEN * tokens:
        smaller = ", or model.preset=tiny" * (shape.width > PRESETS["tiny"][2])
        warn(
            f"a model of {parameters:,} parameters is far too large for about {tokens:,} tokens of text, and will "
            f"learn them by heart. Try a pretrained `model.init`, or more data{smaller}."
        )


def _print_duration(config: Config, outlook: Outlook, shape: Shape) -> None:
    stages = [mixture.stage for mixture in outlook.mixtures.values()] or list(config.train_stages.values())
    if any(stage.epochs for stage in stages):
        return  # the data's size is not known yet
    cluster, here = config.cluster, pick_device("cpu" if config.cluster.device == "cpu" else "auto")
    on_gpus = (
        here.type == "cuda"
        or cluster.device == "cuda"
        or (cluster.device == "auto" and cluster.workers > usable_cores())
    )
    if here.type == "cuda":
        flops, place = cluster.workers * flops_here(here), f"{cluster.workers} of this machine's GPU"
    elif on_gpus:
        flops, place = cluster.workers * H100_FLOPS, f"{cluster.workers} H100{'s' * (cluster.workers > 1)}"
    else:
        threads = cluster.workers * cluster.threads if cluster.threads else max(usable_cores(), cluster.workers)
        flops, place = flops_here(here) * threads / torch.get_num_threads(), f"{threads} of this machine's cores"
    seconds = sum(training_seconds(shape, stage, flops, on_gpus) for stage in stages)
    amount, unit = next((seconds / size, unit) for unit, size in _UNITS.items() if seconds >= 2 * size or size == 1)
    print(f"\nTime: roughly {amount:,.0f} {unit} of training on {place}, apart from validating and translating.")
    if on_gpus:
        print(f"That is an estimate, at {USED_ON_GPUS:.0%} of the peak: polymt's speed on a GPU has not been measured.")


def check(config: Config) -> None:
    refuse_changes(config)
    if missing := models_to_download(config):
        print(f"The keys are valid. {missing[0]} is no folder here, so it is taken for a Hugging Face model.")
        print("To check the rest, download it with `polymt fetch`.")
        return
    outlook = outlook_of(config)
    if isinstance(config.data, Recipe):
        _print_languages(config.data)
    for name, mixture in outlook.mixtures.items():
        _print_mixture(name, *mixture)
    tasks = [task for stage in config.train_stages.values() for task in stage.tasks]
    shape, device = outlook.shape.for_tasks(tasks, config.model), "cpu" if config.cluster.device == "cpu" else "cuda"
    print(
        f"\nModel: {count_parameters(shape):,} parameters; {shape.encoder_layers}+{shape.decoder_layers} layers of "
        f"width {shape.width}, vocabulary {shape.vocab_size:,}"
    )
    try:
        require_transformer(shape)
    except PolymtError as limit:
        print(f"Note: {limit}.")
    if config.train_stages:
        _print_memory(config, shape, device)
        _print_duration(config, outlook, shape)
        _warn_of_size(config, outlook, shape)
    print(f"\nProducers needed: {producers_needed(shape, config.cluster.workers, device)}")
    print(*outlook.remarks, "The config is valid.", sep="\n")
