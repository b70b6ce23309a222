"""The model that `model.init` names, and the run's own copy of it, fitted to the run's tokenizer."""

from dataclasses import asdict, replace
from pathlib import Path

from polymt.config.recipe import Recipe
from polymt.config.schema import Config
from polymt.console import warn
from polymt.convert.from_transformers import is_hub_name
from polymt.convert.named import is_at_hand, named_model
from polymt.errors import PolymtError
from polymt.files import read_versioned, write_json, written_aside
from polymt.layout import INITIAL_MODEL, RUN_FORMAT
from polymt.store.resize import write_fitted
from polymt.store.saved import SavedModel
from polymt.text.tokenizer import Tokenizer

_ORIGIN = "origin.json"


def models_to_download(config: Config) -> list[str]:
    starting = [config.model.init] if config.model.init and not (config.run_dir / INITIAL_MODEL).exists() else []
    return [name for name in [*starting, *config.teachers] if is_hub_name(name) and not is_at_hand(name)]


def _own_copy(name: str, folder: Path) -> SavedModel:
    """The run no longer needs the original, which may have been trained further or deleted."""
    origin = read_versioned(folder / _ORIGIN, RUN_FORMAT)
    if (name != origin["name"] or is_at_hand(name)) and named_model(name).fingerprint != origin["fingerprint"]:
        if name != origin["name"]:
            raise PolymtError(f"this run began from {origin['name']}, not from {name}. Use another run_dir.")
        warn(f"{name} has changed since this run began from it. The run keeps to its own copy, {folder}")
    return SavedModel.open(folder)


def _with_fewer_layers(model: SavedModel, decoder_layers: int | None) -> SavedModel:
    """A student that starts as its teacher's first layers learns much sooner (Shleifer and Rush 2020)."""
    shape = model.shape
    if decoder_layers and decoder_layers < shape.decoder_layers and shape.architecture == "transformer":
        return replace(model, shape=replace(shape, decoder_layers=decoder_layers))
    return model


def starting_model(config: Config) -> SavedModel | None:
    """The run's own copy, once it has one."""
    name, own = config.model.init, config.run_dir / INITIAL_MODEL
    if not name:
        return None
    model = _own_copy(name, own) if own.exists() else _with_fewer_layers(named_model(name), config.model.decoder_layers)
    model.require_weights()
    shape = asdict(model.shape)
    for key, trait in config.model.traits.items():
        if trait != shape[key]:
            raise PolymtError(f"the config sets the {key} to {trait}, but {name} has {shape[key]}. Leave it out.")
    for key, size in config.model.sizes.items():
        if not shape[key]:
            continue  # a stack that the model lacks may be added
        if size > shape[key] if key == "max_length" else size != shape[key]:
            raise PolymtError(f"the config sets the {key} to {size}, but {name} has {shape[key]}. Leave it out.")
    try:
        config.cluster.check_layers(model.shape.encoder_layers + model.shape.decoder_layers)
    except ValueError as error:
        raise PolymtError(f"{name}: {error}") from None
    return model


def tokenizer_source(config: Config, model: SavedModel | None) -> Path | None:
    """The folder of the model whose tokenizer the config's recipe adapts."""
    if model is None and isinstance(config.data, Recipe) and config.data.tokenizer.adapt:
        model = named_model(config.data.tokenizer.adapt)
    return model.folder if model else None


def check_tokenizer(tokenizer: Tokenizer, model: SavedModel, config: Config) -> None:
    if not tokenizer.derives_from(model.tokenizer):
        raise PolymtError(
            f"the data's tokenizer does not come from that of {config.model.init}. Give `data` a recipe, or prepare "
            f"it with tokenizer.adapt={config.model.init}"
        )


def fitted_copy(model: SavedModel, tokenizer: Tokenizer, config: Config) -> SavedModel:
    own = config.run_dir / INITIAL_MODEL
    check_tokenizer(tokenizer, model, config)
    if not own.exists():
        if (kept := model.shape.decoder_layers) < (had := SavedModel.open(model.folder).shape.decoder_layers):
            warn(
                f"this run keeps {kept} of the {had} decoder layers of {config.model.init}, so the model needs training"
            )
        with written_aside(own) as aside:
            write_fitted(model, tokenizer, aside)
            origin = {"format": RUN_FORMAT, "name": config.model.init, "fingerprint": model.fingerprint}
            write_json(aside / _ORIGIN, origin)
    copy = SavedModel.open(own)
    if copy.tokenizer.fingerprint != tokenizer.fingerprint:
        raise PolymtError(f"the data has another tokenizer than this run began with, in {own}. Use another run_dir.")
    return copy
