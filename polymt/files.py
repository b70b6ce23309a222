"""Work is written aside and renamed when whole, so a killed command leaves nothing half done."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from polymt.errors import Damaged, PolymtError

_ASIDE = ".partial-"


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


@contextmanager
def written_aside(path: Path) -> Iterator[Path]:
    """Yield a free name beside `path`. The file or folder made under it becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    aside = _aside_name(path)
    try:
        yield aside
        if aside.is_dir():
            remove(path)
        aside.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)  # a failed write() names no file
        raise
    finally:
        remove(aside)


def sweep(folder: Path) -> None:
    """Delete what killed commands left aside. The caller must be the folder's only writer."""
    for leftover in list(folder.rglob(f"{_ASIDE}*")):
        remove(leftover)


def flush_to_disk(path: Path) -> None:
    """Without this, a node that loses power can keep a rename and lose the bytes."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


def write_bytes(path: Path, content: bytes) -> None:
    with written_aside(path) as aside:
        aside.write_bytes(content)
        flush_to_disk(aside)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    write_bytes(path, "".join(f"{line}\n" for line in lines).encode())


def write_json(path: Path, content: Any) -> None:
    write_lines(path, [json.dumps(content, indent=1, ensure_ascii=False)])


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


def require_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise PolymtError(f"{folder} exists, and would be overwritten. Delete it, or name another folder.")
