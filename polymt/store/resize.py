"""A model's weights, fitted to its shape, and to a tokenizer that was adapted from its own."""

from dataclasses import replace
from pathlib import Path

import regex
import torch
from torch import Tensor

from polymt.model.parts import EMBEDDING
from polymt.store.saved import SavedModel
from polymt.store.tensors import TensorFiles, write_tensors
from polymt.text.pieces import BYTES, UNK
from polymt.text.tokenizer import Tokenizer

BY_PIECE = (f"{EMBEDDING}.weight", "output.weight", "output.bias")  # the weights that have a row for each
_NOISE = 0.3  # of the table's spread: pieces that start from the same old ones must be told apart


def _resized(table: Tensor, old: Tokenizer, new: Tokenizer) -> Tensor:
    """A new tag starts as its related language's, and a new piece as the mean of the old ones that spelled it."""
    old_ids = {name: id_ for id_, name in enumerate(old.pieces())}
    old_ids |= {new.pieces()[new.tags[code]]: old.tags[like] for code, like in new.scheme.related.items()}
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
        tensors = {key: read(key) for key in keys if _is_kept(key, model.shape.decoder_layers)}
        if tokenizer.fingerprint != model.tokenizer.fingerprint:
            tensors |= {key: _resized(tensors[key], model.tokenizer, tokenizer) for key in BY_PIECE if key in tensors}
        files |= write_tensors(folder / name, tensors)
    shape = replace(model.shape, vocab_size=len(tokenizer))
    SavedModel(folder, shape, model.history.among(tokenizer.tags), files).describe(tokenizer.folder)
