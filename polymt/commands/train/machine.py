"""What this machine has, and how fast it really trains a model."""

import time
from dataclasses import dataclass, replace
from typing import Any

import torch

from polymt.cluster.workers import usable_cores
from polymt.devices import pick_device
from polymt.planning.duration import flops_here
from polymt.train.job import TrainJob
from polymt.train.rank import Rank
from polymt.train.team import launch_here

_SHARE_TO_MEASURE, _MOST_SECONDS, _MOST_STEPS = 0.015, 6, 200
_SCALING = 0.8  # of each further GPU's speed; assumed


@dataclass(frozen=True)
class Machine:
    device: str  # as the user chose it
    gpus: int
    cores: int
    flops: float  # all of it, in large products
    has_fast_bf16: bool

    @classmethod
    def here(cls, choice: str) -> "Machine":
        device = pick_device(choice)
        gpus = torch.cuda.device_count() if device.type == "cuda" else 0
        has_fast_bf16 = not gpus and torch.cpu._is_avx512_bf16_supported()
        cores = min(usable_cores(), torch.get_num_threads())
        return cls(choice, gpus, cores, flops_here(device) * max(gpus, 1), has_fast_bf16)

    @property
    def cluster(self) -> dict[str, Any]:
        return {"workers": self.gpus, "zero": 1} if self.gpus > 1 else {"device": self.device}

    def __str__(self) -> str:
        count, unit = (self.gpus, "GPU") if self.gpus else (self.cores, "core")
        return f"{count} {unit}{'s' * (count > 1)}"

    def tokens_per_second(self, job: TrainJob, seconds_left: float) -> float:
        """On the job's own batches, with random weights."""
        with launch_here(replace(job, init=None), "cuda" if self.gpus else "cpu") as team:
            team.start(Rank.train, range(1, 3)).wait()  # the first steps set up kernels and memory
            began, tokens = time.perf_counter(), 0
            for step in range(3, 3 + _MOST_STEPS):
                tokens += int(team.start(Rank.train, range(step, step + 1)).wait()[0].tokens.sum())
                if (seconds := time.perf_counter() - began) > min(_SHARE_TO_MEASURE * seconds_left, _MOST_SECONDS):
                    break
        return tokens / seconds * (1 + _SCALING * max(self.gpus - 1, 0))
