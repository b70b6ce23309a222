"""Where a recipe's files are on this machine: as named, or downloaded and unpacked into the cache."""

import errno
import glob
import hashlib
import json
import shutil
import tarfile
import time
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any, Self

import filelock
import fsspec
import regex

from polymt.core.config.recipe import Recipe, TextSet
from polymt.core.console import progress, say
from polymt.core.errors import HIDDEN, PolymtError, suggest
from polymt.core.files import atomic_write, cache_folder, expanded, fingerprint, flush_to_disk, read_json, write_json
from polymt.data.text.lines import DAMAGE, decompressed

_BLOCK = 1 << 20
_RESUMED_BLOCK = 32 << 20  # one request each
_SECONDS_OF_SILENCE, _SECONDS_TO_ASK, _FRUITLESS_TRIES = 120, 10, 4
_SIGNS_OF_CHANGE = ("ETag", "Last-Modified", "LastModified", "mtime")

_INDEX = "members.json"

Matches = dict[tuple[str, ...], str]  # by what the pattern's stars stood for, which pairs the files of a bitext
_ARCHIVE = regex.compile(r"\.(zip|tgz|tar(\.(gz|xz|bz2|zst))?)$", regex.IGNORECASE)


def cached_path(url: str) -> Path:
    return cache_folder(url) / (Path(url.partition("?")[0]).name or "file")


def file_system(url: str, seconds: float = _SECONDS_OF_SILENCE) -> tuple[Any, str]:
    if HIDDEN in url:
        raise PolymtError(f"the saved config has {url} without its password or token. Give the URL as an override.")
    options: dict[str, Any] = {}
    if url.startswith(("http://", "https://")):
        from aiohttp import ClientTimeout

        # By default aiohttp gives up after five minutes, however well the download is going, and ignores proxies.
        timeout = ClientTimeout(sock_connect=seconds, sock_read=seconds)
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


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_sha256(path: Path, expected: str, name: str) -> None:
    if (found := _sha256(path)) != expected.lower():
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


def _version(info: dict[str, Any]) -> str:
    return fingerprint([str(info.get(key)) for key in ("size", *_SIGNS_OF_CHANGE)])[:16]


def _transfer(url: str, folder: Path) -> Path:
    system, path = file_system(url)
    info = system.info(path)
    # What has arrived is continued only if the server still has the same version.
    part, size = folder / f".{_version(info)}.part", info.get("size")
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


def _is_current(url: str, sha256: str | None) -> bool:
    """Whether the cached file is the one that is wanted. If the server does not answer, it has to do."""
    record = cache_folder(url) / ".origin.json"
    saved = read_json(record) if record.exists() else {}
    if sha256:
        return sha256.lower() == (saved.get("sha256") or _sha256(cached_path(url)))
    try:
        system, path = file_system(url, _SECONDS_TO_ASK)
        system.invalidate_cache()
        info = system.info(path)
    except Exception:  # each protocol has errors of its own
        say(f"{url} cannot be reached, so the copy in the cache is used")
        return True
    return any(map(info.get, _SIGNS_OF_CHANGE)) and _version(info) == saved.get("version")


def download(url: str, sha256: str | None) -> None:
    """Unless the cache has the same file."""
    target = cached_path(url)
    target.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(target.parent / ".lock"):
        if target.exists() and _is_current(url, sha256):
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
            origin = {"version": part.stem.lstrip("."), "sha256": sha256 and sha256.lower()}
            write_json(target.parent / ".origin.json", origin)
        finally:
            part.unlink(missing_ok=True)


def _members(archive: Path) -> Iterator[tuple[str, Callable[[], Any]]]:
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            yield from ((info.filename, partial(zipped.open, info)) for info in zipped.infolist() if not info.is_dir())
        return
    with archive.open("rb") as file:
        stream: IO[bytes] = decompressed(file, archive.name.lower().replace(".tgz", ".gz"))
        with tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16) as tar:
            yield from ((member.name, partial(tar.extractfile, member)) for member in tar if member.isfile())
        while stream.read(1 << 20):  # a compressed file's checksum comes at its very end
            pass


def unpack(archive: Path, patterns: Collection[str], work: Path) -> dict[str, Path]:
    """The matching members' copies, by name. They are numbered, so that no name can lead out of the folder."""
    folder = work / fingerprint([str(archive), sorted(patterns)])
    if not folder.exists():
        say(f"Unpacking {archive.name}")
        with atomic_write(folder) as temporary:
            temporary.mkdir()
            write_json(temporary / _INDEX, _copy_members(archive, patterns, temporary))
    return {name: folder / copy for name, copy in json.loads((folder / _INDEX).read_bytes()).items()}


def _copy_members(archive: Path, patterns: Collection[str], folder: Path) -> dict[str, str]:
    names, copies = [], {}
    starred = [pattern for pattern in patterns if "*" in pattern]
    try:
        for name, open_member in _members(archive):
            name = name.removeprefix("./")
            if Path(name).name.startswith("._"):  # macOS's notes on the file of the same name
                continue
            names.append(name)
            if name in patterns or any(matching(pattern, [name]) for pattern in starred):
                copies[name] = f"{len(names)}{Path(name).suffix[:10]}"
                with open_member() as member, (folder / copies[name]).open("wb") as copy:
                    shutil.copyfileobj(member, copy, 1 << 20)
                flush_to_disk(folder / copies[name])
    except (*DAMAGE, RuntimeError) as error:
        if getattr(error, "errno", None) not in (None, errno.EINVAL):  # the disk's fault, not the archive's
            raise
        raise PolymtError(f"{archive} is damaged, cut short or no zip or tar archive: {error}") from None
    for pattern in patterns:
        if not matching(pattern, copies):
            same_name = [name for name in names if Path(name).name == Path(pattern).name]
            raise PolymtError(f"{archive} has no member {pattern}; {suggest(pattern, (same_name or names)[:50])}")
    return copies


def matching(pattern: str, names: Iterable[str]) -> Matches:
    """`*` stands for any part of a name, and `**/` for any folders."""
    stars = {"**/": "((?:.*/)?)", "*": "([^/]*)"}
    compiled = regex.compile("".join(stars.get(p) or regex.escape(p) for p in regex.split(r"(\*\*/|\*)", pattern)))
    return dict(sorted((match.groups(), name) for name in names if (match := compiled.fullmatch(name))))


@dataclass(frozen=True)
class Address:
    """A file, or a pattern of files. `ARCHIVE::MEMBER` names a member of an archive."""

    root: str
    name: str
    member: str | None

    @classmethod
    def of(cls, root: str, written: str) -> Self:
        name, _, member = written.partition("::")
        if not member and _ARCHIVE.search(name):
            raise PolymtError(f"{name} is an archive. Name what to read from it, as in {name}::FOLDER/FILE")
        return cls(root, name, member.removeprefix("./") or None)

    @property
    def url(self) -> str | None:
        if "://" in self.name:
            return self.name
        local = "://" not in self.root or expanded(self.name).is_absolute()
        return None if local else f"{self.root.rstrip('/')}/{self.name}"

    @property
    def location(self) -> str:
        return self.url or str(Path(self.root) / expanded(self.name))

    @property
    def _listing(self) -> Path:
        return cache_folder(self.location) / "listing.json"

    def matches(self) -> Matches:
        """Paths or URLs. A server is asked only by `fetch`."""
        if "*" not in self.name or (not self.url and Path(self.location).is_file()):
            return {(): self.location}
        if self.url:
            return matching(self.url, json.loads(self._listing.read_bytes()) if self._listing.exists() else [])
        found = glob.glob(glob.escape(self.location).replace("[*]", "*"), recursive=True)  # noqa: PTH207
        return matching(self.location, (name for name in found if Path(name).is_file()))

    def path(self, match: str) -> Path:
        return cached_path(match) if self.url else Path(match)

    def is_here(self) -> bool:
        return bool(matches := self.matches()) and all(self.path(match).is_file() for match in matches.values())

    def name_of(self, match: str) -> str:
        """As `checksums` would name it."""
        return self.name if "*" not in self.name else match.removeprefix(self.root.rstrip("/") + "/")

    def _list(self, url: str) -> None:
        try:
            with remote_errors(f"list {url}"):
                system, pattern = file_system(url)
                system.invalidate_cache()
                found = [system.unstrip_protocol(path) for path in system.glob(pattern.replace("[", "[[]"))]
        except PolymtError:
            if not self.is_here():
                raise
            say(f"{url} cannot be reached, so the files in the cache are used")
        else:
            write_json(self._listing, found, is_private=True)

    def fetch(self, checksums: dict[str, str]) -> None:
        if not self.url:
            return
        if "*" in self.name:
            self._list(self.url)
        for match in self.matches().values():
            download(match, checksums.get(self.name_of(match)))

    def require(self) -> None:
        if not self.is_here():
            raise PolymtError(
                f"the recipe names {self.location}, which {'matches no' if '*' in self.name else 'is not a'} file"
            )


def addresses(sets: Iterable[TextSet]) -> list[Address]:
    return list(dict.fromkeys(Address.of(text_set.root, file) for text_set in sets for file in text_set.files))


def missing_downloads(recipe: Recipe) -> set[str]:
    return {address.url for address in addresses(recipe.every_set) if address.url and not address.is_here()}


def require_local_files(sets: Iterable[TextSet]) -> None:
    for address in addresses(sets):
        if not address.url:
            address.require()


def fetch(sets: list[TextSet], checksums: dict[str, str]) -> None:
    require_local_files(sets)
    for address in dict.fromkeys(replace(address, member=None) for address in addresses(sets)):
        address.fetch(checksums)
        address.require()
