"""Front ends turn recordings and pictures into rows, in the places that a source keeps for them."""

from functools import partial

from torch import Tensor

from polymt.config.languages import IMAGE, SPEECH
from polymt.devices import upload
from polymt.media.pictures import PIXELS_PER_ROW
from polymt.model.dropout import Dropout
from polymt.model.front_ends.image import ImageFrontEnd
from polymt.model.front_ends.speech import SpeechFrontEnd
from polymt.model.seams import Flow, Layer, Pass
from polymt.model.shape import ImageShape, Shape, SpeechShape
from polymt.stream.media_rows import MediumRows

_KEPT_PER_PIXEL = 200  # numbers, by a ResNet-18 that is trained


def _filled(source: Tensor, medium: MediumRows, made: Tensor) -> Tensor:
    """A front end runs even on nothing, because the engines agree only if every parameter gets a gradient."""
    return source.index_copy(0, upload(medium.rows, source.device), made[: len(medium.rows)])


def _hear(front_end: SpeechFrontEnd, flow: Flow, run: Pass, dropout: Dropout | None) -> Flow:
    rows, carried = front_end(run.inputs.media.speech, run.inputs.device, dropout)
    return Flow(_filled(flow.hidden, run.inputs.media.speech, rows), carried=carried)


def _see(front_end: ImageFrontEnd, flow: Flow, run: Pass, dropout: Dropout | None) -> Flow:
    return Flow(
        _filled(flow.hidden, run.inputs.media.image, front_end(run.inputs.media.image, run.inputs.device, dropout))
    )


def _speech_layer(shape: Shape, speech: SpeechShape) -> Layer:
    whisper_rows = 2 * speech.whisper_layers  # it runs at twice the rate
    return Layer(
        SPEECH,
        partial(SpeechFrontEnd, shape, speech),
        _hear,
        "encoder",
        cost=(6 + 15 * speech.layers) * shape.width**2 + 12 * whisper_rows * speech.whisper_width**2,
        drops_out=True,
        kept_numbers=(12 + 40 * speech.layers) * shape.width + 20 * whisper_rows * speech.whisper_width,
    )


def _image_layer(shape: Shape, image: ImageShape) -> Layer:
    return Layer(
        IMAGE,
        partial(ImageFrontEnd, shape, image),
        _see,
        "encoder",
        cost=shape.width * image.widths[-1] + 4 * 9 * 512**2 * sum(image.depths) // 2,
        drops_out=True,
        kept_numbers=_KEPT_PER_PIXEL * PIXELS_PER_ROW**2 * (1 + 2 * image.has_bottlenecks),
    )


def with_front_ends(layers: list[Layer], shape: Shape) -> list[Layer]:
    """Before the encoder's first block. Speech is first, so that all later parts of a pipeline get what it carries."""
    own = [_speech_layer(shape, shape.speech)] if shape.speech else []
    own += [_image_layer(shape, shape.image)] if shape.image else []
    at = next((at for at, layer in enumerate(layers) if layer.is_block), 0)
    return [*layers[:at], *own, *layers[at:]]
