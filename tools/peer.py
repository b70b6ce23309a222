"""transformers' MBart in the shape of a polymt model, trained on polymt's batches."""

import numpy as np
import torch
from torch.nn import functional
from transformers import MBartConfig, MBartForConditionalGeneration

from polymt.core.devices import pick_dtype
from polymt.core.ragged import Ragged
from polymt.data.batch import NO_LABEL, Batch, Step, cut_evenly
from polymt.data.text.pieces import BOS, EOS, PAD
from polymt.training.job import TrainJob
from polymt.training.optim.base import learning_rate


def padded(texts: Ragged, padding: int) -> torch.Tensor:
    rows = np.full((len(texts), texts.lengths.max()), padding, np.int64)
    rows[np.arange(rows.shape[1]) < texts.lengths[:, None]] = texts.tokens
    return torch.from_numpy(rows)


def buckets_of(step: Step, count: int) -> list[Batch]:
    """Each micro-batch as length-sorted parts, which cuts a peer's padding."""
    parts = [(batch, cut_evenly(np.arange(len(batch)), batch.sizes(), count)) for batch in step.micro_batches]
    return [batch.take(rows) for batch, runs in parts for rows in runs if len(rows)]


def mbart_like(job: TrainJob, device: str) -> torch.nn.Module:
    """With fused attention, except for bf16 on CPUs, where that is slow."""
    shape = job.model_config
    config = MBartConfig(
        vocab_size=shape.vocab_size,
        d_model=shape.width,
        encoder_layers=shape.encoder_layers,
        decoder_layers=shape.decoder_layers,
        encoder_ffn_dim=shape.feed_forward,
        decoder_ffn_dim=shape.feed_forward,
        encoder_attention_heads=shape.heads,
        decoder_attention_heads=shape.heads,
        max_position_embeddings=shape.max_length,
        dropout=job.dropout,
        scale_embedding=True,
        bos_token_id=BOS,
        pad_token_id=PAD,
        eos_token_id=EOS,
        decoder_start_token_id=EOS,
        attn_implementation="eager" if device == "cpu" and job.stage.precision == "bf16" else "sdpa",
    )
    torch.manual_seed(job.seed)
    return MBartForConditionalGeneration(config)


class Peer:
    """It gets fused AdamW, and each step in `buckets`."""

    def __init__(self, job: TrainJob, device: str = "cpu", model: torch.nn.Module | None = None) -> None:
        self.job, self.buckets, self._device = job, 4, torch.device(device)
        self.model = (model or mbart_like(job, device)).to(device)
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        betas, stage = (job.stage.beta1, job.stage.beta2), job.stage
        self._optimizer = torch.optim.AdamW(trained, stage.lr, betas, stage.epsilon, stage.weight_decay, fused=True)

    def train(self, step: Step, number: int) -> float:
        stage, total, dtype = self.job.stage, 0.0, pick_dtype(self.job.stage.precision, self._device)
        self.model.train()
        for part in buckets_of(step, self.buckets):
            source, target = (padded(side, PAD).to(self._device) for side in (part.source, part.decoder_input))
            with torch.autocast(self._device.type, dtype, enabled=dtype != torch.float32):
                loss = functional.cross_entropy(
                    self.model(source, source != PAD, target, use_cache=False).logits.flatten(0, 1),
                    padded(part.labels, NO_LABEL).flatten().to(self._device),
                    ignore_index=NO_LABEL,
                    reduction="sum",
                    label_smoothing=stage.label_smoothing,
                )
            (loss / step.tokens).backward()
            total += loss.detach() / step.tokens
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), stage.clip_norm, foreach=True)
        self._optimizer.param_groups[0]["lr"] = learning_rate(stage, number)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return float(total)
