"""Getting a run's prepared data."""

from pathlib import Path

from polymt.cluster.workers import Workers, workers_for
from polymt.config.load import check_values
from polymt.config.recipe import Recipe
from polymt.config.schema import Cluster, Config
from polymt.corpus.download import cache_folder
from polymt.corpus.manifest import PreparedData
from polymt.corpus.prepare import existing_data, is_complete, prepare
from polymt.corpus.report import print_report
from polymt.corpus.store import copy_from_store, is_url, open_prepared, upload
from polymt.files import expanded, remove
from polymt.pipeline.folder import exclusive
from polymt.stopping import stop_at_once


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
    with stop_at_once(), exclusive(folder), workers_for(cluster) as team:
        stored = url and copy_from_store(url, folder)
        data = _prepare(recipe, folder, team, url if stored else None)
        if url:
            upload(data, url)
            remove(folder)


def data_of_run(config: Config, workers: Workers, model: Path | None = None) -> PreparedData:
    if not isinstance(config.data, Recipe):
        return open_prepared(config.data)
    recipe, folder = config.data.adapting(model), config.run_dir / "data"
    data = existing_data(recipe, folder)
    return data if data and is_complete(recipe, data) else _prepare(recipe, folder, workers)
