"""The pretrained parts compute what transformers does, and no source depends on its neighbours in a batch."""

from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
import transformers

from polymt.core.errors import PolymtError
from polymt.data.batch import AttachedSources, Attachment
from polymt.models.config import ModelConfig
from polymt.models.model import Model, stored_name
from polymt.models.weights import InitialWeights
from polymt.multimodal.image_encoder import ImageConfig, ResNet
from polymt.multimodal.pretrained import pretrained
from polymt.multimodal.speech import as_whisper_scales
from polymt.multimodal.speech_encoder import SpeechConfig, WhisperEncoder
from polymt.multimodal.timeline import Timeline


def loaded(module, modality, part):
    module.load_state_dict(
        {name: part.weights(stored_name(f"{modality}.pretrained.{name}")) for name in module.state_dict()}
    )
    return module


def scrambled(model, folder):
    torch.manual_seed(0)
    for tensor in model.state_dict().values():
        if tensor.dim() == 1:
            tensor += 0.3 * torch.rand(tensor.shape)
    model.save_pretrained(folder)
    return model.eval()


def test_whispers_encoder(tmp_path):
    sizes = {"d_model": 24, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 96, "init_std": 0.2}
    config = transformers.WhisperConfig(**sizes, decoder_layers=1, decoder_attention_heads=2, decoder_ffn_dim=8)
    theirs = scrambled(transformers.WhisperModel(config), tmp_path).encoder
    part, levels = (
        pretrained("speech", str(tmp_path)),
        np.random.default_rng(0).integers(200, size=(3000, 80), dtype=np.uint8),
    )
    ours = loaded(WhisperEncoder(SpeechConfig(0, **part.sizes)), "speech", part)
    found = ours([levels[:8], levels], Timeline(np.array([2, 750]), 768, torch.device("cpu")))[2:752]
    expected = theirs(torch.from_numpy(as_whisper_scales(levels).T[None])).last_hidden_state
    torch.testing.assert_close(found, expected.reshape(750, -1), atol=1e-3, rtol=0)
    with pytest.raises(PolymtError, match="starts from a ResNet"):
        pretrained("image", str(tmp_path))


@pytest.mark.parametrize("kind", ["basic", "bottleneck"])
def test_a_resnet(kind, tmp_path):
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 24, 32], depths=[1, 2, 1, 1], layer_type=kind
    )
    theirs, part = scrambled(transformers.ResNetModel(config), tmp_path), pretrained("image", str(tmp_path))
    pixels = torch.randn(2, 64, 64, 3)
    expected = theirs(pixels.permute(0, 3, 1, 2)).last_hidden_state.permute(0, 2, 3, 1)
    torch.testing.assert_close(
        loaded(ResNet(ImageConfig(64, **part.sizes)), "image", part)(pixels), expected, atol=1e-3, rtol=1e-4
    )


@pytest.mark.parametrize("speech", [SpeechConfig(2), SpeechConfig(0, 1, 16, 2)])
def test_a_source_is_encoded_alike_in_any_batch(speech):
    shape = ModelConfig(20, 1, 1, 16, 24, 2, "pre", 8)
    shape, rng = (
        replace(
            shape, modalities={"speech": asdict(speech), "image": asdict(ImageConfig(64, 4, (1,) * 4, (4,) * 4, False))}
        ),
        np.random.default_rng(0),
    )
    model = Model(shape)
    model.load(InitialWeights(shape, 1))
    sizes = [(4, 80), (64, 64, 3), (200, 80), (36, 80), (64, 64, 3)]
    attachments = [
        Attachment(*(("speech", values, len(values) // 4) if values.ndim == 2 else ("image", values, 4)))
        for values in (rng.integers(256, size=size, dtype=np.uint8) for size in sizes)
    ]
    sources = AttachedSources.holding(attachments).wrapped([5], [2])
    alone = [model.encode(sources.take(np.array([at])))[:length] for at, length in enumerate(sources.lengths)]
    torch.testing.assert_close(model.encode(sources)[: len(sources.tokens)], torch.cat(alone), atol=1e-4, rtol=0)
