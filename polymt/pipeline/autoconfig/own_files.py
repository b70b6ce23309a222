"""What `train` has made in a run folder before training begins, which is all that it may delete."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from polymt.core.config.recipe import SPLITS
from polymt.core.errors import PolymtError, redacted
from polymt.core.files import (
    CONFIG,
    INITIAL_MODEL,
    RUN_FORMAT,
    RUN_RECORD,
    TRAIN_RECORD,
    read_versioned,
    remove,
    remove_if_empty,
    write_json,
    write_lines,
)
from polymt.data.prepare.folder import made_in
from polymt.pipeline.initial import ORIGIN


class OwnFiles:
    def __init__(self, run: Path) -> None:
        self.run, path = run, run / TRAIN_RECORD
        self.record: dict[str, Any] = read_versioned(path, RUN_FORMAT) if path.exists() else {"asked": None}
        if self.record["asked"] and "valid" not in self.record["asked"]:  # d789326 had no --valid, and listed no files
            self.record["asked"] |= {"valid": [], "test": [], "dictionary": [], "context": 0, "documents": None}
            held_out = (path for split in ("valid", "test") for path in run.glob(f"held-out/*/{split}.*"))
            self.record["made"] = [str(path.relative_to(run)) for path in held_out]

    def note(self, **entries: Any) -> None:
        self.record |= entries
        write_json(self.run / TRAIN_RECORD, redacted({"format": RUN_FORMAT} | self.record))

    def write_set(self, folder: str, name: str, lines: dict[str, Iterable[str]]) -> dict[str, Any]:
        """A file for each language. It returns the recipe's entry for them."""
        files = {language: f"{name}.{language}" for language in lines}
        for path in (self.run / folder / file for file in files.values()):
            if path.exists():
                raise PolymtError(f"{path} exists, and would be overwritten. Name another folder in --out.")
        self.note(made=[*self.record.get("made", ()), *(f"{folder}/{file}" for file in files.values())])
        for language, file in files.items():
            write_lines(self.run / folder / file, lines[language])
        return {"root": str(self.run / folder), "files": files}

    def clear(self, inputs: Iterable[Path] = ()) -> None:
        run, data = self.run, self.run / "data"
        made = [run / name for name in self.record.get("made", ())] + ([] if data.is_symlink() else made_in(data))
        made += [run / INITIAL_MODEL] if (run / INITIAL_MODEL / ORIGIN).exists() else []
        made += [run / CONFIG, run / RUN_RECORD] if (run / RUN_RECORD).exists() else []
        for path in inputs:
            if any(map(path.is_relative_to, made)):
                raise PolymtError(f"{path} is from an earlier try in {run}, and would be deleted. Name another --out.")
        for path in made:
            remove(path)
        folders = {parent for path in made for parent in path.parents if run in parent.parents}
        for folder in sorted({*folders, *(data / split for split in SPLITS), data}, reverse=True):
            remove_if_empty(folder)
        remove(run / TRAIN_RECORD)
        self.record = {"asked": None}
