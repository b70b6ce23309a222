"""Import a model of transformers', with its tokenizer."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import regex
import torch
from torch import Tensor

from polymt.console import say
from polymt.convert.agreement import check_transformers
from polymt.convert.families import BY_MODEL_TYPE, TITLES
from polymt.convert.families.seam import Family, Languages
from polymt.convert.library import OWN_TOKENIZER, RECORD, RECORD_FORMAT, auto_class, quiet_transformers
from polymt.convert.vocabulary import their_order, their_table, write_vocabulary
from polymt.corpus.download import remote_errors
from polymt.errors import PolymtError
from polymt.files import read_versioned, remove, written_aside
from polymt.model.shape import Shape
from polymt.model.weights import parameter_sizes
from polymt.store.history import History
from polymt.store.resize import BY_PIECE
from polymt.store.saved import SavedModel
from polymt.store.tensors import write_tensors
from polymt.text.tokenizer import Scheme, Tokenizer


def _ask_the_hub(name: str) -> None:
    """transformers reports a refusal as a broken connection."""
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download(name, "config.json")
    except huggingface_hub.errors.EntryNotFoundError as error:
        cause = error.__cause__ or error
        if response := getattr(cause, "response", None):
            raise PolymtError(f"the hub answered {response.status_code} {response.reason_phrase}") from None
        raise PolymtError(f"the hub cannot be reached, and the model is not in its cache: {cause}") from None
    except huggingface_hub.errors.RepositoryNotFoundError:
        raise PolymtError("the hub has no such model, or keeps it for those who log in (`hf auth login`)") from None


@contextmanager
def reading(name: str) -> Iterator[None]:
    # For a model with only .bin weights, transformers would otherwise have the hub convert it, and fetch that too.
    with remote_errors("read it"), mock.patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="1"):
        if not Path(name).exists():
            _ask_the_hub(name)
        yield


def _load(transformers: Any, name: str) -> tuple[Family, Shape, Any, Any]:
    safely = {"trust_remote_code": False}
    with reading(name):
        settings = transformers.PreTrainedConfig.get_config_dict(name)[0]
        if (family := BY_MODEL_TYPE.get(settings.get("model_type"))) is None:
            found = (settings.get("architectures") or [settings.get("model_type")])[0]
            what = f"it is a {found}" if found else "it has no config.json that names an architecture"
            raise PolymtError(f"{what}, and polymt imports {TITLES}")
        shape = replace(family.shape_of(transformers.AutoConfig.from_pretrained(name)), family=settings["model_type"])
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **safely)
        model, report = auto_class(transformers, shape).from_pretrained(
            name, dtype=torch.float32, weights_only=True, output_loading_info=True, **safely
        )
    made_anew = ("final_logits_bias", *["embed_positions.weight"] * shape.positions.startswith("sinusoidal"))
    if missing := [key for key in report["missing_keys"] if not key.endswith(made_anew)]:
        raise PolymtError(f"it lacks {len(missing)} tensors, such as {min(missing)}")
    return family, shape, model, tokenizer


def _with_output(shape: Shape, family: Family, model: Any, theirs: dict[str, Tensor]) -> Shape:
    table = model.get_input_embeddings().weight
    stacks = [model.get_encoder(), model.get_decoder()] if shape.translates else []
    tied, bias = torch.equal(table, model.get_output_embeddings().weight), family.place_of("output.bias", shape)
    has_own_output = family.place_of("output.weight", shape) is not None
    if not (tied or has_own_output) or not all(torch.equal(table, stack.embed_tokens.weight) for stack in stacks):
        raise PolymtError("its embeddings and output layer are not tied")
    return replace(shape, tied=tied, output_bias=bias is not None and bool(bias.gathered(theirs).any()))


def _tensors(family: Family, shape: Shape, theirs: dict[str, Tensor], order: list[int]) -> dict[str, Tensor]:
    tensors = {}
    for name in parameter_sizes(shape):
        place = family.place_of(name, shape)
        assert place, name
        tensors[name] = tensor = place.gathered(theirs)
        if place.skipped_rows:  # kept so that exporting gives the same tensors back
            tensors[f"{name}/unused"] = theirs[place.names[0]][: place.skipped_rows].clone()
        if name in BY_PIECE:  # an added piece gets the mean row, whose probability is next to none
            tensors[name] = tensor.mean(0).expand(shape.vocab_size, *tensor.shape[1:]).clone()
            tensors[name][order] = tensor
    return tensors


def _vocabulary(name: str, family: Family, theirs: Any, config: Any, folder: Path) -> tuple[Tokenizer, History]:
    record = read_versioned(Path(name) / RECORD, RECORD_FORMAT) if (Path(name) / RECORD).is_file() else None
    if record and (Path(name) / OWN_TOKENIZER).is_dir():
        return Tokenizer(shutil.copytree(Path(name) / OWN_TOKENIZER, folder)), History.from_json(record["trained_on"])
    table, absent = their_table(family, theirs, config.vocab_size)
    if record:
        scheme, history = Scheme(**record["scheme"]), History.from_json(record["trained_on"])
        languages = Languages({language: table.names[id_] for language, id_ in scheme.tags.items()}, scheme)
    else:
        languages = family.languages_of(theirs, table, config)
        origin = Path(name).resolve().name if Path(name).exists() else name
        history = History(imported=origin, knows_import=languages.has_no_others)
        history = history.plus(languages.directions, (), tasks=languages.tasks)
    return write_vocabulary(table, absent, family.first_pieces(theirs), languages, theirs, folder), history


def _convert(transformers: Any, name: str, folder: Path) -> None:
    family, shape, model, their_tokenizer = _load(transformers, name)
    theirs = dict(model.state_dict())
    family.simplify(theirs, shape)
    folder.mkdir()
    tokenizer, history = _vocabulary(name, family, their_tokenizer, model.config, folder / "made")
    if len(order := their_order(tokenizer)) != shape.vocab_size:
        raise PolymtError(f"its {OWN_TOKENIZER} has {len(order):,} pieces, and its model {shape.vocab_size:,}")
    shape = replace(_with_output(shape, family, model, theirs), vocab_size=len(tokenizer))
    files = write_tensors(folder / "weights-00000.safetensors", _tensors(family, shape, theirs, order))
    SavedModel(folder, shape, history, files).describe(tokenizer.folder)
    remove(tokenizer.folder)
    check_transformers(SavedModel.open(folder), model, their_tokenizer)


def import_model(name: str, folder: Path) -> SavedModel:
    """`name` is a folder, or a model's name on the Hugging Face hub."""
    if not Path(name).is_dir() and (Path(name).exists() or not is_hub_name(name)):
        raise PolymtError(f"{name} is neither a model's folder nor a name on the Hugging Face hub")
    say(f"Importing {name}")
    with quiet_transformers() as transformers, written_aside(folder) as aside:
        try:
            _convert(transformers, name, aside)
        except PolymtError as error:
            absent = "" if Path(name).exists() else ", which is no folder, from the Hugging Face hub"
            raise PolymtError(f"cannot import {name}{absent}: {str(error).splitlines()[0]}") from None
    return SavedModel.open(folder)


def is_hub_name(name: str) -> bool:
    return not Path(name).exists() and regex.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) is not None
