"""Where the decoder looks while it writes given outputs."""

from typing import cast

import numpy as np
import torch

from polymt.decode.searcher import Searcher
from polymt.decode.steppers import Request
from polymt.devices import upload
from polymt.model.network import Model
from polymt.model.seams import JoinableStepper
from polymt.ragged import Ragged

_ROWS_EACH = 8  # to keep batches small, since all of a sentence's tokens go through at once


def _weights(model: Model, request: Request, inputs: Ragged) -> list[np.ndarray]:
    """For each sentence, [the decoder's inputs, the longest source]."""
    stepper, count = model.start(request.room(1)), len(request)
    stepper.read(*request.framings[0])
    watched, owners = stepper.watch_attention(), np.arange(count).repeat(inputs.lengths)
    if model.shape.is_joinable:
        tokens, positions, sentences = upload(np.stack([inputs.tokens, inputs.positions, owners]), model.device)
        cast(JoinableStepper, stepper).use_rows(sentences)
        stepper.step(tokens, positions, sentences)
        return np.split(watched[0].cpu().numpy(), inputs.starts[1:])
    by_position, sentences = np.zeros((inputs.lengths.max(), count), np.int64), torch.arange(count, device=model.device)
    by_position[inputs.positions, owners] = inputs.tokens
    for position, tokens in enumerate(upload(by_position, model.device)):
        stepper.step(tokens, torch.full_like(tokens, position), sentences)
    return list(torch.stack(list(watched), dim=1).cpu().numpy())


def attention_of(searcher: Searcher, sources: Ragged, outputs: Ragged, source: str | None, to: str) -> list[np.ndarray]:
    """For each pair, [the output's tokens, the framed source's tokens]. Neither may be too long for the model."""
    frame, found = searcher.tokenizer.frame(source, to), dict[int, np.ndarray]()
    framed, first = sources.framed(frame.before_source, frame.after_source), len(frame.opening) - 1
    request = Request([(framed, Ragged.empty(len(sources)).framed(frame.opening))], outputs.lengths)

    def watch() -> None:
        for rows in searcher.batches(np.maximum(sources.lengths, outputs.lengths), _ROWS_EACH):
            weights = _weights(searcher.model, request.take(rows), outputs.take(rows).framed(frame.opening))
            for row, own in zip(rows, weights, strict=True):
                found[row] = own[first : first + outputs.lengths[row], : framed.lengths[row]]

    searcher.run(watch)
    return [found[row] for row in range(len(sources))]
