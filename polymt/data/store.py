"""A run folder in an object store. The work is done in a local copy, and each commit of it is saved there.

A store cannot rename, so one small object, `index.json`, says which files the folder has. It is written after them.
Until then, a file that it names is never replaced: the new content waits under `.changed/`.
"""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from polymt.core.console import say, warn
from polymt.core.errors import Damaged, PolymtError, redacted
from polymt.core.files import atomic_write, cache_folder, checksum, on_commit, read_json, remove, write_json
from polymt.data.download import file_system, remote_errors

FORMAT, INDEX = 1, "index.json"
SHARDS = "data/corpora/"  # they are read where they lie, and so never fetched
_STATE, _SNAPSHOT = ".store.json", ".snapshot"  # in the local copy
_LOCAL_ONLY = ("slurm/", "wandb/", "data/work/")  # the first holds the site's secrets
_GROWING = ("metrics.jsonl", "tensorboard/")  # every other file is replaced by a rename
_FILES_AT_ONCE = 8

Entries = dict[str, dict[str, Any]]  # by a file's path: its `checksum`, and the `object` that holds it


def _place(url: str) -> tuple[Any, str]:
    if redacted(url) != url or "?" in url:
        raise PolymtError(f"{url} has a login or parameters. Give credentials as the store's own tools take them.")
    if url.startswith(("http://", "https://")):
        raise PolymtError(f"cannot write to {url}: HTTP is only for reading")
    try:
        return file_system(url)
    except (ImportError, ValueError) as error:
        advice = "Install it with: pip install 'polymt[s3]'" if url.startswith("s3") else str(error)
        raise PolymtError(f"{url} needs another of fsspec's packages. {advice}") from None


def _each(work: Callable[[str], object], names: list[str]) -> None:
    with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
        list(threads.map(work, names))


def _objects(files: Entries) -> set[str]:
    return {key for name, entry in files.items() for key in (name, entry["object"])}


def _put(system: Any, path: Path, key: str) -> None:
    if "file" in system.protocol:  # an object store has no folders to make, and shows no half-written object
        with atomic_write(Path(key)) as temporary:
            shutil.copyfile(path, temporary)
    else:
        system.put_file(str(path), key)


def _require_empty(system: Any, root: str, url: str) -> None:
    system.invalidate_cache()
    if system.exists(root) and system.find(root):
        raise PolymtError(f"{url} is not empty, and would be overwritten. Delete it, or name another place.")


def upload_folder(folder: Path, url: str, last: str) -> None:
    """For a folder that other programs read, and that is whole once it has the file `last`."""
    with remote_errors(f"write to {url}"):
        system, root = _place(url)
        names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        for some in ([name for name in names if name != last], [last]):
            _each(lambda name: _put(system, folder / name, f"{root}/{name}"), some)


def require_free_url(url: str) -> None:
    with remote_errors(f"read {url}"):
        _require_empty(*_place(url), url)


class StoredFolder:
    def __init__(self, url: str, folder: Path) -> None:
        self.url, self.folder = url, folder
        self._system, self._root = _place(url)

    @classmethod
    def at(cls, url: str, purpose: str = "run") -> "StoredFolder":
        """Each purpose has its own local copy, so that reading disturbs no run."""
        url = url.rstrip("/")
        return cls(url, cache_folder(f"{purpose}:{url}") / url.rpartition("/")[2])

    @classmethod
    def behind(cls, folder: Path) -> "StoredFolder | None":
        return cls(read_json(folder / _STATE)["url"], folder) if (folder / _STATE).exists() else None

    def _state(self) -> dict[str, Any]:
        """The commit that the local copy goes on from, with a `stamp` for each file that it has."""
        path = self.folder / _STATE
        return read_json(path) if path.exists() else {"url": self.url, "commit": None, "files": {}}

    def _index(self) -> dict[str, Any]:
        try:
            content = self._system.cat_file(f"{self._root}/{INDEX}")
        except FileNotFoundError:
            return {"format": FORMAT, "commit": None, "files": {}}
        with suppress(ValueError, KeyError, TypeError):
            index = json.loads(content)
            if index["format"] > FORMAT:
                raise PolymtError(f"{self.url} has format {index['format']}, and this polymt reads up to {FORMAT}.")
            paths = [PurePosixPath(x) for name, entry in index["files"].items() for x in (name, entry["object"])]
            if not any(path.is_absolute() or ".." in path.parts for path in paths):
                return index
        raise Damaged(f"{self.url}/{INDEX} is damaged, or was not written by polymt")

    def _local_files(self) -> dict[str, list[int]]:
        """Each one's stamp, which changes with its content."""
        stamps = {}
        for parent, folders, files in os.walk(self.folder):
            folders[:] = [name for name in folders if not name.startswith(".")]
            for path in (Path(parent, name) for name in files if not name.startswith(".")):
                if not (name := path.relative_to(self.folder).as_posix()).startswith(_LOCAL_ONLY):
                    with suppress(FileNotFoundError):
                        stamps[name] = [(found := path.stat()).st_size, found.st_mtime_ns]
        return stamps

    def fetch(self, is_wanted: Callable[[str], bool] | None = None) -> None:
        """Makes the local copy the last commit. One that only goes on from that commit is newer, and stays."""
        with remote_errors(f"read {self.url}"):
            index, state = self._index(), self._state()
            if index["commit"] is None and is_wanted:
                raise PolymtError(f"{self.url} has no {INDEX}, so it is no run of polymt's")
            if index["commit"] is None:
                _require_empty(self._system, self._root, self.url)
            if index["commit"] in (state["commit"], state.get("next", "")) and (self.folder / _STATE).exists():
                return
            write_json(self.folder / _STATE, {"url": self.url, "commit": "being fetched", "files": {}})
            files = index["files"]
            for name in self._local_files():
                if name not in files or checksum(self.folder / name) != files[name]["checksum"]:
                    remove(self.folder / name)
            for parent, _, _ in os.walk(self.folder, topdown=False):
                with suppress(OSError):
                    Path(parent).rmdir()
            wanted = [name for name in filter(is_wanted, files) if not name.startswith(SHARDS)]
            if missing := [name for name in wanted if not (self.folder / name).exists()]:
                say(f"Fetching {len(missing):,} files of {self.url}")
            _each(lambda name: self._download(name, files[name]), missing)
            files = {name: files[name] | {"stamp": stamp} for name, stamp in self._local_files().items()}
            write_json(
                self.folder / _STATE, {"url": self.url, "commit": index["commit"], "files": index["files"] | files}
            )

    def _download(self, name: str, entry: dict[str, Any]) -> None:
        with atomic_write(self.folder / name) as temporary:
            self._system.get_file(f"{self._root}/{entry['object']}", str(temporary))
            if checksum(temporary) != entry["checksum"]:
                raise Damaged(f"{self.url}/{name} is damaged: its checksum has changed")

    def snapshot(self) -> dict[str, list[int]]:
        """It sets the changed files aside, so that work can go on while they are saved. Returns all the stamps."""
        stamps, state = self._local_files(), self._state()
        known = state["files"]
        remove(self.folder / _SNAPSHOT)
        for name, stamp in stamps.items():
            if known.get(name, {}).get("stamp") != stamp or "next" in state:  # then the store may have either commit
                (copy := self.folder / _SNAPSHOT / name).parent.mkdir(parents=True, exist_ok=True)
                (shutil.copyfile if name.startswith(_GROWING) else os.link)(self.folder / name, copy)
        return stamps

    def _current(self, state: dict[str, Any]) -> dict[str, Any]:
        """A commit that reached the store, though its answer was lost, is this folder's own too."""
        index = self._index()
        if index["commit"] == state["commit"]:
            return state
        if index["commit"] and index["commit"] == state.get("next"):
            return {"url": self.url, "commit": index["commit"], "files": index["files"]}
        raise PolymtError(f"{self.url} has been changed by another polymt. Run it again to go on from there.")

    def _commit(self, state: dict[str, Any], files: Entries) -> dict[str, Any]:
        commit = uuid.uuid4().hex
        write_json(self.folder / _STATE, self._current(state) | {"next": commit})
        listed = {name: {key: entry[key] for key in ("checksum", "object")} for name, entry in files.items()}
        write_json(
            index := self.folder / _SNAPSHOT / f".{INDEX}", {"format": FORMAT, "commit": commit, "files": listed}
        )
        _put(self._system, index, f"{self._root}/{INDEX}")
        write_json(self.folder / _STATE, state := {"url": self.url, "commit": commit, "files": files})
        return state

    def save(self, stamps: dict[str, list[int]]) -> None:
        """The last snapshot."""
        with remote_errors(f"save to {self.url}", "Nothing is lost: run it again to continue."):
            state = self._current(self._state())
            if state["commit"] is None:  # so that a first save which breaks off is not taken for others' files
                state = self._commit(state, {})
            before, files = state["files"], self._entries(state["files"], stamps)
            changed = [name for name in files if files[name]["checksum"] != before.get(name, {}).get("checksum")]
            if files != before:
                _each(lambda name: self._upload(name, files[name]["object"]), changed)
                self._commit(state, files)
                _each(lambda name: self._upload(name, name), [name for name in changed if name in before])  # for others
                _each(self._delete, sorted(_objects(before) - _objects(files)))
        remove(self.folder / _SNAPSHOT)

    def _entries(self, before: Entries, stamps: dict[str, list[int]]) -> Entries:
        files = {name: entry for name, entry in before.items() if name in stamps or name.startswith(SHARDS)}
        for name in stamps:
            if (copy := self.folder / _SNAPSHOT / name).exists():
                content = checksum(copy)
                if content != files.get(name, {}).get("checksum"):
                    files[name] = {"checksum": content, "object": f".changed/{content}" if name in files else name}
                files[name] = files[name] | {"stamp": stamps[name]}
        return files

    def _upload(self, name: str, key: str) -> None:
        _put(self._system, self.folder / _SNAPSHOT / name, f"{self._root}/{key}")

    def _delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self._system.rm_file(f"{self._root}/{key}")


@contextmanager
def saving_commits(folder: Path) -> Iterator[None]:
    """For the local copy of a store. A save that fails is made up by the next, and only the last must succeed."""
    if (stored := StoredFolder.behind(folder)) is None:
        yield
        return
    saving = Future[None]()
    saving.set_result(None)

    def begin_saving() -> None:
        nonlocal saving
        if saving.done():  # or else the next commit takes this one along
            if error := saving.exception():
                warn(f"{str(error).partition(' Nothing is lost')[0]} The work goes on, and the next save tries again.")
            saving = thread.submit(stored.save, stored.snapshot())

    with ThreadPoolExecutor(1) as thread, on_commit(begin_saving):
        try:
            yield
        finally:
            saving.exception()
            stored.save(stored.snapshot())
