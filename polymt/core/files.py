"""Atomic writes, so that a killed command leaves nothing half done; and where things are in a run folder."""

import json
import os
import shutil
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import regex
import xxhash

from polymt.core.errors import Damaged, PolymtError

_ASIDE = ".partial-"
_commit_listener: ContextVar[Callable[[], None] | None] = ContextVar("commit_listener", default=None)

RUN_FORMAT = 1
CONFIG, MIXTURE = "config.yaml", "mixture.json"
RUN_RECORD, STAGE_RECORD = "run.json", "stage.json"
TRAIN_RECORD = "train.json"  # in a run folder that `polymt train` made
EVALUATION_RECORD = "evaluation.json"  # in the folder of an evaluation outside any run
INITIAL_MODEL = "initial.model"  # no stage can have a dot in its name


def expanded(path: str) -> Path:
    """A path as a user wrote it, with `~` and `~name` for home folders."""
    if "\0" in path:
        raise PolymtError(f"{path!r} is no path: it has a NUL")
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise PolymtError(
            f"{path}: there is no user with that home folder. For a name with ~, write ./{path}"
        ) from None


def remove(path: Path) -> None:
    """Delete a file or folder. A folder is renamed first, so that a kill cannot leave part of it under its name."""
    if path.is_dir():
        shutil.rmtree(path.rename(_aside_name(path)), ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _aside_name(path: Path) -> Path:
    return path.with_name(f"{_ASIDE}{uuid.uuid4().hex[:12]}")


def cache_folder(name: str) -> Path:
    """A folder of the user's cache for whatever has this name, such as a URL."""
    return Path(os.environ.get("POLYMT_CACHE") or Path.home() / ".cache" / "polymt") / fingerprint(name)[:16]


def make_folder(folder: Path) -> list[Path]:
    """Returns the folders that are new, the innermost first."""
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    for path in new:
        if regex.fullmatch(r"[a-z][a-z\d+]+:", path.name):  # what a path makes of s3://
            raise PolymtError(
                f"cannot write to {path.name}//{folder.relative_to(path)}: name a local folder, not a URL"
            )
    folder.mkdir(parents=True, exist_ok=True)
    return new


@contextmanager
def folder_made(folder: Path) -> Iterator[None]:
    """If the block fails, those of its folders that are new and still empty go again."""
    new = make_folder(folder)
    try:
        yield
    except BaseException:
        for path in new:
            remove_if_empty(path)
        raise


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a free name beside `path`. The file or folder made under it becomes `path` if the block succeeds."""
    temporary = _aside_name(path)
    with folder_made(path.parent):
        try:
            yield temporary
            if temporary.is_dir():
                remove(path)
            temporary.replace(path)
        except OSError as error:
            if error.errno and (
                not error.filename or error.filename == str(temporary)
            ):  # a failed write() names no file
                error.filename = str(path)
            raise
        finally:
            remove(temporary)


@contextmanager
def on_commit(listener: Callable[[], None]) -> Iterator[None]:
    token = _commit_listener.set(listener)
    try:
        yield
    finally:
        _commit_listener.reset(token)


def committed() -> None:
    """Says that a run's folder now holds more work from which it could continue."""
    if listener := _commit_listener.get():
        listener()


def sweep(folder: Path) -> None:
    """Delete what killed commands left aside. The caller must be the folder's only writer."""
    for leftover in list(folder.rglob(f"{_ASIDE}*")):
        remove(leftover)


def flush_to_disk(path: Path) -> None:
    """Without this, a node that loses power can keep a rename and lose the bytes."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


def write_bytes(path: Path, content: bytes, is_private: bool = False) -> None:
    with atomic_write(path) as temporary:
        temporary.touch(0o600 if is_private else 0o666)
        temporary.write_bytes(content)
        flush_to_disk(temporary)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    write_bytes(path, "".join(f"{line}\n" for line in lines).encode())


def write_json(path: Path, content: Any, is_private: bool = False) -> None:
    write_bytes(path, f"{json.dumps(content, indent=1, ensure_ascii=False)}\n".encode(), is_private)


def read_json(path: Path) -> Any:
    """Of a file that polymt wrote."""
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        raise Damaged(f"{path} is damaged, or cut short") from None


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """Read a JSON object of polymt's own, whose `format` must be `version` or older."""
    try:
        content = json.loads(path.read_bytes())
        found = int(content["format"])
    except (ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{path} is damaged, or was not written by polymt") from error
    if found > version:
        raise PolymtError(f"{path} has format {found}, and this polymt reads up to {version}. Upgrade polymt.")
    return content


def checksum(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()


def fingerprint(content: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


def require_writable(outputs: Sequence[Path], inputs: Iterable[Path], overwrite: bool, advice: str = "") -> None:
    """An input is never overwritten, and another file that has something in it only if the user says so."""
    read = {path.resolve() for path in inputs}
    for path, count in Counter(outputs).items():
        if count > 1 or path.resolve() in read:
            raise PolymtError(
                f"{path} would be overwritten: it is {'the place of several results' if count > 1 else 'an input'}"
            )
        if not overwrite and path.is_file() and path.stat().st_size:
            raise PolymtError(
                f"{path} exists, and would be overwritten. Name another --out, or add --overwrite.{advice}"
            )


def require_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise PolymtError(f"{folder} exists, and would be overwritten. Delete it, or name another folder.")


def checkpoint_folder(stage_folder: Path, step: int) -> Path:
    return stage_folder / "checkpoints" / f"step-{step:09d}"


def checkpoint_folders(stage_folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted((stage_folder / "checkpoints").glob("step-*"))


def run_holding(folder: Path) -> Path | None:
    """The run that a model's folder lies in."""
    return next((parent for parent in folder.resolve().parents[:4] if (parent / RUN_RECORD).is_file()), None)
