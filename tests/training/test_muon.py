"""Muon against torch's own."""

import pytest
import torch

from polymt.core.config.training import TrainSettings
from polymt.core.registry import OPTIMIZERS
from polymt.training.engines.plain import whole_places
from polymt.training.optim.base import ParameterLayout

SIZES = {"encoder_0.feed_in.weight": (24, 8), "encoder_0.self_qkv.weight": (24, 8), "embedding.weight": (9, 8)}


@pytest.mark.parametrize("scale", [1, 0.25])
def test_it_follows_torchs_muon_on_each_projection_and_adamw_on_the_rest(scale):
    torch.manual_seed(0)
    settings, kind = TrainSettings(lr=0.1, muon_scale=scale), OPTIMIZERS["muon"]()
    ours = {name: torch.nn.Parameter(torch.zeros(size)) for name, size in SIZES.items()}
    groups = kind.groups({name: weight.shape for name, weight in ours.items()})
    optimizer = kind.build(groups, ours, settings)
    kind.note_layout(optimizer, ParameterLayout([whole_places(group, ours) for group in groups]))
    optimizer.state.update(
        {ours[name]: kind.fresh_state(group, ours[name], 0) for group in groups for name in group.weights}
    )

    theirs = [torch.nn.Parameter(torch.zeros(rows, 8)) for rows in (24, 8, 8, 8, 9)]
    references = [
        torch.optim.Muon(theirs[:4], lr=0.1 * scale, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[4:], lr=0.1, betas=(0.9, 0.98), weight_decay=0.01),
    ]
    for _ in range(4):
        gradients = torch.randn(57, 8)
        for weights in (list(ours.values()), theirs):
            for weight, gradient in zip(weights, gradients.split(list(map(len, weights))), strict=True):
                weight.grad = gradient.clone()
        for each in (optimizer, *references):
            each.step()
    found, expected = torch.cat(list(ours.values())), torch.cat(theirs)
    assert (found - expected)[:48].norm() < 0.05 * expected[:48].norm(), "torch orthogonalizes in bf16"
    torch.testing.assert_close(found[48:], expected[48:])
