"""Prepare the data if needed, plan every stage so that a bad one is found early, and run or resume them."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from polymt.core.config.load import check_values, config_from_values, read_config
from polymt.core.config.recipe import Recipe
from polymt.core.config.schema import Cluster, Config
from polymt.core.console import say
from polymt.core.errors import Diverged, PolymtError, suggest
from polymt.core.files import cache_folder, committed, expanded, remove
from polymt.core.stopping import stop_at_once
from polymt.data.prepare.folder import existing_data, is_complete, prepare
from polymt.data.prepare.report import print_report
from polymt.data.shards.manifest import Corpus, HeldOutSet, PreparedData
from polymt.data.shards.remote import copy_from_store, is_url, open_prepared, upload_prepared
from polymt.data.store import StoredFolder, saving_commits
from polymt.data.text.tokenizer import Tokenizer
from polymt.distributed.workers import Workers, workers_for
from polymt.models.config import ModelConfig
from polymt.models.io.saved import History, SavedModel
from polymt.pipeline.folder import RunFolder, checked_config, exclusive
from polymt.pipeline.initial import fitted_copy, starting_model, tokenizer_source
from polymt.pipeline.stages import stage_named
from polymt.pipeline.stages.base import Mixture, Plan, StageKind, StageResult, StageStart
from polymt.training.logging.metrics import MetricsLog, MetricsRow, tensorboard_mirror
from polymt.training.logging.wandb import wandb_mirror

PREPARE = "data"  # what `only` calls the work before the first stage


def _prepare(recipe: Recipe, folder: Path, workers: Workers, shards_at: str | None = None) -> PreparedData:
    data = existing_data(recipe, folder, shards_at)
    if data is None or not is_complete(recipe, data):
        with workers.for_data() as parallel_map:
            data = prepare(recipe, folder, parallel_map, shards_at)
    print_report(data)
    return data


def prepare_folder(recipe: Recipe, place: str, workers: int) -> None:
    """Data for an object store is prepared in the cache, and then moved there."""
    url = place.rstrip("/") if is_url(place) else None
    folder = cache_folder(url) / "staging" if url else expanded(place).resolve()
    cluster = check_values(Cluster, "prepare", {"workers": workers, "threads": 1, "device": "cpu"})
    with stop_at_once(), exclusive(folder), workers_for(cluster) as worker_group:
        stored = url and copy_from_store(url, folder)
        data = _prepare(recipe, folder, worker_group, url if stored else None)
        if url:
            upload_prepared(data, url)
            remove(folder)


def data_of_run(config: Config, workers: Workers, model: Path | None = None) -> PreparedData:
    if not isinstance(config.data, Recipe):
        return open_prepared(config.data)
    recipe, folder = config.data.adapting(model), config.run_dir / "data"
    stored = StoredFolder.behind(config.run_dir)
    data, shards_at = existing_data(recipe, folder), None
    if stored and data and not all(Path(c.folder, shard.file).exists() for c in data.corpora for shard in c.shards):
        shards_at = f"{stored.url}/data"
    if not (data and is_complete(recipe, data)):
        _prepare(recipe, folder, workers, shards_at)
        if stored and shards_at:
            stored.save(stored.snapshot())
    return PreparedData.load(folder, shards_at)


def preview(
    config: Config,
    model: SavedModel | None,
    tokenizer: Tokenizer | None,  # None if it has yet to be trained
    corpora: Sequence[Corpus],
    languages: Collection[str],
    held_out: dict[str, list[HeldOutSet]],
) -> Mapping[str, Mixture]:
    """Each train stage's mixture. The sizes of synthetic corpora are estimates."""
    model_config, history = (
        (model.config, model.history) if model else (ModelConfig.of(config.model, vocab_size=1), History())
    )
    plan = Plan(tokenizer, languages, list(corpora), held_out, model_config, history)
    stages = [stage_named(name, config) for name in config.stages]
    for stage in stages:
        try:
            plan = stage.plan(plan)
        except PolymtError as error:
            raise PolymtError(f"stages.{stage.name}: {error}") from None
    for stage in stages:
        stage.check_whole_plan(plan)
    return plan.mixtures


def run(
    config: str | PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = (), *, only: str | None = None
) -> Path:
    """Run a config, given as a file or as a dict of the same keys, and return its run folder.

    `overrides` are KEY=VALUE texts. `only` names the one stage to run, or is "data" to prepare and stop.
    """
    if isinstance(config, Mapping):
        checked = checked_config(config_from_values(config, overrides))
    else:
        checked = checked_config(read_config(Path(config), overrides))
    run_config(checked, only)
    return checked.run_dir


def run_config(
    config: Config,
    only: str | None = None,
    deadline: float = math.inf,
    watchers: Sequence[Callable[[MetricsRow], None]] = (),
) -> None:
    if only not in (None, PREPARE, *config.stages):
        raise PolymtError(f"there is no stage '{only}'; {suggest(str(only), [PREPARE, *config.stages])}")
    with (
        stop_at_once(),
        exclusive(config.run_dir),
        saving_commits(config.run_dir),
        workers_for(config.cluster) as workers,
    ):
        folder = RunFolder(config)
        model = starting_model(config)
        data = data_of_run(config, workers, tokenizer_source(config, model))
        preview(
            config,
            model,
            data.tokenizer,
            data.corpora,
            data.tokenizer.languages,
            {"valid": data.valid, "test": data.test},
        )
        start = StageStart(config, data, data.corpora, model and fitted_copy(model, data.tokenizer, config), deadline)
        first = stage_named(next(iter(config.stages)), config)
        folder.refuse_other_inputs(first, first.inputs(start))  # before the saved config is replaced
        folder.save_config(data.folder)
        committed()
        if only != PREPARE:
            with wandb_mirror(config, folder.id) as to_wandb, tensorboard_mirror(config) as to_tensorboard:
                _run_stages(folder, start, only, workers, MetricsLog(folder.path, to_wandb, to_tensorboard, *watchers))


def _run_stage(stage: StageKind, start: StageStart, workers: Workers, log: MetricsLog) -> StageResult:
    if stage.reads_corpora:
        for corpus in start.corpora:
            corpus.check_shards()
    if start.model:
        start.model.verify()
    return stage.run(start, workers, log)


def _run_stages(folder: RunFolder, start: StageStart, only: str | None, workers: Workers, log: MetricsLog) -> None:
    for name in folder.config.stages:
        stage = stage_named(name, folder.config)
        record = folder.record(stage, stage.inputs(start))
        as_begun = stage.as_begun(start, record.inputs)
        if record.result is not None:
            say(f"{name}: already finished")
        elif only in (None, name):
            replace(record, diverged=False).write(stage.folder)
            try:
                record = replace(record, result=_run_stage(stage, as_begun, workers, log), diverged=False)
            except Diverged:
                replace(record, diverged=True).write(stage.folder)
                raise
            record.write(stage.folder)
            committed()
        elif stage.is_needed_later:
            raise PolymtError(f"the stage '{only}' cannot run before '{name}' has finished")
        if name == only:
            return
        start = stage.after(start, record.result or {})
