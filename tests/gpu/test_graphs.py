"""Training, the optimizer and the search as emulated CUDA graphs, and faults that the emulation must notice."""

import numpy as np
import pytest
import torch

from polymt.core.config.stages import Search
from polymt.data.batch import BatchPartitioner
from polymt.data.loader.windows import Windows
from polymt.inference.search.beam import LogitConstraints
from polymt.inference.search.slots import SlotSearch, SlotSearches
from polymt.models.kernels.options import KernelOptions
from polymt.training.engines.plain import PlainEngine
from polymt.training.module import Packer
from polymt.training.self_check import checked_kernel_options
from tests.gpu.emulated_graphs import emulate_graphs
from tests.inference.test_search import ALL_BUT_WORDS, assert_same, plainly, request_for, seats_for, sources_of
from tests.models.test_transformer import KERNELS, random_model
from tests.support import small_train_job

CPU, GRAPHS = torch.device("cpu"), KernelOptions(kernels=True, graphs=True)


def training(job):
    """Each step's loss and gradient norm. The rate of dropout changes, and then changes back."""
    engine, pack, rows = (
        PlainEngine(job, CPU, GRAPHS),
        Packer(job.model_config, job.stage, few_shapes=True).for_training,
        [],
    )
    steps = Windows(job.plan, BatchPartitioner(micro_batch_tokens=200)).steps(0, 0).after(0)
    for number, step in zip(range(1, 9), steps, strict=False):
        dropout = 0.1 if 3 < number < 7 else 0.2
        batches = [pack(each, (number, at), dropout, 1 / step.tokens) for at, each in enumerate(step.micro_batches)]
        result = engine.train(batches, lr=0.001 * number)
        rows.append((result.loss_sums.sum(), result.grad_norm))
    return np.array(rows)


@pytest.mark.parametrize(
    "settings", [{"precision": "bf16", "consistency": 0.25}, {"optimizer": "muon", "activation_checkpointing": True}]
)
def test_replayed_passes_and_updates_train_exactly_as_their_python_does(toy_data, monkeypatch, settings):
    job = small_train_job(toy_data, **settings)
    monkeypatch.setattr("polymt.models.kernels.matmul._cpu_prefers_onednn", lambda: False)  # as the emulation does
    expected, recorded = training(job), emulate_graphs(monkeypatch)
    assert training(job) == pytest.approx(expected, rel=1e-6)
    assert sum(graph.replays for graph in recorded) >= 7 + 8, "of the update, and of passes"


def with_the_rate_on_the_host(monkeypatch):
    update = PlainEngine._update
    monkeypatch.setattr(PlainEngine, "_update", lambda self, lr: update(self, float(np.asarray(lr))))


def with_gradients_that_are_replaced(monkeypatch):
    monkeypatch.setattr(
        torch.optim.Optimizer,
        "zero_grad",
        lambda self, **_: [setattr(p, "grad", torch.zeros_like(p)) for p in self.state],
    )


def test_the_emulation_finds_planted_faults_in_training(toy_data, monkeypatch):
    job = small_train_job(toy_data)
    expected = training(job)
    with_the_rate_on_the_host(monkeypatch)
    assert training(job) == pytest.approx(expected, rel=1e-4), "without graphs it does no harm"
    emulate_graphs(monkeypatch)
    assert training(job) != pytest.approx(expected, rel=1e-2)
    with_gradients_that_are_replaced(monkeypatch)
    with pytest.raises(RuntimeError, match="freed"):
        training(job)


@pytest.mark.parametrize("has_fault", [False, True])
def test_the_check_at_start_up_gives_up_only_graphs_that_are_wrong(toy_data, monkeypatch, has_fault):
    job = small_train_job(toy_data, dropout=0.1)
    recorded, batch = (
        emulate_graphs(monkeypatch),
        next(Windows(job.plan, BatchPartitioner()).steps(0, 0).after(0)).micro_batches[0],
    )
    if has_fault:
        with_the_rate_on_the_host(monkeypatch)
    assert checked_kernel_options(job, CPU, GRAPHS, batch) == (KERNELS if has_fault else GRAPHS)
    assert any(graph.replays for graph in recorded)


@pytest.mark.parametrize("options", [{"beam": 3, "no_repeat_ngram": 2}, {"beam": 1}, {"beam": 2, "contrast": 0.1}])
@torch.inference_mode()
def test_replayed_search_finds_what_the_plain_search_finds_and_records_only_once(monkeypatch, options):
    model, recorded, sources = (
        random_model(kernel_options=KERNELS),
        emulate_graphs(monkeypatch),
        sources_of(*range(1, 13)),
    )
    request = request_for(sources, [5, 12, 9] * 4, *[sources.take(np.arange(12)[::-1])] * ("contrast" in options))
    constraints, slot_searches, counts = (
        LogitConstraints(Search(**options), ALL_BUT_WORDS, scored=True),
        SlotSearches(model, GRAPHS, 1 << 22),
        set(),
    )
    for rows in (np.arange(12), np.array([4]), np.arange(12)[::-1]):
        part = request.take(rows)
        assert_same(slot_searches.search(part, constraints), plainly(model, part, constraints))
        counts.add(len(recorded))
    assert len(counts) == 1 and len(recorded) > 1 and all(graph.replays for graph in recorded)


@torch.inference_mode()
def test_the_emulation_finds_planted_faults_in_search(monkeypatch):
    model, request = random_model(kernel_options=KERNELS), request_for(sources_of(3, 20, 7), [9] * 3)
    constraints, add, step = LogitConstraints(Search(), ALL_BUT_WORDS, scored=True), SlotSearch.add, SlotSearch.step
    emulate_graphs(monkeypatch)

    def add_and_replace(self, request):
        self._limits = self._limits.clone()
        return add(self, request)

    monkeypatch.setattr(SlotSearch, "add", add_and_replace)
    (slots := seats_for(model, request, constraints)).search(request)
    with pytest.raises(RuntimeError, match="freed"):
        slots.search(request)
    monkeypatch.setattr(SlotSearch, "step", lambda self, slots: step(self, slots) if self._given else None)
    with pytest.raises(RuntimeError, match="not permitted"):
        seats_for(model, request, constraints).search(request)
