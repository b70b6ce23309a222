"""Members of zip and tar archives. Each archive is gone through once, for all the members that a recipe names."""

import errno
import json
import shutil
import tarfile
import zipfile
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from polymt.console import say
from polymt.corpus.sources import matching
from polymt.errors import PolymtError, suggest
from polymt.files import fingerprint, flush_to_disk, write_json, written_aside
from polymt.text.lines import DAMAGE, decompressed

_INDEX = "members.json"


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
        with written_aside(folder) as aside:
            aside.mkdir()
            write_json(aside / _INDEX, _copy_members(archive, patterns, aside))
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
