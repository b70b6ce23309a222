"""The GPU path against the CPU's. `make gpu-check` runs these, and they need neither Ray nor DeepSpeed."""

import pytest
import torch

import polymt as api
from polymt.config.objectives import TASKS
from polymt.model.layers import Pass
from polymt.model.packing import pack
from tests.model.test_transformer import CPU, random_batch, random_model
from tests.support import metrics, small_job

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = torch.device("cuda")


def gradient(model, device, dtype=None, compiled=False):
    model.zero_grad()
    with torch.autocast("cuda", dtype, enabled=dtype is not None):
        loss = model(Pass(pack(random_batch([(5, 9), (30, 12), (70, 80)]), 2, device), compiled=compiled))[0]
    loss.backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize(("dtype", "compiled"), [(None, False), (torch.bfloat16, False), (torch.bfloat16, True)])
def test_gradients_agree_with_the_cpus(dtype, compiled):
    expected = gradient(random_model(width=64), CPU)
    found = gradient(random_model(width=64).to(GPU), GPU, dtype, compiled).cpu()
    assert (found - expected).norm() < (0.05 if dtype else 1e-3) * expected.norm()


def test_a_micro_batch_never_waits_for_the_gpu():
    model = random_model(width=64).to(GPU)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = gradient(model, GPU, torch.bfloat16)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert found.isfinite().all()


def test_every_task_trains_and_decodes_as_on_the_cpu(toy_folder, toy_data, tmp_path):
    stages = {
        "main": {"tasks": dict.fromkeys(TASKS, 1) | {"translate": 8}, "steps": 60},
        "scores": {"kind": "evaluate"},
    }
    runs = {}
    for device in ("cpu", "cuda"):
        job = small_job(toy_folder, tmp_path / device, model={"width": 64}, cluster={"device": device}, stages=stages)
        runs[device] = [row["loss"] for row in metrics(api.run(job))]
    assert runs["cuda"] == pytest.approx(runs["cpu"], rel=0.05)
    lines = toy_data.test[0].lines("en")
    on_cpu, on_gpu = (api.Translator.load(tmp_path / "cpu", device=device).n_best(lines, "de", 1) for device in runs)
    assert [best[0][1] for best in on_gpu] == pytest.approx([best[0][1] for best in on_cpu], abs=0.2)
