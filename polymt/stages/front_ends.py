"""The front ends that a train stage adds to its model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from polymt.config.languages import IMAGE, SPEECH
from polymt.config.model import ImageSpec, ModelSpec, SpeechSpec
from polymt.config.stages import TrainStage
from polymt.convert.front_ends import Pretrained, pretrained
from polymt.errors import PolymtError
from polymt.model.shape import ImageShape, Shape, SpeechShape
from polymt.stream.mixture import Stream


def starting_points(spec: ModelSpec) -> dict[str, str]:
    """By medium, the pretrained models that the config names or has by default."""
    named = {SPEECH: (spec.speech or SpeechSpec()).init, IMAGE: (spec.image or ImageSpec()).init}
    return {medium: name for medium, name in named.items() if name}


def with_front_ends_for(
    streams: Sequence[Stream], stage: TrainStage, shape: Shape, spec: ModelSpec, run_dir: Path
) -> tuple[Shape, dict[Path, Pretrained]]:
    """Also the new ones' pretrained parts, by where the run keeps its copy."""
    if not (media := {stream.medium for stream in streams if stream.medium}):
        return shape, {}
    if shape.architecture != "transformer":
        raise PolymtError("recordings and pictures need `architecture: transformer`")
    if stage.reads_own_output:
        raise PolymtError(f"{stage.reads_own_output} is for text. Leave out recordings and pictures with `corpora`.")
    new, parts = {medium for medium in media if not getattr(shape, medium)}, {}
    if new and stage.lora:
        raise PolymtError("`lora` cannot train a new front end")
    for medium in new & starting_points(spec).keys():
        copy = run_dir / f"initial.{medium}"
        parts[medium] = copy, Pretrained(copy) if copy.exists() else pretrained(medium, starting_points(spec)[medium])
    sizes = {medium: part.sizes for medium, (_, part) in parts.items()}
    if SPEECH in new:
        shape = replace(shape, speech=SpeechShape((spec.speech or SpeechSpec()).layers, **sizes.get(SPEECH, {})))
    if IMAGE in new:
        shape = replace(shape, image=ImageShape((spec.image or ImageSpec()).size, **sizes[IMAGE]))
    if shape.w2v_head and shape.speech and (shape.speech.whisper_layers or not shape.speech.layers):
        raise PolymtError("w2v_bert needs the ConvNet and Conformer layers. Whisper would hear what is hidden.")
    return shape, dict(parts.values())
