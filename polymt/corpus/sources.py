"""Where a recipe's files are on this machine: as named, or downloaded into the cache."""

import glob
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import regex

from polymt.config.entries import TextSet
from polymt.config.recipe import Recipe
from polymt.corpus.download import cache_folder, cached_path, download, file_system, remote_errors
from polymt.errors import PolymtError
from polymt.files import expanded, write_json

Matches = dict[tuple[str, ...], str]  # by what the pattern's stars stood for, which pairs the files of a bitext
_ARCHIVE = regex.compile(r"\.(zip|tgz|tar(\.(gz|xz|bz2|zst))?)$", regex.IGNORECASE)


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
        if "*" not in self.name:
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

    def fetch(self, checksums: dict[str, str]) -> None:
        if self.url and not self.matches():
            with remote_errors(f"list {self.url}"):
                system, pattern = file_system(self.url)
                found = [system.unstrip_protocol(path) for path in system.glob(pattern)]
            write_json(self._listing, found)
        for match in self.matches().values() if self.url else ():
            if not cached_path(match).exists():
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
    for address in addresses(sets):
        address.fetch(checksums)
        address.require()
