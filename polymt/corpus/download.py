"""Downloads: cached, resumed and checked."""

import errno
import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import filelock
import fsspec

from polymt.console import progress, say
from polymt.errors import PolymtError
from polymt.files import fingerprint, flush_to_disk

_BLOCK = 1 << 20
_RESUMED_BLOCK = 32 << 20  # one request each
_SECONDS_OF_SILENCE, _FRUITLESS_TRIES = 120, 4


def cache_folder(url: str) -> Path:
    return Path(os.environ.get("POLYMT_CACHE") or Path.home() / ".cache" / "polymt") / fingerprint(url)[:16]


def cached_path(url: str) -> Path:
    return cache_folder(url) / (Path(url.partition("?")[0]).name or "file")


def file_system(url: str) -> tuple[Any, str]:
    options: dict[str, Any] = {}
    if url.startswith(("http://", "https://")):
        from aiohttp import ClientTimeout

        # By default aiohttp gives up after five minutes, however well the download is going, and ignores proxies.
        timeout = ClientTimeout(sock_connect=_SECONDS_OF_SILENCE, sock_read=_SECONDS_OF_SILENCE)
        client = {
            "timeout": timeout,
            "trust_env": True,
            "requote_redirect_url": False,  # a signed address is refused if it is spelled any other way
            # Some servers call a .gz file's own compression an encoding, and it must not be unpacked on the way.
            "headers": {"Accept-Encoding": "identity"},
            "auto_decompress": not url.partition("?")[0].lower().endswith((".gz", ".tgz")),
        }
        options = {"client_kwargs": client, "encoded": "?" in url}
    return fsspec.url_to_fs(url, **options)


@contextmanager
def remote_errors(doing: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except PolymtError:
        raise
    except Exception as error:  # each protocol has errors of its own
        cause = error if isinstance(error, ImportError) else error.__cause__ or error
        raise PolymtError(f"cannot {doing}: {type(cause).__name__}: {cause}. {advice}".strip()) from None


def check_sha256(path: Path, expected: str, name: str) -> None:
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if found != expected.lower():
        raise PolymtError(f"{name} has the SHA-256 {found}, and the recipe expects {expected}")


def _blocks(system: Any, path: str, start: int, size: int | None, file: IO[bytes]) -> Iterator[bytes]:
    if start and size:
        try:
            with system.open(path, "rb", cache_type="none") as remote:
                remote.seek(start)
                yield from iter(lambda: remote.read(_RESUMED_BLOCK), b"")
            return
        except ValueError:
            say("The server cannot resume a download, so it starts again.")
    file.truncate(0)
    with system.open(path, "rb", block_size=0 if path.startswith("http") else _RESUMED_BLOCK) as remote:
        yield from iter(lambda: remote.read(_BLOCK), b"")


def _transfer(url: str, folder: Path) -> Path:
    system, path = file_system(url)
    info = system.info(path)
    # What has arrived is continued only if the server still has the same version.
    version = [str(info.get(key)) for key in ("size", "ETag", "Last-Modified", "LastModified", "mtime")]
    part, size = folder / f".{fingerprint(version)[:16]}.part", info.get("size")
    for stale in set(folder.glob(".*.part")) - {part}:
        stale.unlink()
    with part.open("ab") as file, progress("MB", (size or 0) // _BLOCK, file.tell() // _BLOCK) as advance:
        for block in _blocks(system, path, file.tell(), size, file):
            file.write(block)
            advance(len(block) / _BLOCK)
    if size and part.stat().st_size < size:
        raise EOFError(f"it ended after {part.stat().st_size:,} of {size:,} bytes")
    return part


def _bytes_arrived(folder: Path) -> int:
    return sum(part.stat().st_size for part in folder.glob(".*.part"))


def _transfer_through_drops(url: str, folder: Path) -> Path:
    """A download that has begun is taken up again, until several tries in a row have come no further."""
    farthest, fruitless = _bytes_arrived(folder), 0
    while True:
        try:
            return _transfer(url, folder)
        except Exception as error:  # each protocol has errors of its own
            arrived = _bytes_arrived(folder)
            farthest, fruitless = max(farthest, arrived), 0 if arrived > farthest else fruitless + 1
            is_disks_fault = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            if is_disks_fault or fruitless == _FRUITLESS_TRIES or not any(folder.glob(".*.part")):
                raise
            say(f"The download broke off after {arrived:,} bytes, and is taken up again.")
            time.sleep(fruitless)


def download(url: str, sha256: str | None) -> None:
    target = cached_path(url)
    target.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(target.parent / ".lock"):
        if target.exists():
            return
        say(f"Downloading {url}")
        advice = "Run it again to continue, or set the recipe's `root` to a folder that has the files."
        with remote_errors(f"download {url}", advice):
            part = _transfer_through_drops(url, target.parent)
        try:
            if sha256:
                check_sha256(part, sha256, url)
            flush_to_disk(part)
            part.replace(target)
        finally:
            part.unlink(missing_ok=True)
