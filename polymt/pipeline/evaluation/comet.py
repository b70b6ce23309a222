"""COMET, through its own command: it pins other versions of polymt's libraries, so it needs its own environment."""

import json
import pickle
import subprocess
import tempfile
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from statistics import fmean

import torch

from polymt.core.config.load import Settings
from polymt.core.errors import PolymtError, require
from polymt.data.download import remote_errors

COMMAND = "comet-score"
INSTALL = "pipx install unbabel-comet && pipx inject unbabel-comet 'setuptools<81'"
_CHECKPOINT = "checkpoints/model.ckpt"
_HARMLESS = {"pytorch_lightning.utilities.parsing.AttributeDict", "lightning_fabric.utilities.data.AttributeDict"}


def checkpoint_of(name: str) -> str:
    """A hub name's is downloaded once, with its settings."""
    if name.endswith(".ckpt") or Path(name).exists():
        return name
    require("huggingface_hub")
    from huggingface_hub import snapshot_download

    with remote_errors(f"download the COMET model {name}"):
        folder = Path(snapshot_download(name, allow_patterns=["hparams.yaml", _CHECKPOINT]))
    if not (folder / _CHECKPOINT).is_file():
        raise PolymtError(f"{name} is no COMET model: it has no {_CHECKPOINT}")
    return str(folder / _CHECKPOINT)


def require_plain_checkpoint(checkpoint: str) -> None:
    """COMET unpickles it, which would run any code that it names."""
    try:
        unsafe = set(torch.serialization.get_unsafe_globals_in_checkpoint(checkpoint)) - _HARMLESS
    except (ValueError, RuntimeError, pickle.UnpicklingError):
        raise PolymtError(f"{checkpoint} is no checkpoint of plain tensors, as torch saves them") from None
    if unsafe:
        raise PolymtError(f"{checkpoint} holds more than weights and settings: loading it would run {min(unsafe)}")


def comet_scores(checkpoint: str, device: str, directions: Sequence[Sequence[Sequence[str]]]) -> list[float]:
    """From 0 to 100, for each direction's sources, translations and references. One call loads the model once."""
    require_plain_checkpoint(checkpoint)
    with tempfile.TemporaryDirectory() as folder:
        command = [COMMAND, "--model", checkpoint, "--gpus", str(int(device == "cuda")), "--to_json", "out.json"]
        for flag, sides in zip("str", zip(*directions, strict=True), strict=True):
            texts = [[" ".join(line.splitlines()) for line in side] for side in sides]
            Path(folder, flag).write_text("".join(f"{line}\n" for text in texts for line in text), "utf-8")
            command += [f"-{flag}", flag]
        done = subprocess.run([*command, "--quiet"], cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise PolymtError(f"{COMMAND} failed: {done.stderr.strip().rpartition(chr(10))[2]}")
        (lines,) = json.loads(Path(folder, "out.json").read_bytes()).values()
    scores = (line["COMET"] for line in lines)
    return [100 * fmean(islice(scores, len(text))) for text in texts]


def fetch_tokenizer(checkpoint: str) -> None:
    """COMET loads its encoder's tokenizer and config from the hub, by the name in the hparams.yaml above its file."""
    from huggingface_hub import snapshot_download

    settings = Path(checkpoint).parent.parent / "hparams.yaml"
    name = Settings(str(settings)).read(settings).get("pretrained_model")
    if name and not Path(name).exists():
        with remote_errors(f"download the tokenizer of {name}, which COMET needs"):
            snapshot_download(name, allow_patterns=["config.json", "*token*.json", "*.model", "vocab.*", "merges.txt"])
