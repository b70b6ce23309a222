"""New models from saved ones: the mean of several, or one fitted to another tokenizer or to fewer layers."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import regex
import torch
from torch import Tensor, cosine_similarity

from polymt.core.errors import PolymtError
from polymt.core.files import atomic_write
from polymt.data.text.pieces import BYTES, UNK
from polymt.data.text.tokenizer import Tokenizer
from polymt.models.io.saved import SavedModel
from polymt.models.io.tensors import TensorFiles, in_bf16_if_exact, write_tensors
from polymt.models.layers.parts import EMBEDDING
from polymt.models.weights import parameter_sizes

_LEAST_LIKENESS = 0.7

BY_PIECE = (f"{EMBEDDING}.weight", "output.weight", "output.bias")  # the weights that have a row for each
_NOISE = 0.3  # of the table's spread: pieces that start from the same old ones must be told apart


def _likeness(one: SavedModel, other: SavedModel) -> float:
    """The mean cosine of their matrices. It is about 0 for models from different seeds."""
    first, second = one.weights, other.weights
    names = [name for name, size in parameter_sizes(one.config).items() if len(size) == 2]
    return fmean(float(cosine_similarity(first(name).flatten(), second(name).flatten(), dim=0)) for name in names)


def require_related(models: Sequence[SavedModel]) -> None:
    """Between models that have gone separate ways, the mean translates nothing."""
    for model in models:
        model.require_weights()
    for model in models[:-1]:
        if model.config == models[-1].config and (likeness := _likeness(model, models[-1])) < _LEAST_LIKENESS:
            raise PolymtError(
                f"{model.folder} and {models[-1].folder} share too little of their training (their weights' cosine is "
                f"{likeness:.2f}), so their mean would be of no use. For an ensemble, use `translate --with`."
            )


def average(models: Sequence[SavedModel], folder: Path) -> SavedModel:
    """It is written one file at a time. LoRA's weights are merged first."""
    last, history = models[-1], models[-1].history
    for model in models:
        kinds = [
            (member.config, member.tokenizer.fingerprint, member.tokenizer.template.layout) for member in (model, last)
        ]
        if kinds[0] != kinds[1]:
            raise PolymtError(f"{model.folder} and {last.folder} differ in their shape or tokenizer, and have no mean")
        model.verify()
        history = history.plus(model.history.supervised, model.history.synthetic, model.history.corpora)
    readers = [model.weights for model in models]
    with atomic_write(folder) as temporary:
        temporary.mkdir()
        files: TensorFiles = {}
        for name, keys in readers[-1].names_by_file().items():
            keys = [key for key in keys if all(key in read for read in readers)]
            means = {key: sum((read(key) for read in readers[1:]), readers[0](key)) / len(readers) for key in keys}
            files |= write_tensors(temporary / name, means)
        replace(last, folder=temporary, files=files, history=history, adapter=None).save_metadata(last.tokenizer.folder)
    return SavedModel.open(folder)


def _resized(table: Tensor, old: Tokenizer, new: Tokenizer) -> Tensor:
    """A new tag starts as its related language's, and a new piece as the mean of the old ones that spelled it."""
    old_ids = {name: id_ for id_, name in enumerate(old.pieces())}
    old_ids |= {new.pieces()[new.tags[code]]: old.tags[like] for code, like in new.template.related.items()}
    rows = table[[old_ids.get(name, UNK) for name in new.pieces()]]
    spell, spread, generator = old.table().encoder().model.tokenize, table.std(0), torch.Generator().manual_seed(0)
    for id_, name in enumerate(new.pieces()):
        if name not in old_ids:
            parts = [UNK] if name in BYTES or id_ == new.mask else [token.id for token in spell(name)]
            parts = [part if part < len(old) else UNK for part in parts]
            rows[id_] = table[parts].mean(0) + _NOISE * spread * torch.randn(spread.shape, generator=generator)
    return rows


def _is_kept(weight: str, decoder_layers: int) -> bool:
    layer = regex.match(r"decoder_(\d+)\.", weight)
    return layer is None or int(layer[1]) < decoder_layers


def write_fitted(model: SavedModel, tokenizer: Tokenizer, folder: Path) -> None:
    model.verify()
    folder.mkdir()
    read = model.weights
    files: TensorFiles = {}
    for name, keys in read.names_by_file().items():
        tensors = {key: read(key) for key in keys if _is_kept(key, model.config.decoder_layers)}
        if tokenizer.fingerprint != model.tokenizer.fingerprint:
            tensors |= {key: _resized(tensors[key], model.tokenizer, tokenizer) for key in BY_PIECE if key in tensors}
        files |= write_tensors(folder / name, {key: in_bf16_if_exact(tensor) for key, tensor in tensors.items()})
    config = replace(model.config, vocab_size=len(tokenizer))
    SavedModel(folder, config, model.history.among(tokenizer.tags), files).save_metadata(tokenizer.folder)
