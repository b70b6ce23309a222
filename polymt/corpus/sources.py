"""Where a recipe's files are on this machine: as named, or downloaded into the cache."""

import hashlib
import os
import shutil
from pathlib import Path

import fsspec

from polymt.config.recipe import Recipe
from polymt.console import say
from polymt.errors import PolymtError
from polymt.files import fingerprint, written_aside


def file_names(recipe: Recipe) -> list[str]:
    sets = [*recipe.corpora, *recipe.valid_sets, *recipe.test]
    return sorted({name for text_set in sets for name in text_set.files.values()})


def _url(recipe: Recipe, name: str) -> str | None:
    if "://" in name:
        return name
    return f"{recipe.root.rstrip('/')}/{name}" if "://" in recipe.root and not Path(name).is_absolute() else None


def local_path(recipe: Recipe, name: str) -> Path:
    url = _url(recipe, name)
    if url is None:
        return Path(recipe.root) / Path(name).expanduser()
    cache = Path(os.environ.get("POLYMT_CACHE") or Path.home() / ".cache" / "polymt")
    return cache / fingerprint(url)[:16] / Path(url.partition("?")[0]).name


def missing_downloads(recipe: Recipe) -> list[str]:
    return [name for name in file_names(recipe) if _url(recipe, name) and not local_path(recipe, name).exists()]


def require_files(recipe: Recipe) -> None:
    for name in file_names(recipe):
        if not _url(recipe, name) and not local_path(recipe, name).is_file():
            raise PolymtError(f"the recipe names {local_path(recipe, name)}, which is not a file")


def verify(recipe: Recipe, name: str, path: Path) -> None:
    if expected := recipe.checksums.get(name):
        with path.open("rb") as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()
        if found != expected.lower():
            raise PolymtError(f"{name} under {recipe.root} has the SHA-256 {found}, and the recipe expects {expected}")


def fetch(recipe: Recipe) -> None:
    for name in missing_downloads(recipe):
        url = _url(recipe, name)
        say(f"Downloading {url}")
        with written_aside(local_path(recipe, name)) as aside, aside.open("wb") as file:
            try:
                with fsspec.open(url, "rb", block_size=0) as remote:
                    shutil.copyfileobj(remote, file)
            except Exception as error:  # each protocol has errors of its own
                raise PolymtError(
                    f"cannot download {url}: {error.__cause__ or error!r}. "
                    "To use files that you already have, set the recipe's `root` to their folder."
                ) from None
            file.flush()
            verify(recipe, name, aside)
