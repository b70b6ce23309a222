"""Eole's Transformer or LSTM, and its trainer in the shape of a polymt model, on polymt's batches."""

import tempfile

import torch
from eole.config.run import TrainConfig
from eole.inputters.inputter import dict_to_vocabs
from eole.models.model import get_model_class
from eole.trainer import build_trainer
from eole.utils import Statistics
from eole.utils.optimizers import Optimizer
from peer import buckets_of, padded

from polymt.data.batch import Step
from polymt.data.text.pieces import EOS, PAD
from polymt.models.config import ModelConfig
from polymt.training.job import TrainJob


def _layers(shape: ModelConfig) -> dict:
    if shape.architecture == "lstm":  # Luong's, with input feeding
        return {
            "architecture": "custom",
            "encoder": {"encoder_type": "brnn", "layers": shape.encoder_layers},
            "decoder": {"decoder_type": "rnn", "layers": shape.decoder_layers, "global_attention": "dot"},
            "embeddings": {"word_vec_size": shape.width, "position_encoding_type": None},
        }
    return {
        "architecture": "transformer",
        "encoder": {"encoder_type": "transformer", "layers": shape.encoder_layers},
        "decoder": {"decoder_type": "transformer", "layers": shape.decoder_layers},
        "heads": shape.heads,
        "transformer_ff": shape.feed_forward,
        "mlp_activation_fn": shape.activation,
        "embeddings": {"word_vec_size": shape.width, "position_encoding_type": "SinusoidalInterleaved"},
    }


class EolePeer:
    """It gets fused attention, no attention dropout, one shared table, and each step in `buckets`."""

    def __init__(self, job: TrainJob, device: str = "cpu") -> None:
        shape, self.buckets = job.model_config, 3
        pieces = ["<s>", "<blank>", "</s>", "<unk>", *map(str, range(4, shape.vocab_size))]
        specials = dict(zip(["bos_token", "pad_token", "eos_token", "unk_token"], pieces, strict=False))
        vocabs = dict_to_vocabs({"src": pieces, "tgt": pieces, "specials": specials})
        with tempfile.NamedTemporaryFile() as unread:
            config = TrainConfig(
                data={"corpus": {"path_src": unread.name, "path_tgt": unread.name}},
                src_vocab=unread.name,
                share_vocab=True,
                model=_layers(shape)
                | {"hidden_size": shape.width, "share_embeddings": True, "share_decoder_embeddings": True},
                training={
                    "optim": "adamw",
                    "learning_rate": 1e-4,
                    "max_grad_norm": job.stage.clip_norm,
                    "label_smoothing": job.stage.label_smoothing,
                    "dropout": [job.dropout],
                    "attention_dropout": [0.0],
                    "compute_dtype": "fp32",
                    "self_attn_backend": "pytorch",
                    "param_init_method": "xavier_uniform",
                },
            )
        self.model = get_model_class(config.model).for_training(config.model, vocabs, config.training, device_id=-1)
        self._trainer = build_trainer(config, -1, self.model, vocabs, Optimizer.from_config(self.model, config))

    def train(self, step: Step, number: int) -> float:
        batches = [
            {
                "src": padded(part.source, PAD),
                "srclen": torch.from_numpy(part.source.lengths),
                "tgt": padded(part.decoder_input.wrapped(after=[EOS]), PAD),
                "sco": torch.ones(len(part)),
                "cid": ["corpus"] * len(part),
                "cid_line_number": [0] * len(part),
            }
            | dict.fromkeys(["images", "prefix_len"])
            for part in buckets_of(step, self.buckets)
        ]
        self._trainer._train_step(batches, step.tokens, statistics := Statistics(), Statistics())
        return statistics.xent()
