"""Getting a run's prepared data."""

from pathlib import Path

from polymt.cluster.workers import Workers, workers_for
from polymt.config.recipe import Recipe
from polymt.config.schema import Cluster, Config
from polymt.corpus.manifest import PreparedData
from polymt.corpus.prepare import load_prepared, prepare
from polymt.corpus.report import print_report
from polymt.pipeline.folder import exclusive
from polymt.stopping import stop_at_once


def _prepare(recipe: Recipe, folder: Path, workers: Workers) -> PreparedData:
    with workers.for_data() as task_map:
        data = prepare(recipe, folder, task_map)
    print_report(data)
    return data


def prepare_folder(recipe: Recipe, folder: Path, workers: int) -> None:
    with stop_at_once(), exclusive(folder), workers_for(Cluster(workers=workers, threads=1, device="cpu")) as team:
        if data := load_prepared(recipe, folder):
            print_report(data)
        else:
            _prepare(recipe, folder, team)


def data_of_run(config: Config, workers: Workers) -> PreparedData:
    if not isinstance(config.data, Recipe):
        return PreparedData.load(config.data)
    return load_prepared(config.data, config.run_dir / "data") or _prepare(
        config.data, config.run_dir / "data", workers
    )
