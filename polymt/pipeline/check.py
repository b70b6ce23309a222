"""What a config would do, and what the model will see for each task, shown before it is run."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from rich.filesize import decimal

from polymt.convert.families import require_transformer
from polymt.core.config.model import PRESETS
from polymt.core.config.recipe import Recipe
from polymt.core.config.schema import Cluster, Config
from polymt.core.config.stages import TrainStage
from polymt.core.console import print_table, warn
from polymt.core.devices import gpu_memory, pick_device
from polymt.core.errors import PolymtError
from polymt.core.seeds import generator
from polymt.data.batch import NO_LABEL, Batch, BatchPartitioner
from polymt.data.download import missing_downloads, require_local_files
from polymt.data.loader.sampler import Stream
from polymt.data.loader.windows import Windows
from polymt.data.prepare.estimate import can_be_sampled, corpus_sizes, estimated_corpus, preparing_cost
from polymt.data.prepare.folder import check_given_tokenizer, existing_data, is_complete
from polymt.data.shards.manifest import HeldOutSet
from polymt.data.shards.remote import find_tokenizer, open_prepared
from polymt.data.text.pieces import EOS, PAD
from polymt.data.text.tokenizer import Tokenizer
from polymt.distributed.workers import usable_cores, workers_for
from polymt.models.config import ModelConfig
from polymt.models.weights import count_parameters
from polymt.pipeline.folder import exclusive, refuse_changes
from polymt.pipeline.initial import check_tokenizer, models_to_download, starting_model, tokenizer_source
from polymt.pipeline.run import data_of_run, preview
from polymt.pipeline.stages.base import Mixture, StageStart
from polymt.pipeline.stages.train import train_job
from polymt.training.planning import (
    H100_FLOPS,
    MICRO_BATCH_ON_CPUS,
    USED_ON_GPUS,
    flops_here,
    memory_per_worker,
    partitioner_for,
    producers_needed,
    training_seconds,
)

_LEAST_TOKENS_PER_PIECE, _USUAL_TOKENS_PER_PIECE, _VOCABULARY_FOR_ANY_TEXT = 30, 100, 1000
_MOST_PARAMETERS_PER_TOKEN = 15
_UNITS = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}

_MASKED_ROW = NO_LABEL - 1  # no id either


@dataclass(frozen=True)
class Outlook:
    mixtures: Mapping[str, Mixture]  # empty where the corpora's sizes are not known
    model_config: ModelConfig
    remarks: tuple[str, ...] = ()


def outlook_of(config: Config) -> Outlook:
    """Check every stage against the data, or against a guess at it."""
    model, recipe = starting_model(config), config.data
    if isinstance(recipe, Recipe):
        recipe = recipe.adapting(tokenizer_source(config, model))
    data = existing_data(recipe, config.run_dir / "data") if isinstance(recipe, Recipe) else open_prepared(recipe)

    def config_with(vocab_size: int) -> ModelConfig:
        return replace(model.config, vocab_size=vocab_size) if model else ModelConfig.of(config.model, vocab_size)

    if data and (not isinstance(recipe, Recipe) or is_complete(recipe, data)):
        if model:
            check_tokenizer(data.tokenizer, model, config)
        held_out = {"valid": data.valid, "test": data.test}
        mixtures = preview(config, model, data.tokenizer, data.corpora, data.tokenizer.languages, held_out)
        return Outlook(mixtures, config_with(len(data.tokenizer)))
    assert isinstance(recipe, Recipe)
    require_local_files(recipe.every_set)
    check_given_tokenizer(recipe)
    corpora, sizes = recipe.sets["corpora"], corpus_sizes(recipe)
    sets = recipe.sets | ({"valid": corpora} if recipe.holdout else {})
    held_out = {split: [HeldOutSet(Path(s.name), s.languages) for s in sets[split]] for split in ("valid", "test")}
    given = (place := recipe.tokenizer.path or recipe.tokenizer.adapt) and find_tokenizer(place)
    languages = {*recipe.languages, *(given.languages if given and not recipe.tokenizer.trim else ())}
    mixtures = preview(config, model, given or None, list(map(estimated_corpus, corpora, sizes)), languages, held_out)
    model_config = config_with(len(given) if given else recipe.tokenizer.vocab_size)
    caveats = ("The vocabulary is counted before trimming, which preparing does.",) if recipe.tokenizer.trim else ()
    if missing_downloads(recipe):
        return Outlook({}, model_config, (*caveats, "Run `polymt fetch` to see the mixture, and what preparing takes."))

    cores = config.cluster.workers * (config.cluster.threads or 1)
    cost = preparing_cost(corpora, sizes, model_config.vocab_size, cores)
    remark = (
        f"Preparing, estimated: {decimal(round(cost.text_bytes))} of text become {decimal(round(cost.shard_bytes))} "
        f"in {cost.files:,} files. It needs {decimal(round(cost.peak_bytes))} and {cost.peak_files:,} files at its "
        f"peak, and {cost.seconds / 3600:.2f} hours on {cores} core{'s' if cores > 1 else ''}, tokenizer aside."
    )
    for corpus, size in zip(corpora, sizes, strict=True):
        if recipe.holdout and can_be_sampled(corpus) and 2 * recipe.holdout > size.lines:
            warn(f"'{corpus.name}' has about {size.lines:,.0f} lines, and preparing refuses to hold out over half")
    if all(map(can_be_sampled, corpora)):
        return Outlook(
            mixtures, model_config, (*caveats, remark, "The mixture is estimated, until the data is prepared.")
        )
    return Outlook(
        {}, model_config, (*caveats, remark, "The mixture of text in archives is known once it is prepared.")
    )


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


def _layouts(configured: Cluster, model_config: ModelConfig) -> list[Cluster]:
    workers = configured.workers if configured.workers > 1 else 8
    layers = model_config.encoder_layers + model_config.decoder_layers
    depths = sorted({2, 4, configured.pipeline_stages} - {1})
    return [
        Cluster(),
        *(Cluster(workers=workers, zero=zero) for zero in range(4)),
        *(Cluster(workers=workers, zero=1, pipeline_stages=n) for n in depths if workers % n == 0 and n <= layers),
    ]


def _layout_name(cluster: Cluster) -> str:
    if cluster.workers == 1:
        return "one process"
    return f"{cluster.pipeline_stages} pipeline stages" if cluster.pipeline_stages > 1 else f"ZeRO-{cluster.zero}"


def _print_memory(config: Config, model_config: ModelConfig, device: str) -> None:
    stages, gpu_bytes, rows = config.train_stages.values(), gpu_memory(pick_device()) if device == "cuda" else None, []
    for layout in _layouts(config.cluster, model_config):
        layouts = [
            memory_per_worker(model_config, s, layout, partitioner_for(model_config, s, layout, gpu_bytes), device)
            for s in stages
        ]
        memory = max(layouts, key=lambda memory: memory.total)
        name = _layout_name(layout) + (" (this config)" if _layout_name(layout) == _layout_name(config.cluster) else "")
        parts = (memory.state, memory.activations, memory.workspace, memory.total)
        rows.append([name, str(layout.workers), *(f"{part / 2**30:.2f}" for part in parts)])
    title = f"Calculated memory per {'GPU' if device == 'cuda' else 'CPU worker'}, in GiB"
    print_table(title, ["layout", "workers", "state", "activations", "workspace", "total"], rows)
    if device == "cuda" and not gpu_bytes and any(stage.micro_batch_tokens == "auto" for stage in stages):
        print(f"That is for micro-batches of {MICRO_BATCH_ON_CPUS:,} tokens. A GPU with more room gets larger ones.")


def _warn_of_size(config: Config, outlook: Outlook, model_config: ModelConfig) -> None:
    """A pretrained model brings what it needs to know."""
    real = [s for mixture in outlook.mixtures.values() for s in mixture.streams if s.corpus.kind != "synthetic"]
    tokens = sum({(stream.corpus.name, stream.target): stream.tokens for stream in real}.values())
    if config.model.init or not tokens:
        return
    if model_config.vocab_size > max(tokens / _LEAST_TOKENS_PER_PIECE, _VOCABULARY_FOR_ANY_TEXT):
        fitting = max(float(f"{tokens / _USUAL_TOKENS_PER_PIECE:.1g}"), _VOCABULARY_FOR_ANY_TEXT)
        warn(
            f"a vocabulary of {model_config.vocab_size:,} is far too large for about {tokens:,} tokens of text: "
            f"most pieces are too rare to learn. Try a tokenizer.vocab_size of {fitting:.0f}."
        )
    if (parameters := count_parameters(model_config)) > _MOST_PARAMETERS_PER_TOKEN * tokens:
        smaller = ", or model.preset=tiny" if model_config.width > PRESETS["tiny"][2] else ""
        warn(
            f"a model of {parameters:,} parameters is far too large for about {tokens:,} tokens of text, and will "
            f"learn them by heart. Try a pretrained `model.init`, or more data{smaller}."
        )


def _print_duration(config: Config, outlook: Outlook, model_config: ModelConfig) -> None:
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
        flops, place = cluster.workers * H100_FLOPS, f"{cluster.workers} H100{'s' if cluster.workers > 1 else ''}"
    else:
        threads = cluster.workers * cluster.threads if cluster.threads else max(usable_cores(), cluster.workers)
        flops, place = flops_here(here) * threads / torch.get_num_threads(), f"{threads} of this machine's cores"
    seconds = sum(training_seconds(model_config, stage, flops, on_gpus) for stage in stages)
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
    model_config = outlook.model_config.for_tasks(tasks, config.model)
    device = "cpu" if config.cluster.device == "cpu" else "cuda"
    print(
        f"\nModel: {count_parameters(model_config):,} parameters; "
        f"{model_config.encoder_layers}+{model_config.decoder_layers} layers of "
        f"width {model_config.width}, vocabulary {model_config.vocab_size:,}"
    )
    try:
        require_transformer(model_config)
    except PolymtError as limit:
        print(f"Note: {limit}.")
    if config.train_stages:
        _print_memory(config, model_config, device)
        _print_duration(config, outlook, model_config)
        _warn_of_size(config, outlook, model_config)
    print(f"\nProducers needed: {producers_needed(model_config, config.cluster.workers, device)}")
    print(*outlook.remarks, "The config is valid.", sep="\n")


def _readable(ids: list[int], tokenizer: Tokenizer) -> str:
    """A run of positions that predict nothing shows as `·`."""
    kinds = dict.fromkeys([EOS, *tokenizer.never_generated], "special")
    kinds |= {NO_LABEL: "none", PAD: "rows", _MASKED_ROW: "hidden"}
    parts = []
    for kind, run in groupby(ids, key=lambda id_: kinds.get(id_, "text")):
        if kind == "text":
            parts.append(tokenizer.decode(list(run)))
        elif kind in ("rows", "hidden"):
            parts.append(f"[{len(list(run))} {kind}]")
        else:
            parts += ["·"] if kind == "none" else [tokenizer.pieces()[id_] for id_ in run]
    return " ".join(parts)


def _sides(example: Batch, model_config: ModelConfig) -> Iterator[tuple[str, list[int]]]:
    example = example.prompted() if model_config.is_prompted else example
    source, attachment = example.source.tokens.copy(), None if example.attachments is None else example.attachments[0]
    if attachment and attachment.is_masked is not None:
        source[np.flatnonzero(source == PAD)[attachment.is_masked]] = _MASKED_ROW
    if model_config.encoder_layers:
        yield "input", source.tolist()
    if attachment and attachment.labels is not None:
        yield "target", attachment.labels.tolist()
        return
    if example.masked_labels and len(example.masked_labels.tokens):
        yield "target", example.masked_labels.tokens.tolist()
        return
    decoder_prefix = example.decoder_input.tokens[: 1 + sum(example.labels.tokens == NO_LABEL)]
    yield "prefix" if model_config.encoder_layers else "input", decoder_prefix.tolist()
    yield "target", [id_ for id_ in example.labels.tokens.tolist() if id_ != NO_LABEL]


def print_examples(config: Config, count: int) -> None:
    """It prepares the data, as `run` would. Synthetic corpora do not exist yet."""
    model = starting_model(config)
    with exclusive(config.run_dir), workers_for(config.cluster) as workers:
        data = data_of_run(config, workers, tokenizer_source(config, model))
    for name, stage in config.train_stages.items():
        try:
            job = train_job(name, stage, StageStart(config, data, data.corpora, model))
        except PolymtError:
            print(f"\n{name}: no examples, until the stages before it have run")
            continue
        windows, rng, streams = Windows(job.plan, BatchPartitioner()), generator(config.seed), job.plan.streams
        for task in stage.tasks:
            print(f"\n{name}: {task}")
            of_task = [index for index, stream in enumerate(streams) if stream.task == task]
            for number in range(count):
                index, start = of_task[number % len(of_task)], number // len(of_task)
                while not len(batch := windows.examples(index, start, start + 1, rng)):
                    start += 1  # that one was too long
                for place, (side, ids) in enumerate(
                    _sides(batch.take(rng.integers(len(batch), size=1)), job.model_config)
                ):
                    print(f"  {streams[index].label if not place else '':8}{side:8}{_readable(ids, data.tokenizer)}")
