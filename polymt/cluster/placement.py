"""Which rank each worker gets, and which GPUs it sees."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple


class Place(NamedTuple):
    node: str
    gpu: str | None  # as Ray names it


def _gpu_order(gpu: str | None) -> tuple[int, str]:
    return len(gpu or ""), gpu or ""  # 10 comes after 9, and UUIDs have an order too


def in_rank_order(places: Sequence[Place]) -> list[int]:
    """Neighbours share a node. Within it they follow their GPUs, or NCCL may permute what it gathers."""
    return sorted(range(len(places)), key=lambda index: (places[index].node, _gpu_order(places[index].gpu)))


def environments(places: Sequence[Place], on_amd: bool = False) -> list[dict[str, str]]:
    """For ranks at these places. Each sees all the team's GPUs on its node, or NCCL may hang looking for its peers."""
    sharing, result = Counter(places), []
    for rank, place in enumerate(places):
        variables = {"RANK": str(rank), "WORLD_SIZE": str(len(places)), "LOCAL_RANK": "0"}
        if place.gpu is not None:
            visible = sorted((str(other.gpu) for other in sharing if other.node == place.node), key=_gpu_order)
            variables |= {"CUDA_VISIBLE_DEVICES": ",".join(visible), "LOCAL_RANK": str(visible.index(place.gpu))}
            if on_amd:  # ROCm obeys this one before CUDA's, and Ray has set it to one GPU
                variables["HIP_VISIBLE_DEVICES"] = variables["CUDA_VISIBLE_DEVICES"]
            if sharing[place] > 1:  # NCCL allows that only to ranks that seem to be on different machines
                variables["NCCL_HOSTID"] = f"rank-{rank}"
        result.append(variables)
    return result
