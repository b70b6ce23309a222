"""Import a model of transformers', with its tokenizer."""

import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import filelock
import regex
import torch
from torch import Tensor

from polymt.convert.agreement import check_transformers
from polymt.convert.families import BY_MODEL_TYPE, TITLES
from polymt.convert.families.base import Family, Languages
from polymt.convert.library import auto_class, quiet_transformers
from polymt.convert.vocabulary import their_order, their_table, write_vocabulary
from polymt.core.console import say
from polymt.core.errors import PolymtError, require
from polymt.core.files import atomic_write, cache_folder, read_versioned, remove
from polymt.core.migrations import upgrade_history
from polymt.data.download import remote_errors
from polymt.data.shards.remote import is_url
from polymt.data.text.template import PromptTemplate
from polymt.data.text.tokenizer import ORIGINAL, Tokenizer
from polymt.models.config import ModelConfig
from polymt.models.io.edit import BY_PIECE
from polymt.models.io.find import CTRANSLATE2_WEIGHTS, ENCODER_MODULES, RECORD, RECORD_FORMAT, find_model
from polymt.models.io.saved import DESCRIPTION, OWN_TOKENIZER, History, SavedModel
from polymt.models.io.tensors import in_bf16_if_exact, write_tensors
from polymt.models.weights import parameter_sizes

_ADAPTER = "adapter_config.json"
_IMPORTER = 2  # raise it when importing the same model gives another result


def _ask_the_hub(name: str, file: str) -> None:
    """transformers reports a refusal as a broken connection."""
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download(name, file)
    except huggingface_hub.errors.EntryNotFoundError as error:
        cause = error.__cause__ or error
        if response := getattr(cause, "response", None):
            raise PolymtError(f"the hub answered {response.status_code} {response.reason_phrase}") from None
        raise PolymtError(f"the hub cannot be reached, and the model is not in its cache: {cause}") from None
    except huggingface_hub.errors.RepositoryNotFoundError:
        raise PolymtError("the hub has no such model, or keeps it for those who log in (`hf auth login`)") from None


@contextmanager
def reading(name: str, file: str = "config.json") -> Iterator[None]:
    # For a model with only .bin weights, transformers would otherwise have the hub convert it, and fetch that too.
    with remote_errors("read it"), mock.patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="1"):
        if not Path(name).exists():
            _ask_the_hub(name, file)
        yield


def _is_beyond_the_layers(tensor: str, config: ModelConfig) -> bool:
    if not (found := regex.search(r"(?:^|\.)(?:layers?|block|h)\.(\d+)\.", tensor)):
        return False
    in_decoder = "decoder" in tensor or not config.encoder_layers
    return int(found[1]) >= (config.decoder_layers if in_decoder else config.encoder_layers)


def _load(transformers: Any, name: str) -> tuple[Family, ModelConfig, Any, Any]:
    safely = {"trust_remote_code": False}
    with reading(name):
        settings = transformers.PreTrainedConfig.get_config_dict(name)[0]
        if (family := BY_MODEL_TYPE.get(settings.get("model_type"))) is None:
            found = (settings.get("architectures") or [settings.get("model_type")])[0]
            what = f"it is a {found}" if found else "it has no config.json that names an architecture"
            raise PolymtError(f"{what}, and polymt imports {TITLES}")
        config = family.config_from(transformers.AutoConfig.from_pretrained(name))
        config = replace(config, family=config.original.get("model_type", settings["model_type"]))
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **safely)
        model, report = auto_class(transformers, config).from_pretrained(
            name, dtype=torch.float32, weights_only=True, output_loading_info=True, **safely
        )
    made_anew = (
        "final_logits_bias",
        *(["embed_positions.weight"] if config.positions.startswith("sinusoidal") else []),
    )
    if missing := [key for key in report["missing_keys"] if not key.endswith(made_anew)]:
        raise PolymtError(f"it lacks {len(missing)} tensors, such as {min(missing)}")
    if unused := [key for key in report["unexpected_keys"] if _is_beyond_the_layers(key, config)]:
        raise PolymtError(f"its weights have more layers than its config.json names, such as {min(unused)}")
    return family, config, family.text_model(transformers, model), tokenizer


def _with_output(config: ModelConfig, family: Family, model: Any, theirs: dict[str, Tensor]) -> ModelConfig:
    table = model.get_input_embeddings().weight
    stacks = [model.get_encoder(), model.get_decoder()] if config.is_encoder_decoder else []
    tied, bias = torch.equal(table, model.get_output_embeddings().weight), family.place_of("output.bias", config)
    has_own_output = family.place_of("output.weight", config) is not None
    if not (tied or has_own_output) or not all(torch.equal(table, stack.embed_tokens.weight) for stack in stacks):
        raise PolymtError("its embeddings and output layer are not tied")
    return replace(config, tied=tied, output_bias=bias is not None and bool(bias.gathered(theirs).any()))


def _tensors(family: Family, config: ModelConfig, theirs: dict[str, Tensor], order: list[int]) -> dict[str, Tensor]:
    tensors = {}
    for name in parameter_sizes(config):
        place = family.place_of(name, config)
        assert place, name
        tensors[name] = tensor = place.gathered(theirs)
        if place.skipped_rows:  # kept so that exporting gives the same tensors back
            tensors[f"{name}/unused"] = theirs[place.names[0]][: place.skipped_rows].clone()
        if name in BY_PIECE:  # an added piece gets the mean row, whose probability is next to none
            mean = tensor.mean(0).to(in_bf16_if_exact(tensor).dtype).float()
            tensors[name] = mean.expand(config.vocab_size, *tensor.shape[1:]).clone()
            tensors[name][order] = tensor
        tensors[name] = in_bf16_if_exact(tensors[name])
    return tensors


def _vocabulary(name: str, family: Family, theirs: Any, hf_config: Any, folder: Path) -> tuple[Tokenizer, History]:
    record = read_versioned(Path(name) / RECORD, RECORD_FORMAT) if (Path(name) / RECORD).is_file() else None
    if record and (Path(name) / OWN_TOKENIZER).is_dir():
        return Tokenizer(shutil.copytree(Path(name) / OWN_TOKENIZER, folder)), History.from_json(
            upgrade_history(record["trained_on"])
        )
    table, absent = their_table(family, theirs, hf_config.vocab_size)
    if record:
        template, history = PromptTemplate(**record["scheme"]), History.from_json(upgrade_history(record["trained_on"]))
        languages = Languages({language: table.names[id_] for language, id_ in template.tags.items()}, template)
    else:
        languages = family.languages_of(theirs, table, hf_config)
        origin = Path(name).resolve().name if Path(name).exists() else name
        history = History(imported=origin, knows_import=languages.has_no_others)
        history = history.plus(languages.directions, (), tasks=languages.tasks)
    return write_vocabulary(table, absent, family.first_pieces(theirs), languages, theirs, folder), history


def _has_file(name: str, file: str) -> bool:
    import huggingface_hub

    if Path(name).exists():
        return (Path(name) / file).is_file()
    with suppress(huggingface_hub.errors.EntryNotFoundError, huggingface_hub.errors.HfHubHTTPError):
        return bool(huggingface_hub.hf_hub_download(name, file))
    return False


def _load_with_adapter(transformers: Any, name: str, base: str | None) -> tuple[Family, ModelConfig, Any, Any]:
    """PEFT merges it into the model that it adapts."""
    require("peft", "llm")
    import peft

    with reading(name, _ADAPTER):
        base = base or str(peft.PeftConfig.from_pretrained(name).base_model_name_or_path)
    try:
        family, config, model, tokenizer = _load(transformers, base)
    except PolymtError as error:
        raise PolymtError(f"it adapts {base}, and {error}. Name that model with `polymt import --base`") from None
    with reading(name, _ADAPTER), warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")  # those layers would stay as they are
        return family, config, peft.PeftModel.from_pretrained(model, name).merge_and_unload(), tokenizer


def _convert(transformers: Any, name: str, base: str | None, folder: Path) -> None:
    with remote_errors("read it"):
        is_adapter = _has_file(name, _ADAPTER)
    if base and not is_adapter:
        raise PolymtError(f"--base is for an adapter, and it has no {_ADAPTER}")
    loaded = _load_with_adapter(transformers, name, base) if is_adapter else _load(transformers, name)
    family, config, model, their_tokenizer = loaded
    theirs = dict(model.state_dict())
    family.simplify(theirs, config)
    folder.mkdir()
    tokenizer, history = _vocabulary(name, family, their_tokenizer, model.config, folder / "made")
    if len(order := their_order(tokenizer)) != config.vocab_size:
        raise PolymtError(f"its {OWN_TOKENIZER} has {len(order):,} pieces, and its model {config.vocab_size:,}")
    if tokenizer.template.chat:
        model.generation_config.to_json_file(tokenizer.folder / ORIGINAL / "generation_config.json")
    config = replace(_with_output(config, family, model, theirs), vocab_size=len(tokenizer))
    files = write_tensors(folder / "weights-00000.safetensors", _tensors(family, config, theirs, order))
    SavedModel(folder, config, history, files).save_metadata(tokenizer.folder)
    remove(tokenizer.folder)
    check_transformers(SavedModel.open(folder), model, their_tokenizer)


def import_model(name: str, folder: Path, base: str | None = None) -> SavedModel:
    """`name` is a folder, or a name on the Hugging Face hub. If it is an adapter, `base` overrules what it adapts."""
    if not Path(name).is_dir() and (Path(name).exists() or not is_hub_name(name)):
        raise PolymtError(f"{name} is neither a model's folder nor a name on the Hugging Face hub")
    say(f"Importing {name}")
    with quiet_transformers() as transformers, atomic_write(folder) as temporary:
        try:
            _convert(transformers, name, base, temporary)
        except PolymtError as error:
            absent = "" if Path(name).exists() else ", which is no folder, from the Hugging Face hub"
            raise PolymtError(f"cannot import {name}{absent}: {str(error).splitlines()[0]}") from None
    return SavedModel.open(folder)


def is_hub_name(name: str) -> bool:
    return not Path(name).exists() and regex.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) is not None


def import_folder(name: str) -> Path | None:
    """Where the cache keeps a transformers model once it is imported. None for a model of polymt's."""
    if is_hub_name(name):
        return cache_folder(f"hub:{name}:{_IMPORTER}") / "model"
    is_theirs = any((Path(name) / file).is_file() for file in ("config.json", _ADAPTER))
    if is_theirs and not any(
        (Path(name) / file).exists() for file in (DESCRIPTION, CTRANSLATE2_WEIGHTS, ENCODER_MODULES)
    ):
        stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(Path(name).glob("*.*"))]
        return cache_folder(f"{name}:{stamps}:{_IMPORTER}") / "model"
    return None


def is_at_hand(name: str) -> bool:
    folder = import_folder(name)
    return is_url(name) or Path(name).exists() or (folder is not None and folder.exists())


def _downloaded_encoder(name: str, folder: Path) -> bool:
    """Whether it is a sentence encoder, which is then kept as it is."""
    require("transformers")
    with remote_errors(f"read {name}"):
        if not (is_hub_name(name) and _has_file(name, ENCODER_MODULES)):
            return False
    require("sentence_transformers", "encoder")
    from sentence_transformers import SentenceTransformer

    say(f"Downloading {name}")
    with quiet_transformers(), remote_errors(f"download {name}"), atomic_write(folder) as temporary:
        SentenceTransformer(name, device="cpu").save(str(temporary), create_model_card=False)
    return True


def named_model(name: str) -> SavedModel:
    """A model of polymt's, or else a transformers folder or hub name, which is imported once."""
    if (folder := import_folder(name)) is None:
        return find_model(name)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.parent / ".lock"):
        if not (folder.exists() or _downloaded_encoder(name, folder)):
            import_model(name, folder)
        return find_model(folder)
