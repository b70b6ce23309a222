"""Using transformers."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from polymt.core.errors import require
from polymt.models.config import ModelConfig


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    require("transformers")
    import transformers

    log = transformers.utils.logging
    verbosity, had_bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*sacremoses")  # Marian's tokenizer asks for it, and never uses it
            yield transformers
    finally:
        log.set_verbosity(verbosity)
        if had_bars:
            log.enable_progress_bar()


def auto_class(transformers: Any, config: ModelConfig) -> Any:
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForMaskedLM if config.encoder_layers else transformers.AutoModelForCausalLM
