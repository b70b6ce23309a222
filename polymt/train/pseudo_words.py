"""The first pass of ERNIE-M's back-translation masked language modelling (Ouyang et al. 2021).

The model reads a clean text with masks after it, and fills them all at once with pieces of another language. It then
learns to predict the text's own masked tokens beside those.
"""

from dataclasses import replace

import numpy as np
import torch

from polymt.decode.shortlist import piece_counts
from polymt.devices import upload
from polymt.model.heads import Predictions
from polymt.ragged import ranges
from polymt.seeds import generator
from polymt.stream.batch import NO_LABEL, Batch
from polymt.text.tokenizer import Tokenizer
from polymt.train.job import TrainJob
from polymt.train.learner import Learner

TASK = "btmlm"


class PseudoWords:
    def __init__(self, job: TrainJob, learner: Learner) -> None:
        self._learner, self._groups, tokenizer = learner, job.plan.groups, Tokenizer(job.plan.tokenizer)
        corpora = list({id(stream.corpus): stream.corpus for stream in job.plan.streams}.values())
        self._languages, self._mask = sorted({target for _, target in self._groups}), tokenizer.mask
        counts = np.array([piece_counts(language, corpora, len(tokenizer)) for language in self._languages])
        counts[:, np.setdiff1d(np.arange(len(tokenizer)), tokenizer.text_ids)] = 0
        # The encoder has no tag to ask for a language with, so it may use only pieces that are commoner in that one.
        self._shares = upload((counts / counts.sum(1, keepdims=True)).astype(np.float32), learner.device)

    def extend(self, batch: Batch, key: tuple[int | str, ...]) -> Batch:
        rows = np.flatnonzero([self._groups[group][0] == TASK for group in batch.groups])
        own = batch.take(rows)
        if own.masked_labels is None or not np.any(own.source.tokens == self._mask):
            return batch
        clean = own.source.with_tokens(
            np.where(own.masked_labels.tokens == NO_LABEL, own.source.tokens, own.masked_labels.tokens)
        )
        blanks, model, device = np.flatnonzero(clean.tokens == self._mask), self._learner.model, self._learner.device
        languages = np.array([self._languages.index(self._groups[group][1]) for group in own.groups])
        others = (languages + generator(*key, TASK).integers(1, len(self._languages), len(own))) % len(self._languages)
        read_in, written_in = (upload(each.repeat(clean.lengths)[blanks], device) for each in (languages, others))

        heads = model.get_submodule("predictions")
        assert isinstance(heads, Predictions) and heads.masked
        with self._learner.not_learning():
            logits = model.output.predictor()(heads.masked(model.encode(clean)[upload(blanks, device)]))
            chosen = logits.masked_fill(self._shares[written_in] <= self._shares[read_in], -torch.inf).argmax(1)
        tokens = batch.source.tokens.copy()
        tokens[ranges(batch.source.starts[rows], clean.lengths)[blanks]] = chosen.cpu().numpy()
        return replace(batch, source=batch.source.with_tokens(tokens))
