"""A tokenizer of pictures: each pixel becomes the nearest of a few colours (Chen et al. 2020).

A picture reaches it as a line of hexadecimal colours, so all that handles text handles pictures too.
"""

import json
from collections.abc import Sequence

import numpy as np

from polymt.core.config.languages import NO_LANGUAGE
from polymt.core.config.recipe import TokenizerSpec
from polymt.core.errors import PolymtError
from polymt.core.seeds import generator
from polymt.data.text.pieces import Pieces
from polymt.data.text.template import PromptTemplate

SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", f"<2{NO_LANGUAGE}>"]
_MOST_COLOURS, _PIXELS_SAMPLED, _ROUNDS = 4096, 50_000, 20
_LINES_SAMPLED = 10_000


def _colours_in(line: str) -> np.ndarray:
    try:
        return np.frombuffer(bytes.fromhex(line), np.uint8).reshape(-1, 3).astype(np.float32)
    except ValueError:
        raise PolymtError("this model's tokenizer is a palette, which reads pictures and no text") from None


def _nearest(pixels: np.ndarray, colours: np.ndarray) -> np.ndarray:
    return np.argmin((colours**2).sum(axis=1) - 2 * pixels @ colours.T, axis=1)


def _train_colours(lines: Sequence[str], count: int, picture_size: int) -> bytes:
    """By k-means, from distinct colours."""
    if count > _MOST_COLOURS:
        raise PolymtError(f"a palette has at most {_MOST_COLOURS:,} colours. Set tokenizer.vocab_size, as to 512.")
    rng = generator("palette")
    pixels = rng.permutation(_colours_in("".join(lines[:_LINES_SAMPLED])))[:_PIXELS_SAMPLED]
    colours = rng.permutation(np.unique(pixels, axis=0))[:count]
    for _ in range(_ROUNDS):
        nearest = _nearest(pixels, colours)
        for number in np.unique(nearest):
            colours[number] = pixels[nearest == number].mean(axis=0)
    names = sorted({colour.tobytes().hex() for colour in np.rint(colours).astype(np.uint8)})
    return json.dumps({"picture_size": picture_size, "colours": names}).encode()


class Palette:
    def __init__(self, content: bytes) -> None:
        saved = json.loads(content)
        self.fixed_length = saved["picture_size"] ** 2
        self.names = self.spellings = [*SPECIAL, *saved["colours"]]
        self.special = set(range(len(SPECIAL)))
        self._colours = _colours_in("".join(saved["colours"]))

    @staticmethod
    def train(lines: Sequence[str], spec: TokenizerSpec) -> tuple[bytes, PromptTemplate]:
        template = PromptTemplate({NO_LANGUAGE: SPECIAL.index(f"<2{NO_LANGUAGE}>")}, SPECIAL.index("<mask>"))
        return _train_colours(lines, spec.vocab_size, spec.picture_size), template

    def encode(self, lines: list[str]) -> list[list[int]]:
        return [(_nearest(_colours_in(line), self._colours) + len(SPECIAL)).tolist() for line in lines]

    def decode(self, texts: list[list[int]]) -> list[str]:
        return ["".join(self.names[id_] for id_ in ids if id_ not in self.special) for ids in texts]

    def table(self) -> Pieces:
        raise PolymtError("a palette cannot be adapted or exported. `tokenizer.path` uses it as it is.")
