"""CUDA graphs on a CPU, with their rules.

Recording notes each operator with the addresses of its tensors, and leaves all memory as it was. Replaying runs those
operators on those addresses, without any of the Python that called them. So a value that was taken from the host stays
as it was recorded, and a tensor that was replaced is not seen.
"""

import weakref
from collections import ChainMap

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from polymt.inference.search import searcher
from polymt.models.kernels import matmul, options
from polymt.models.layers.dropout import Dropout
from polymt.models.transformer.architecture import Transformer

_NEED_THE_HOST = ("_local_scalar_dense", "item", "is_nonzero", "nonzero", "masked_select", "equal", "lift_fresh")


class _Address:
    """A graph does not keep the memory that it was given."""

    def __init__(self, x):
        self._memory, self._dtype = weakref.ref(x.untyped_storage()), x.dtype
        self._layout = x.storage_offset(), x.shape, x.stride()

    def tensor(self):
        if (memory := self._memory()) is None:
            raise RuntimeError("a graph uses memory that has been freed")
        return torch.empty(0, dtype=self._dtype).set_(memory, *self._layout)


class EmulatedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.replays, self._calls = 0, []
        self._own, self._before = (
            {},
            {},
        )  # by id: the memory that it allocated, and all other with a copy of its content

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.__name__.partition(".")[0] in _NEED_THE_HOST:
            raise RuntimeError(f"{operator} is not permitted while a graph is being recorded")
        for memory in (x.untyped_storage() for x in tree_leaves((arguments, options)) if torch.is_tensor(x)):
            if id(memory) not in self._own and id(memory) not in self._before:
                self._before[id(memory)] = memory, memory.clone()
        operands = tree_map_only(torch.Tensor, _Address, (arguments, options or {}))
        result, made = operator(*arguments, **options or {}), {}
        for place, x in enumerate(tree_leaves(result)):
            if torch.is_tensor(x) and id(memory := x.untyped_storage()) not in ChainMap(self._own, self._before):
                self._own[id(memory)], made[place] = memory, _Address(x)
        if made or (operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags):
            self._calls.append((operator, operands, made))
        return result

    def record(self, work):
        try:
            with self:
                work()
        finally:
            for memory, content in self._before.values():
                memory.copy_(content)
            self._before = {}

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        for operator, operands, made in self._calls:
            arguments, options = tree_map_only(_Address, _Address.tensor, operands)
            result = tree_leaves(operator(*arguments, **options))
            for place, address in made.items():
                address.tensor().copy_(result[place])


def emulate_graphs(monkeypatch, on_record=lambda graph: None):
    """From now on, a CPU takes the GPU's path. Returns the list that each recorded graph joins."""
    recorded = []

    def run_and_record(_, work):
        work()
        (graph := EmulatedGraph()).record(work)
        recorded.append(graph)
        on_record(graph)
        return graph

    monkeypatch.setattr(options.GraphRecorder, "run_and_record", run_and_record)
    for module in (options, searcher):
        monkeypatch.setattr(module, "has_graphs", lambda device: True)
    # A CPU's own short cuts read the host's values, or are not operators.
    monkeypatch.setattr(Dropout, "mask", Dropout.gathered)
    monkeypatch.setattr(Transformer, "prepare_for_search", lambda self, model: None)
    monkeypatch.setattr(matmul, "_cpu_prefers_onednn", lambda: False)
    return recorded
