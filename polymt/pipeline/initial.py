"""The model that `model.init` names, and the run's own copy of it, fitted to the run's tokenizer."""

from dataclasses import asdict, replace
from pathlib import Path

from polymt.convert.from_transformers import is_at_hand, is_hub_name, named_model
from polymt.core.config.recipe import Recipe
from polymt.core.config.schema import Config
from polymt.core.console import warn
from polymt.core.errors import PolymtError
from polymt.core.files import (
    INITIAL_MODEL,
    RUN_FORMAT,
    RUN_RECORD,
    atomic_write,
    read_versioned,
    run_holding,
    write_json,
)
from polymt.data.shards.manifest import MANIFEST, PreparedData
from polymt.data.text.tokenizer import Tokenizer
from polymt.models.io.edit import write_fitted
from polymt.models.io.saved import SavedModel

ORIGIN = "origin.json"


def models_to_download(config: Config) -> list[str]:
    starting = [config.model.init] if config.model.init and not (config.run_dir / INITIAL_MODEL).exists() else []
    return [name for name in [*starting, *config.teachers] if is_hub_name(name) and not is_at_hand(name)]


def _own_copy(name: str, folder: Path) -> SavedModel:
    """The run no longer needs the original, which may have been trained further or deleted."""
    origin = read_versioned(folder / ORIGIN, RUN_FORMAT)
    if (name != origin["name"] or is_at_hand(name)) and named_model(name).fingerprint != origin["fingerprint"]:
        if name != origin["name"]:
            raise PolymtError(f"this run began from {origin['name']}, not from {name}. Use another run_dir.")
        warn(f"{name} has changed since this run began from it. The run keeps to its own copy, {folder}")
    return SavedModel.open(folder)


def _with_fewer_layers(model: SavedModel, decoder_layers: int | None) -> SavedModel:
    """A student that starts as its teacher's first layers learns much sooner (Shleifer and Rush 2020)."""
    model_config = model.config
    if decoder_layers and decoder_layers < model_config.decoder_layers and model_config.architecture == "transformer":
        return replace(model, config=replace(model_config, decoder_layers=decoder_layers))
    return model


def starting_model(config: Config) -> SavedModel | None:
    """The run's own copy, once it has one."""
    name, copy_folder = config.model.init, config.run_dir / INITIAL_MODEL
    if not name:
        return None
    model = (
        _own_copy(name, copy_folder)
        if copy_folder.exists()
        else _with_fewer_layers(named_model(name), config.model.decoder_layers)
    )
    model.require_weights()
    model_config = asdict(model.config)
    for key, trait in config.model.traits.items():
        if trait != model_config[key]:
            raise PolymtError(
                f"the config sets the {key} to {trait}, but {name} has {model_config[key]}. Leave it out."
            )
    for key, size in config.model.sizes.items():
        if not model_config[key]:
            continue  # a stack that the model lacks may be added
        if size > model_config[key] if key == "max_length" else size != model_config[key]:
            raise PolymtError(f"the config sets the {key} to {size}, but {name} has {model_config[key]}. Leave it out.")
    try:
        config.cluster.check_layers(model.config.encoder_layers + model.config.decoder_layers)
    except ValueError as error:
        raise PolymtError(f"{name}: {error}") from None
    return model


def data_behind(model: SavedModel) -> list[PreparedData]:
    """What it was trained on, as far as that is at hand: in its run, in the run that that began from, and so on."""
    found, run = dict[Path, PreparedData](), run_holding(model.folder)
    while run and run not in found and (run / "data" / MANIFEST).is_file():
        found[run] = PreparedData.load(run / "data")
        origin = run / INITIAL_MODEL / ORIGIN
        run = run_holding(Path(read_versioned(origin, RUN_FORMAT)["name"]) / RUN_RECORD) if origin.exists() else None
    return [data for data in found.values() if all(Path(c.folder, c.shards[0].file).exists() for c in data.corpora)]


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
    if tokenizer.template.layout != model.tokenizer.template.layout:
        raise PolymtError(
            f"the data was prepared with another target_tag or source_tag than {config.model.init} was trained with. "
            f"Give `data` a recipe, or prepare it with tokenizer.adapt={config.model.init}"
        )


def fitted_copy(model: SavedModel, tokenizer: Tokenizer, config: Config) -> SavedModel:
    copy_folder = config.run_dir / INITIAL_MODEL
    check_tokenizer(tokenizer, model, config)
    if not copy_folder.exists():
        if (kept := model.config.decoder_layers) < (had := SavedModel.open(model.folder).config.decoder_layers):
            warn(
                f"this run keeps {kept} of the {had} decoder layers of {config.model.init}, so the model needs training"
            )
        with atomic_write(copy_folder) as temporary:
            write_fitted(model, tokenizer, temporary)
            origin = {"format": RUN_FORMAT, "name": config.model.init, "fingerprint": model.fingerprint}
            write_json(temporary / ORIGIN, origin)
    copy = SavedModel.open(copy_folder)
    if copy.tokenizer.fingerprint != tokenizer.fingerprint:
        raise PolymtError(
            f"the data has another tokenizer than this run began with, in {copy_folder}. Use another run_dir."
        )
    return copy
