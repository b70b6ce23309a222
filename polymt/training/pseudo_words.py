"""The first pass of ERNIE-M's back-translation masked language modelling (Ouyang et al. 2021).

The model reads a clean text with masks after it, and fills them all at once with pieces of another language. It then
learns to predict the text's own masked tokens beside those.
"""

from dataclasses import replace

import numpy as np
import torch

from polymt.core.devices import upload
from polymt.core.ragged import ranges
from polymt.core.seeds import generator
from polymt.data.batch import NO_LABEL, Batch
from polymt.data.text.tokenizer import Tokenizer
from polymt.inference.search.searcher import piece_counts
from polymt.training.job import TrainJob
from polymt.training.module import TrainModule

TASK = "btmlm"


class PseudoWords:
    def __init__(self, job: TrainJob, train_module: TrainModule) -> None:
        self._train_module, self._groups, tokenizer = train_module, job.plan.groups, Tokenizer(job.plan.tokenizer)
        corpora = list({id(stream.corpus): stream.corpus for stream in job.plan.streams}.values())
        self._languages, self._mask = sorted({target for _, target in self._groups}), tokenizer.mask
        counts = np.array([piece_counts(language, corpora, len(tokenizer)) for language in self._languages])
        counts[:, np.setdiff1d(np.arange(len(tokenizer)), tokenizer.text_ids)] = 0
        # The encoder has no tag to ask for a language with, so it may use only pieces that are commoner in that one.
        self._shares = upload((counts / counts.sum(1, keepdims=True)).astype(np.float32), train_module.device)

    def extend(self, batch: Batch, key: tuple[int | str, ...]) -> Batch:
        rows = np.flatnonzero([self._groups[group][0] == TASK for group in batch.groups])
        of_task = batch.take(rows)
        if of_task.masked_labels is None or not np.any(of_task.source.tokens == self._mask):
            return batch
        clean = of_task.source.with_tokens(
            np.where(of_task.masked_labels.tokens == NO_LABEL, of_task.source.tokens, of_task.masked_labels.tokens)
        )
        blanks = np.flatnonzero(clean.tokens == self._mask)
        model = self._train_module.model
        device = self._train_module.device
        languages = np.array([self._languages.index(self._groups[group][1]) for group in of_task.groups])
        others = (languages + generator(*key, TASK).integers(1, len(self._languages), len(of_task))) % len(
            self._languages
        )
        read_in, written_in = (upload(vector.repeat(clean.lengths)[blanks], device) for vector in (languages, others))

        with self._train_module.not_learning():
            logits = model.head.predictor()(
                model.head.task_heads["masked"](model.encode(clean)[upload(blanks, device)])
            )
            chosen = logits.masked_fill(self._shares[written_in] <= self._shares[read_in], -torch.inf).argmax(1)
        tokens = batch.source.tokens.copy()
        tokens[ranges(batch.source.starts[rows], clean.lengths)[blanks]] = chosen.cpu().numpy()
        return replace(batch, source=batch.source.with_tokens(tokens))
