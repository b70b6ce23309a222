"""The compiled kernel against torch's, one sequence at a time."""

import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from polymt.model.groups import Offsets
from polymt.model.short_attention import LONGEST, SlotTables, attend_short, kernel

needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
LENGTH = st.integers(0, 40) | st.just(LONGEST)


def offsets(lengths):
    return Offsets(torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32), max(lengths))


def one_by_one(query, key_value, queries, keys, causal):
    pairs = zip(query.permute(1, 2, 0, 3).split(queries, 2), key_value.permute(1, 2, 0, 3).split(keys, 2), strict=True)
    outputs = [functional.scaled_dot_product_attention(q, kv[:1], kv[1:], is_causal=causal) for q, kv in pairs]
    return torch.cat(outputs, 2)[0].transpose(0, 1).flatten(1)


@needs_compiler
@settings(max_examples=60)
@given(st.lists(st.tuples(LENGTH, LENGTH), max_size=5), st.sampled_from([1, 7, 24, 64]), st.booleans(), st.booleans())
def test_outputs_and_gradients_equal_torchs(lengths, width, causal, threaded):
    queries, keys = zip(*lengths, (3, 3), strict=True)
    keys, threads = queries if causal else keys, torch.get_num_threads()
    torch.manual_seed(0)
    inputs = [torch.randn(sum(rows), n, 3, width).mul(2).requires_grad_() for n, rows in ((1, queries), (2, keys))]
    expected = one_by_one(*(each.double() for each in inputs), queries, keys, causal).float()
    pull = torch.randn_like(expected)
    torch.set_num_threads(3 if threaded else 1)
    try:
        found = attend_short(inputs, offsets(queries), offsets(keys), causal)
        gradients = torch.autograd.grad(found, inputs, pull)
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, inputs, pull), atol=3e-4, rtol=1e-4)


@needs_compiler
@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
def test_a_number_that_is_not_finite_shows_in_its_own_sequence_and_no_other(broken):
    qkv, layout = torch.ones(12, 3, 1, 5), offsets([9, 3])
    qkv[4, 1, 0, 2] = broken
    assert attend_short([qkv], layout, layout, False).isfinite().all(1).tolist() == [False] * 9 + [True] * 3


@needs_compiler
@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.sampled_from([1, 7, 24, 64]))
def test_queries_attend_to_their_own_slots(lengths, width):
    torch.manual_seed(0)
    queries, steps = torch.randn(len(lengths), 1, 3, width), torch.randn(40, 4, 2, 3, width) * 2
    slots, tables = torch.randint(4, (len(lengths), 40)), SlotTables(steps[0])
    for step in steps[1:]:
        tables.append(step)
    filled = torch.arange(40) < torch.tensor(lengths)[:, None]
    expected = one_by_one(queries, steps[torch.arange(40), slots][filled], [1] * len(lengths), lengths, False)
    found = tables.attend(queries[:, 0], slots.masked_fill(~filled, -1))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_without_a_compiler_there_is_no_kernel_and_no_error(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert kernel.__wrapped__() is None
