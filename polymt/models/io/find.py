"""What a MODEL argument means: a folder of polymt's, an export to CTranslate2, a sentence encoder or a server."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from urllib.parse import urlsplit

import filelock
import tokenizers

from polymt.core.config.languages import named_languages
from polymt.core.errors import PolymtError, redacted
from polymt.core.files import (
    INITIAL_MODEL,
    RUN_FORMAT,
    RUN_RECORD,
    STAGE_RECORD,
    cache_folder,
    checkpoint_folders,
    checksum,
    fingerprint,
    read_versioned,
)
from polymt.core.migrations import upgrade_history
from polymt.data.shards.remote import is_url
from polymt.data.store import StoredFolder
from polymt.data.text.pieces import Pieces
from polymt.data.text.template import PromptTemplate
from polymt.data.text.tokenizer import Tokenizer
from polymt.models.config import CTRANSLATE2, SENTENCE_ENCODER, SERVER, ModelConfig
from polymt.models.io.saved import DESCRIPTION, OWN_TOKENIZER, History, SavedModel, model_of, with_baseline
from polymt.models.io.tensors import TensorFile

RECORD, RECORD_FORMAT = "polymt.json", 3  # in an export: what using it again needs
CTRANSLATE2_WEIGHTS = "model.bin"
ENCODER_MODULES = "modules.json"  # which every model of sentence-transformers has


def is_address(name: object) -> bool:
    return str(name).lower().startswith(("http://", "https://"))


def _write_byte_tokenizer(folder: Path) -> None:
    """For a model that another program tokenizes for. This one only names the languages, and measures a text."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    whole = tokenizers.Tokenizer(tokenizers.models.BPE({sign: id_ for id_, sign in enumerate(alphabet)}, []))
    whole.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    whole.decoder = tokenizers.decoders.ByteLevel()
    tags = {language: f"<2{language}>" for language in named_languages()}
    table = (
        Pieces.from_json(whole.to_str()).beginning_with(["<s>", "<pad>", "</s>", "<unk>"]).with_special(tags.values())
    )
    Tokenizer.from_table(table, tags, PromptTemplate({}, None, "text", "end", chat=[[], []]), folder)


def _server(address: str) -> SavedModel:
    try:
        parts = urlsplit(address)
        is_whole = parts.hostname and parts.fragment and parts.port != 0
    except ValueError:
        is_whole = False
    if not is_whole:
        raise PolymtError(
            f"{address} is no server's address. Write it as http://HOST:PORT/v1#NAME, with the model's name."
        )
    if parts.username or parts.query:
        raise PolymtError(f"{redacted(address)} has a login or parameters. Give the key in OPENAI_API_KEY instead.")
    return _taking_text(SERVER, History(imported=parts.fragment), address)


def _taking_text(architecture: str, history: History, address: str) -> SavedModel:
    folder = cache_folder(f"bytes:{named_languages()}")
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / ".lock"):
        if not (folder / "tokenizer").exists():
            _write_byte_tokenizer(folder / "tokenizer")
    config = ModelConfig.without_layers(architecture, len(Tokenizer(folder / "tokenizer")))
    return SavedModel(folder, config, history, {}, address=address)


def _sentence_encoder(folder: Path) -> SavedModel:
    """It is known by its weights, so it may move."""
    weights = sorted(path for pattern in ("*.safetensors", "*.bin") for path in folder.rglob(pattern))
    return _taking_text(
        SENTENCE_ENCODER, History(imported=fingerprint(list(map(checksum, weights)))), str(folder.resolve())
    )


def _ctranslate2(folder: Path) -> SavedModel:
    if not (folder / RECORD).is_file():
        raise PolymtError(
            f"{folder} is for CTranslate2, and lacks the {RECORD} that `polymt export` writes. Export it again."
        )
    record = read_versioned(folder / RECORD, RECORD_FORMAT)
    config = ModelConfig.without_layers(CTRANSLATE2, len(Tokenizer(folder / OWN_TOKENIZER)), record["max_length"])
    files = {CTRANSLATE2_WEIGHTS: TensorFile(record["checksum"], [])}
    return SavedModel(folder, config, History.from_json(upgrade_history(record["trained_on"])), files)


def _fetched(url: str) -> Path:
    """A run in an object store, without what only training needs."""
    stored = StoredFolder.at(url, "model")
    stored.folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(stored.folder / ".lock"):
        stored.fetch(lambda name: not (Path(name).name.startswith("optimizer-") or name.endswith(".tar")))
    return stored.folder


def _model_of_stage(folder: Path, is_for_run: bool) -> SavedModel | None:
    if not (folder / STAGE_RECORD).is_file():
        return None
    result = read_versioned(folder / STAGE_RECORD, RUN_FORMAT)["result"] or {}
    if "model" not in result:
        return next(map(SavedModel.open, reversed(checkpoint_folders(folder))), None)
    model = model_of(folder, result)
    return with_baseline(model, folder, result) if is_for_run else model


def find_model(name: str | PathLike[str]) -> SavedModel:
    """A stage stands for its result, or else its newest checkpoint; and a run for its latest such stage."""
    if is_address(name):
        return _server(str(name))
    path = _fetched(str(name)) if is_url(str(name)) else Path(name)
    if (path / DESCRIPTION).is_file():
        return SavedModel.open(path)
    if (path / CTRANSLATE2_WEIGHTS).is_file():
        return _ctranslate2(path)
    if (path / ENCODER_MODULES).is_file():
        return _sentence_encoder(path)
    if (path / RUN_RECORD).is_file():
        stages = [path / name for name in read_versioned(path / RUN_RECORD, RUN_FORMAT)["stages"]]
    elif (path / STAGE_RECORD).is_file():
        stages = [path]
    else:
        hint = ". It looks like a transformers model: `polymt import` it" if any(path.glob("*config.json")) else ""
        raise PolymtError(f"{path} is not a run folder, a stage's folder, a checkpoint or an imported model{hint}")
    for stage in reversed(stages):
        if model := _model_of_stage(stage, is_for_run=stage != path):
            return model
    if (path / INITIAL_MODEL).exists():
        return SavedModel.open(path / INITIAL_MODEL)
    raise PolymtError(f"{path} has no checkpoint yet")


def find_ensemble(names: Sequence[str | PathLike[str]]) -> SavedModel:
    first, *partners = map(find_model, names)
    return first.together_with(partners)
