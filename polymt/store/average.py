"""The mean of several models' weights."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from polymt.errors import PolymtError
from polymt.files import written_aside
from polymt.store.saved import SavedModel
from polymt.store.tensors import TensorFiles, write_tensors


def average(models: Sequence[SavedModel], folder: Path) -> SavedModel:
    """It is written one file at a time. LoRA's weights are merged first."""
    last, history = models[-1], models[-1].history
    for model in models:
        if model.shape != last.shape or model.tokenizer.fingerprint != last.tokenizer.fingerprint:
            raise PolymtError(f"{model.folder} and {last.folder} differ in their shape or tokenizer, and have no mean")
        model.verify()
        history = history.plus(model.history.supervised, model.history.synthetic, model.history.corpora)
    readers = [model.weights for model in models]
    with written_aside(folder) as aside:
        aside.mkdir()
        files: TensorFiles = {}
        for name, keys in readers[-1].names_by_file().items():
            keys = [key for key in keys if all(key in read for read in readers)]
            means = {key: sum((read(key) for read in readers[1:]), readers[0](key)) / len(readers) for key in keys}
            files |= write_tensors(aside / name, means)
        replace(last, folder=aside, files=files, history=history, adapter=None).describe(last.tokenizer.folder)
    return SavedModel.open(folder)
