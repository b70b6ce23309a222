"""What Inductor makes of polymt's compiled regions for a GPU, as JSON: python -m tests.gpu.inductor_findings WHAT SM"""

from tests.gpu.fake_gpu import CUDA, FakeGpu  # isort: skip

import json
import sys
from dataclasses import replace

import numpy as np
import torch

from polymt.core.config.model import ModelSpec
from polymt.core.config.schema import Cluster
from polymt.core.config.stages import Search
from polymt.core.ragged import Ragged
from polymt.data.batch import ENCODER_TOKENS, Batch
from polymt.inference.search.beam import LogitConstraints
from polymt.inference.search.slots import SlotSearch
from polymt.models.base import CacheCapacity
from polymt.models.config import ModelConfig
from polymt.models.head import OutputTable, divergence
from polymt.models.kernels.options import KernelOptions
from polymt.models.layers.parts import padded_table
from polymt.models.model import Model, Stack
from polymt.training.engines.plain import PlainEngine
from polymt.training.planning import memory_per_worker, partitioner_for
from polymt.training.self_check import checked_kernel_options
from tools.count_traffic import COMPILED, count_step, job_for, take_step

LARGE = ModelConfig.of(ModelSpec(preset="large", max_length=1024), 250_027)
ONE_BLOCK_EACH = replace(LARGE, encoder_layers=1, decoder_layers=1)


def recompilations(gpu, job, first=None):
    engine = PlainEngine(job, CUDA, replace(COMPILED, varlen=True))
    if first:
        take_step(engine, job, *first)
    before = len(gpu.compiled)
    for tokens, length in ((30, 30), (2000, 20), (6000, 1000), (65_000, 500)):
        take_step(engine, job, tokens, length)
    return len(gpu.compiled) - before


def of_training(gpu):
    """A step of `large`, steps of other sizes, and the check at start-up beside the plan for 256 small GPUs."""
    job, found = job_for(LARGE, batch_tokens=4_194_304), {}
    cluster = Cluster(workers=256, zero=1)
    split = partitioner_for(job.model_config, job.stage, cluster, 16 << 30)
    found["planned_bytes"] = memory_per_worker(job.model_config, job.stage, cluster, split, "cuda").total
    count_step(gpu, job, 32_768, 480)
    found |= {"bytes": gpu.bytes.total() - gpu.bytes["matmuls"], "kernels": gpu.kernels.total()}
    found |= {"compilations": len(gpu.compiled), "recompilations": recompilations(gpu, job_for(ONE_BLOCK_EACH))}

    texts, wanted = (
        Ragged.of(np.full((split.micro_batch_tokens // 480, 478), 5).tolist()),
        replace(COMPILED, varlen=True),
    )
    gpu.any_value = 0.0  # so every difference is
    with gpu.peak_bytes() as peak:
        found["check_passes"] = (
            checked_kernel_options(job, CUDA, wanted, Batch.of(texts, texts, ENCODER_TOKENS)) == wanted
        )
    return found | {"check_bytes": peak[0], "compiled_by_check": len(gpu.compiled) - found["compilations"]}


def of_other_regions(gpu):
    """Post-norm blocks with LoRA and without dropout, the consistency loss, and the step of search."""
    shape = replace(ONE_BLOCK_EACH, norm="post", encoder_layers=0)
    job = replace(job_for(shape, lora={"rank": 8}), dropout=0.0)
    found = {"recompilations": recompilations(gpu, job, first=(1000, 20))}

    weight = torch.empty(250_027, 1024, device=CUDA)
    for rows in (1280, 40_000, 64):
        sides, table = (
            torch.empty(2, rows, 1024, device=CUDA),
            OutputTable(weight, padded_table(weight, torch.bfloat16), COMPILED),
        )
        divergence(*sides, table, sides[0, :, 0])
    found["of_consistency"] = sum(region.startswith("other") for region, _ in gpu.compiled)

    model, before = Model(ONE_BLOCK_EACH), len(gpu.compiled)
    model.load_for_search(job_for(ONE_BLOCK_EACH).weights, CUDA, torch.bfloat16)
    model.configure(KernelOptions(kernels=True), torch.bfloat16)
    with torch.no_grad():
        slots = SlotSearch(
            model,
            CacheCapacity(1024, 256, 4096, 1 << 17, 2),
            LogitConstraints(Search(), [0], scored=True),
            1,
            compiled=True,
        )
        for _ in range(2):
            gpu.kernels.clear()
            slots.step(256)
    found |= {"of_search": len(gpu.compiled) - before, "kernels_in_search": gpu.kernels.total()}
    return found | {"on_the_host": sum("async_compile.cpp" in source for _, source in gpu.compiled)}


def with_faults(gpu):
    """As polymt once was: the residual stream is in float32, and Inductor may choose its kernels by the rows."""
    Stack.residual_dtype = property(lambda _: torch.float32, lambda *_: None)
    job = job_for(replace(LARGE, encoder_layers=0, decoder_layers=1))
    engine = PlainEngine(job, CUDA, COMPILED)
    torch._inductor.config.triton.mix_order_reduction_non_strict_mode = False
    take_step(engine, job, 2000, 20)
    before = len(gpu.compiled)
    take_step(engine, job, 32_768, 480)
    recompiled = len(gpu.compiled) - before
    count_step(gpu, job_for(LARGE), 32_768, 480)
    return {"recompilations": recompiled, "bytes": gpu.bytes.total() - gpu.bytes["matmuls"]}


if __name__ == "__main__":
    with FakeGpu(int(sys.argv[2])) as fake:
        print(json.dumps(globals()[sys.argv[1]](fake)))
