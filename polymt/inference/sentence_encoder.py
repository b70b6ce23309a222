"""A pretrained multilingual sentence encoder, such as LaBSE, as a judge for mining and filtering."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from polymt.core.devices import pick_device
from polymt.core.errors import PolymtError, require


@lru_cache(maxsize=1)
def _loaded(folder: Path, device: str) -> Any:
    require("sentence_transformers", "encoder")
    import transformers
    from sentence_transformers import SentenceTransformer

    transformers.utils.logging.disable_progress_bar()
    try:
        return SentenceTransformer(str(folder), device=pick_device(device).type, local_files_only=True)
    except (OSError, ValueError, ImportError) as error:
        raise PolymtError(f"cannot load the sentence encoder in {folder}: {str(error).splitlines()[0]}") from None


def encode_sentences(folder: Path, lines: Sequence[str], device: str) -> np.ndarray:
    """[lines, width], each of length 1."""
    return _loaded(folder, device).encode(
        list(lines), batch_size=64, normalize_embeddings=True, show_progress_bar=False
    )


def similarities(folder: Path, first: Sequence[str], second: Sequence[str], device: str) -> np.ndarray:
    """Each pair's cosine, less 1 so that the best rating is 0 here too. One with an empty side gets minus infinity."""
    cosines = np.einsum("lw,lw->l", *(encode_sentences(folder, lines, device) for lines in (first, second)))
    return np.where([bool(a and b) for a, b in zip(first, second, strict=True)], np.minimum(cosines - 1, 0), -np.inf)
