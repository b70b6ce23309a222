"""COMET, through its own command: it pins other versions of polymt's libraries, so it needs its own environment."""

import json
import subprocess
import tempfile
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from statistics import fmean

from polymt.errors import PolymtError
from polymt.text.lines import read_lines

COMMAND = "comet-score"
INSTALL = "pipx install unbabel-comet && pipx inject unbabel-comet 'setuptools<81'"


def comet_scores(checkpoint: str, device: str, files: Sequence[tuple[Path, Path, Path]]) -> list[float]:
    """From 0 to 100, for each source, translation and reference. All go in one call, which loads the model once."""
    with tempfile.TemporaryDirectory() as folder:
        command = [COMMAND, "--model", checkpoint, "--gpus", str(int(device == "cuda")), "--to_json", "out.json"]
        for flag, paths in zip("str", zip(*files, strict=True), strict=True):
            texts = [[" ".join(line.splitlines()) for line in read_lines(path)] for path in paths]
            Path(folder, flag).write_text("".join(f"{line}\n" for text in texts for line in text), "utf-8")
            command += [f"-{flag}", flag]
        done = subprocess.run([*command, "--quiet"], cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise PolymtError(f"{COMMAND} failed: {done.stderr.strip().rpartition(chr(10))[2]}")
        (lines,) = json.loads(Path(folder, "out.json").read_bytes()).values()
    scores = (line["COMET"] for line in lines)
    return [100 * fmean(islice(scores, len(text))) for text in texts]
