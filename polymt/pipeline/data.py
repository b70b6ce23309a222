"""Getting a run's prepared data."""

from pathlib import Path

from polymt.cluster.workers import Workers
from polymt.config.recipe import Recipe
from polymt.config.schema import Config
from polymt.corpus.manifest import PreparedData
from polymt.corpus.prepare import load_prepared, prepare
from polymt.corpus.report import print_report


def prepared(recipe: Recipe, folder: Path, workers: Workers) -> PreparedData:
    if data := load_prepared(recipe, folder):
        return data
    with workers.for_data() as task_map:
        data = prepare(recipe, folder, task_map)
    print_report(data)
    return data


def data_of_run(config: Config, workers: Workers) -> PreparedData:
    own = config.run_dir / "data"
    if isinstance(config.data, Recipe):
        return prepared(config.data, own, workers)
    data = PreparedData.load(config.data)
    if own.is_symlink() and own.resolve() != config.data.resolve():
        own.unlink()
    if not own.exists():
        own.symlink_to(config.data)
    return data
