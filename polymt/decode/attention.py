"""Where the decoder looks while it writes given outputs."""

import numpy as np
import torch

from polymt.decode.searcher import Searcher
from polymt.decode.steppers import Request
from polymt.ragged import Ragged


def attention_of(searcher: Searcher, sources: Ragged, outputs: Ragged, source: str | None, to: str) -> list[np.ndarray]:
    """For each pair, [the output's tokens, the framed source's tokens]. Neither may be too long for the model."""
    frame, found = searcher.tokenizer.frame(source, to), dict[int, np.ndarray]()
    opening = len(frame.opening)
    for rows in searcher.batches(np.maximum(sources.lengths, outputs.lengths), 1):
        framed, written = sources.take(rows).framed(frame.before_source, frame.after_source), outputs.take(rows)
        request = Request([(framed, Ragged.empty(len(rows)).framed(frame.opening))], written.lengths)
        inputs = np.zeros((opening + written.lengths.max(), len(rows)), np.int64)
        inputs[opening + written.positions, np.arange(len(rows)).repeat(written.lengths)] = written.tokens
        with torch.inference_mode():
            stepper, sentences = searcher.model.start(request.room(1)), torch.arange(len(rows), device=searcher.device)
            stepper.read(*request.framings[0])
            watched = stepper.watch_attention()
            for position, tokens in enumerate(torch.from_numpy(inputs).to(searcher.device)):
                stepper.step(tokens, torch.full_like(tokens, position), sentences)
        weights = torch.stack(list(watched[opening - 1 :]), dim=1).cpu().numpy()
        for row, own, written_length, length in zip(rows, weights, written.lengths, framed.lengths, strict=True):
            found[row] = own[:written_length, :length]
    return [found[row] for row in range(len(sources))]
