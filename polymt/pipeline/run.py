"""Prepare if needed, then run or resume the stages."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from polymt.cluster.workers import Workers, workers_for
from polymt.config.load import config_from_values, read_config
from polymt.config.schema import Config
from polymt.console import say
from polymt.errors import Diverged, PolymtError, suggest
from polymt.pipeline.data import data_of_run
from polymt.pipeline.folder import RunFolder, checked_config, exclusive
from polymt.pipeline.initial import fitted_copy, starting_model, tokenizer_source
from polymt.pipeline.preview import preview
from polymt.stages import stage_named
from polymt.stages.record import Result
from polymt.stages.seam import StageKind, Start
from polymt.stopping import stop_at_once
from polymt.train.log import MetricsLog
from polymt.train.tensorboard import tensorboard_mirror
from polymt.train.wandb_relay import wandb_mirror

PREPARE = "data"  # what `only` calls the work before the first stage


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


def run_config(config: Config, only: str | None = None, deadline: float = math.inf) -> None:
    if only not in (None, PREPARE, *config.stages):
        raise PolymtError(f"there is no stage '{only}'; {suggest(str(only), [PREPARE, *config.stages])}")
    with stop_at_once(), exclusive(config.run_dir), workers_for(config.cluster) as workers:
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
        start = Start(config, data, data.corpora, model and fitted_copy(model, data.tokenizer, config), deadline)
        first = stage_named(next(iter(config.stages)), config)
        folder.refuse_other_inputs(first, first.inputs(start))  # before the saved config is replaced
        folder.save_config(data.folder)
        if only != PREPARE:
            with wandb_mirror(config, folder.id) as to_wandb, tensorboard_mirror(config) as to_tensorboard:
                _run_stages(folder, start, only, workers, MetricsLog(folder.path, to_wandb, to_tensorboard))


def _run_stage(stage: StageKind, start: Start, workers: Workers, log: MetricsLog) -> Result:
    for corpus in start.corpora if stage.reads_corpora else ():
        corpus.check_shards()
    if start.model:
        start.model.verify()
    return stage.run(start, workers, log)


def _run_stages(folder: RunFolder, start: Start, only: str | None, workers: Workers, log: MetricsLog) -> None:
    for name in folder.config.stages:
        stage = stage_named(name, folder.config)
        record = folder.record(stage, stage.inputs(start))
        own = stage.as_begun(start, record.inputs)
        if record.result is not None:
            say(f"{name}: already finished")
        elif only in (None, name):
            replace(record, diverged=False).write(stage.folder)
            try:
                record = replace(record, result=_run_stage(stage, own, workers, log), diverged=False)
            except Diverged:
                replace(record, diverged=True).write(stage.folder)
                raise
            record.write(stage.folder)
        elif stage.is_needed_later:
            raise PolymtError(f"the stage '{only}' cannot run before '{name}' has finished")
        if name == only:
            return
        start = stage.after(start, record.result or {})
