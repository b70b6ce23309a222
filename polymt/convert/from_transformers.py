"""Import transformers' MBart, M2M100 and Bart, with their tokenizers and tag schemes."""

from pathlib import Path
from typing import Any

import regex
import torch
from torch import Tensor

from polymt.config.languages import language_if_any
from polymt.console import say, warn
from polymt.convert.agreement import check_transformers, generation_settings
from polymt.convert.names import (
    FAMILIES,
    ORIGINAL,
    RECORD,
    RECORD_FORMAT,
    UNUSED_POSITIONS,
    quiet_transformers,
    shape_of,
    tensor_names,
)
from polymt.corpus.download import remote_errors
from polymt.errors import PolymtError
from polymt.files import read_versioned, remove, written_aside
from polymt.model.shape import Shape
from polymt.store.history import History
from polymt.store.saved import SavedModel
from polymt.store.tensors import write_tensors
from polymt.text.pieces import BOS, Pieces
from polymt.text.tokenizer import Scheme, Tokenizer

# By tokenizer class: what its tags look like, and where they go in the encoder's and decoder's input.
_SCHEMES = {
    "MBartTokenizer": (r"([a-z]{2}_[A-Z]{2})", "text end source", "target"),
    "MBart50Tokenizer": (r"([a-z]{2}_[A-Z]{2})", "source text end", "end target"),
    "NllbTokenizer": (r"([a-z]{3}_[A-Z][a-z]{3})", "source text end", "end target"),
    "M2M100Tokenizer": (r"__([a-z]{2,3})__", "source text end", "end target"),
}
_FIRST_PIECES = ["<s>", "<pad>", "</s>", "<unk>"]
_MEANT = {"ns": "nso"}  # M2M100's code for Northern Sotho


def _table(tokenizer: Any, rows: int) -> Pieces:
    """With one piece for each row of the embedding."""
    if hasattr(tokenizer, "backend_tokenizer"):
        table = Pieces.from_json(tokenizer.backend_tokenizer.to_str())
    elif hasattr(tokenizer, "lang_token_to_id"):
        vocabulary = tokenizer.encoder | tokenizer.lang_token_to_id
        table = Pieces.from_sentencepiece(tokenizer.sp_model.serialized_model_proto(), vocabulary)
        table = table.with_special(tokenizer.lang_token_to_id)
    else:
        raise PolymtError(f"polymt does not know its tokenizer, {type(tokenizer).__name__}")
    if table.names[:4] != _FIRST_PIECES:
        raise PolymtError(f"its vocabulary begins {' '.join(table.names[:4])}, not {' '.join(_FIRST_PIECES)}")
    table = table.with_special(_FIRST_PIECES)
    if set(table.names[rows:]) - table.special:
        raise PolymtError(f"its tokenizer has {len(table.names):,} pieces, and its model only {rows:,}")
    spare = (f"<unused_{id_}>" for id_ in range(len(table.names), rows))
    return table.only(set(table.names[:rows])).with_special(spare)


def _scheme(tokenizer: Any, table: Pieces, model_type: str) -> tuple[dict[str, str], Scheme]:
    """Each language's tag, and where tags go."""
    kind = type(tokenizer).__name__.removesuffix("Fast")
    if kind not in _SCHEMES:
        if model_type != "bart":
            raise PolymtError(f"polymt does not know how its tokenizer, {kind}, marks languages")
        return {"en": table.names[BOS]}, Scheme({}, None)  # Bart's <s> stands just where a tag would
    pattern, encoder, decoder = _SCHEMES[kind]
    tags: dict[str, str] = {}
    for match in filter(None, map(regex.compile(pattern).fullmatch, table.names)):
        language = language_if_any(_MEANT.get(match[1], match[1]))
        if language is None or language in tags:
            warn(f"the tag {match[0]} cannot be used: it names no language, or the same as another tag")
        else:
            tags[language] = match[0]
    if not tags:
        raise PolymtError("its vocabulary has no language tags")
    is_legacy = getattr(tokenizer, "legacy_behaviour", False)
    return tags, Scheme({}, None, "text end source" if is_legacy else encoder, decoder)


def _tensors(model: Any, shape: Shape) -> dict[str, Tensor]:
    theirs, tensors = model.state_dict(), {}
    copies = ["lm_head.weight", "model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight"]
    if not all(torch.equal(theirs[name], theirs["model.shared.weight"]) for name in copies):
        raise PolymtError("its embeddings and output layer are not tied")
    if "final_logits_bias" in theirs and theirs["final_logits_bias"].any():
        raise PolymtError("its final_logits_bias is not zero")
    for name, parts in tensor_names(shape).items():
        tensor = torch.cat([theirs[part] for part in parts])
        if name.endswith(".table"):  # the unused rows are kept so that exporting gives the same tensors back
            tensors[f"{name}/unused"], tensor = tensor[:UNUSED_POSITIONS].clone(), tensor[UNUSED_POSITIONS:].clone()
        tensors[name] = tensor
    return tensors


def _load(transformers: Any, name: str) -> tuple[Any, Any]:
    safely = {"trust_remote_code": False}
    with remote_errors("read it"):
        settings = transformers.PreTrainedConfig.get_config_dict(name)[0]
        if settings.get("model_type") not in FAMILIES:
            found = (settings.get("architectures") or [settings.get("model_type")])[0]
            what = f"it is a {found}" if found else "it has no config.json that names an architecture"
            raise PolymtError(f"{what}, and polymt imports MBart, M2M100 (also NLLB) and Bart")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **safely)
        model, report = transformers.AutoModelForSeq2SeqLM.from_pretrained(
            name, dtype=torch.float32, weights_only=True, output_loading_info=True, **safely
        )
    if missing := sorted(set(report["missing_keys"]) - {"final_logits_bias"}):
        raise PolymtError(f"it lacks {len(missing)} tensors, such as {missing[0]}")
    return model, tokenizer


def _convert(transformers: Any, name: str, folder: Path) -> None:
    model, theirs = _load(transformers, name)
    shape = shape_of(model.config)
    table = _table(theirs, shape.vocab_size)
    if len(table.names) - len(table.special) < 8:  # transformers makes an empty tokenizer when its files are absent
        raise PolymtError("it has no tokenizer files")
    if (Path(name) / RECORD).is_file():
        record = read_versioned(Path(name) / RECORD, RECORD_FORMAT)
        scheme, history = Scheme(**record["scheme"]), History.from_json(record["trained_on"])
        tags = {language: table.names[id_] for language, id_ in scheme.tags.items()}
    else:
        tags, scheme = _scheme(theirs, table, model.config.model_type)
        history = History(imported=Path(name).resolve().name if Path(name).exists() else name)
    folder.mkdir()
    tokenizer = Tokenizer.from_table(table.with_special(tags.values()), tags, scheme, folder / "made")
    theirs.save_pretrained(tokenizer.folder / ORIGINAL)
    files = write_tensors(folder / "weights-00000.safetensors", _tensors(model, shape))
    SavedModel(folder, shape, history, files).describe(tokenizer.folder)
    remove(tokenizer.folder)
    saved = SavedModel.open(folder)
    model.generation_config = transformers.GenerationConfig(**generation_settings(saved))
    check_transformers(saved, model, theirs)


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
