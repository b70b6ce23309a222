"""What a config can name. Each entry is MODULE:NAME and is imported on first use, so checking a name needs no torch."""

from collections.abc import Iterator, Mapping
from pkgutil import resolve_name
from typing import Any


class Registry(Mapping[str, Any]):
    def __init__(self, **homes: str) -> None:
        self._homes = homes

    def __getitem__(self, name: str) -> Any:
        return resolve_name(self._homes[name])

    def __contains__(self, name: object) -> bool:
        return name in self._homes

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)


# Subclasses of `Architecture`, in models/model.py.
ARCHITECTURES = Registry(
    transformer="polymt.models.transformer.architecture:Transformer",
    lstm="polymt.models.rnn:Lstm",
    conv="polymt.models.conv:ConvS2S",
)
# Each is an `OptimizerKind`, in training/optim/base.py.
OPTIMIZERS = Registry(adamw="polymt.training.optim.adamw:AdamW", muon="polymt.training.optim.muon:Muon")
# Each is a `Task`, in data/objectives/tasks.py.
TEXT_TASKS = Registry(
    translate="polymt.data.objectives.tasks:translate",
    denoise="polymt.data.objectives.tasks:denoise",
    span_corruption="polymt.data.objectives.tasks:span_corruption",
    lm="polymt.data.objectives.tasks:lm",
    prefix_lm="polymt.data.objectives.tasks:prefix_lm",
    mlm="polymt.data.objectives.tasks:mlm",
    tlm="polymt.data.objectives.tasks:tlm",
    camlm="polymt.data.objectives.tasks:camlm",
    span_boundary="polymt.data.objectives.tasks:span_boundary",
    next_sentence="polymt.data.objectives.tasks:next_sentence",
    btmlm="polymt.data.objectives.tasks:btmlm",
)

# The other packages reach `multimodal` through the registries below, and in no other way.

# Each is a `Modality`, in data/modalities.py: how a kind of file is read and stored.
MODALITIES = Registry(speech="polymt.multimodal.speech:Speech", image="polymt.multimodal.image:Pictures")
# Modules that fill a source's placeholder positions: see `Model.add_modality`.
MODALITY_ENCODERS = Registry(
    speech="polymt.multimodal.speech_encoder:SpeechEncoder", image="polymt.multimodal.image_encoder:ImageEncoder"
)
# Tasks for sources that are files. One that is also in TEXT_TASKS trains on both kinds of corpus.
MODALITY_TASKS = Registry(
    translate="polymt.multimodal.tasks:translate",
    tlm="polymt.multimodal.tasks:tlm",
    w2v_bert="polymt.multimodal.tasks:w2v_bert",
    matching="polymt.multimodal.tasks:matching",
    ctc="polymt.multimodal.tasks:ctc",
)
# Heads that a task can ask for, each with a loss of its own: see `Head.forward`.
AUXILIARY_HEADS = Registry(
    codes="polymt.multimodal.speech_heads:CodePrediction", ctc="polymt.multimodal.speech_heads:CtcHead"
)
# Each is a `Vocabulary`, in data/text/tokenizer.py, and is stored as TYPE.json.
TOKENIZER_TYPES = Registry(palette="polymt.multimodal.palette:Palette")
# What commands and stages do with such sources.
MULTIMODAL = Registry(
    add_encoders="polymt.multimodal.pretrained:add_encoders",
    fetch_encoders="polymt.multimodal.pretrained:fetch_encoders",
    backend="polymt.multimodal.inference:FileBackend",
    translate_files="polymt.multimodal.inference:translate_media",
    complete_files="polymt.multimodal.inference:complete_pictures",
)
