"""The kernels that a GPU would run for a training step, and the bytes that they would move. It needs no GPU.

    python -m tools.count_traffic [--preset large] [--vocabulary 250027] [--tokens 32768] [--length 480]

The step is the real engine's, on fake tensors. Inductor counts for the compiled regions, and its rule is applied to all
other operators: a kernel reads each input once, and writes each output once. It needs a C++ compiler.
"""

from tests.gpu.fake_gpu import CUDA, FakeGpu  # isort: skip

import argparse
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from polymt.core.config.model import ModelSpec
from polymt.core.config.stages import TrainStage
from polymt.core.console import print_table
from polymt.core.ragged import Ragged
from polymt.data.batch import ENCODER_TOKENS, Batch
from polymt.models.config import ModelConfig
from polymt.models.kernels.options import KernelOptions
from polymt.training.engines.plain import PlainEngine
from polymt.training.job import TrainJob
from polymt.training.module import Packer

COMPILED = KernelOptions(kernels=True, compiled=True)


def job_for(shape: ModelConfig, **settings: object) -> TrainJob:
    stage = TrainStage(kind="train", steps=1, **settings)
    return TrainJob("count", stage, 1, shape, 0.1, SimpleNamespace(groups=[0]), [], "")


def take_step(engine: PlainEngine, job: TrainJob, tokens: int, length: int) -> None:
    texts = Ragged.of(np.full((tokens // length, length - 2), 5).tolist())
    engine.train(
        [
            Packer(job.model_config, job.stage, few_shapes=False).for_training(
                Batch.of(texts, texts, ENCODER_TOKENS), (), job.dropout, 1.0
            )
        ],
        0.1,
    )


def count_step(gpu: FakeGpu, job: TrainJob, tokens: int, length: int) -> PlainEngine:
    """The second step is counted, since the first also sets things up."""
    engine = PlainEngine(job, CUDA, COMPILED)
    for _ in range(2):
        gpu.bytes.clear()
        gpu.kernels.clear()
        take_step(engine, job, tokens, length)
    return engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", default="large")
    parser.add_argument("--vocabulary", type=int, default=250_027)
    parser.add_argument("--tokens", type=int, default=32_768, help="on each side")
    parser.add_argument("--length", type=int, default=480, help="of each sequence")
    parser.add_argument("--capability", type=int, choices=[80, 90], default=90)
    parser.add_argument("--source", type=Path, help="a folder for the code that Inductor writes")
    options = parser.parse_args()

    job = job_for(ModelConfig.of(ModelSpec(preset=options.preset, max_length=512), options.vocabulary))
    with FakeGpu(options.capability) as gpu:
        count_step(gpu, job, options.tokens, options.length)
    parts = [
        (part, gpu.kernels[part], moved) for part, moved in gpu.bytes.most_common() if moved > gpu.bytes.total() / 2000
    ]
    parts.append(("all", gpu.kernels.total(), gpu.bytes.total()))
    parts.append(("all but matmuls", *(counts.total() - counts["matmuls"] for counts in (gpu.kernels, gpu.bytes))))
    rows = [[part, f"{kernels:,}", f"{moved / 1e9:.1f}"] for part, kernels, moved in parts]
    print_table(
        f"A step on sm_{options.capability}, with {len(gpu.compiled)} compilations", ["", "kernels", "GB"], rows
    )
    for number, (region, source) in enumerate(gpu.compiled if options.source else []):
        (options.source / f"{number} {region}.py").write_text(source)


if __name__ == "__main__":
    main()
