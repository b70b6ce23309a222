"""Prepared data on an object store. Shards are read where they are; the small files are copied into the cache."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from polymt.core.console import progress
from polymt.core.errors import PolymtError
from polymt.core.files import cache_folder, fingerprint, write_bytes
from polymt.data.download import file_system, remote_errors
from polymt.data.shards.manifest import MANIFEST, PreparedData
from polymt.data.text.tokenizer import TARGET_FILE, TEMPLATE_FILE, Tokenizer


def is_url(place: str) -> bool:
    return "://" in place


def _small_files(data: PreparedData) -> Iterator[Path]:
    """The template comes first, because it names the tokenizer's other file."""
    yield (template := data.folder / "tokenizer" / TEMPLATE_FILE)
    yield template.with_name(json.loads(template.read_bytes())["file"])
    if json.loads(template.read_bytes()).get("target_side"):
        yield template.with_name(TARGET_FILE)
    yield from (path for held_out in data.valid + data.test for path in held_out.files)


def _optional_files(data: PreparedData) -> list[Path]:
    return [held_out.numbers_path for held_out in data.valid + data.test]


def copy_from_store(url: str, folder: Path | None = None) -> PreparedData | None:
    """None if nothing has been prepared there."""
    with remote_errors(f"read {url}"):
        system, root = file_system(url)
        try:
            manifest = system.cat_file(f"{root}/{MANIFEST}")
        except FileNotFoundError:
            return None
        folder = folder or cache_folder(url) / fingerprint(json.loads(manifest))[:16]
        write_bytes(folder / MANIFEST, manifest)
        data = PreparedData.load(folder, url)
        for path in _small_files(data):
            if not path.resolve().is_relative_to(folder.resolve()):
                raise PolymtError(f"{url}/{MANIFEST} names a file outside its folder")
            if not path.exists():
                write_bytes(path, system.cat_file(f"{root}/{path.relative_to(folder)}"))
        for path in _optional_files(data):
            with suppress(FileNotFoundError):
                write_bytes(path, system.cat_file(f"{root}/{path.relative_to(folder)}"))
    return data


def open_prepared(place: str) -> PreparedData:
    if not is_url(place):
        return PreparedData.load(Path(place))
    if data := copy_from_store(place.rstrip("/")):
        return data
    raise PolymtError(f"{place} has no {MANIFEST}, or cannot be reached. `polymt prepare` makes one.")


def find_tokenizer(place: str) -> Tokenizer:
    """In its own folder, a prepared folder, a model's folder or a run folder."""
    path = open_prepared(place).folder if is_url(place) else Path(place)
    for folder in (path, path / "tokenizer", path / "data" / "tokenizer"):
        if (folder / TEMPLATE_FILE).is_file():
            return Tokenizer(folder)
    raise PolymtError(f"{place} holds no tokenizer of polymt's. Name a prepared folder, a run or a model.")


def upload_prepared(data: PreparedData, url: str) -> None:
    """The manifest goes last, so that readers see all of the new data or none."""
    paths = [*sorted((data.folder / "corpora").glob("*/*")), *_small_files(data)]
    paths += [*filter(Path.exists, _optional_files(data)), data.folder / MANIFEST]
    with remote_errors(f"write to {url}", "Run it again to continue."), progress("uploading", len(paths)) as advance:
        system, root = file_system(url)
        for path in paths:
            receipt = data.folder / "uploaded" / fingerprint([str(path), path.stat().st_mtime_ns])
            if not receipt.exists():
                system.makedirs(f"{root}/{path.parent.relative_to(data.folder)}".removesuffix("/."), exist_ok=True)
                system.put_file(str(path), f"{root}/{path.relative_to(data.folder)}")
                write_bytes(receipt, b"")
            advance()
