"""The C kernels and int8 against torch."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from polymt.inference.search.int8 import Int8Linear
from polymt.models.kernels import cpu
from polymt.models.kernels.attention import LONGEST_ON_CPU, PackedAttention
from polymt.models.kernels.matmul import linear
from polymt.models.kernels.search import attend_to_slots, best_tokens, reference_attend_to_slots
from tests.models.kernels.references import FILLER_ROWS, check_attention, check_ranking, check_slots, sequences

needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
LENGTH = st.integers(1, 40) | st.just(LONGEST_ON_CPU)
WIDTH = st.sampled_from([1, 7, 24, 32, 64])


def through_the_operator(queries, keys_and_values, own, other, causal, pull):
    inputs = [each.requires_grad_() for each in (queries, keys_and_values) if each is not None]
    output = PackedAttention(own, other, causal).attend(queries, keys_and_values)
    return output.detach(), *torch.autograd.grad(output, inputs, pull)


@needs_compiler
@given(st.lists(st.tuples(LENGTH, LENGTH), min_size=1, max_size=5), WIDTH, st.booleans(), st.booleans())
def test_outputs_and_gradients_equal_torchs(lengths, width, causal, threaded):
    threads = torch.get_num_threads()
    torch.set_num_threads(3 if threaded else 1)
    try:
        check_attention(through_the_operator, lengths, width, causal)
    finally:
        torch.set_num_threads(threads)


@needs_compiler
@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
def test_a_number_that_is_not_finite_shows_in_its_own_sequence_and_no_other(broken):
    qkv, layout = torch.ones(12 + FILLER_ROWS, 3, 1, 5), sequences([9, 3])
    qkv[4, 1, 0, 2] = broken
    assert PackedAttention(layout, layout).attend(qkv).isfinite().all(1).tolist() == [False] * 9 + [True] * 8


@needs_compiler
@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), WIDTH)
def test_queries_attend_to_their_own_slots(lengths, width):
    check_slots(attend_to_slots, lengths, width)
    torch.manual_seed(0)
    queries, table, position_bias = (
        torch.randn(len(lengths), 3, width),
        torch.randn(40, 2, 3, width),
        torch.randn(25, 3),
    )
    seen = torch.arange(40, dtype=torch.int32), torch.zeros(len(lengths), dtype=torch.int64), torch.tensor(lengths)
    found, expected = (
        each(queries, table, *seen, position_bias) for each in (attend_to_slots, reference_attend_to_slots)
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@needs_compiler
@given(st.integers(9, 3000), st.integers(1, 9))
def test_the_ranking_equals_torchs(width, count):
    check_ranking(lambda *arguments: best_tokens(*arguments, True), width, count)


@pytest.mark.parametrize("has_compiler", [True, False])
def test_int8_is_close_to_float32_in_every_row_however_small(has_compiler, monkeypatch):
    if not has_compiler:
        monkeypatch.setattr(cpu, "library", lambda: None)
    torch.manual_seed(0)
    x, weight = torch.randn(37, 133) * torch.logspace(-3, 3, 37)[:, None], torch.randn(70, 133)
    for bias in (None, torch.randn(70) * 1e-3):
        found, expected = Int8Linear(weight, bias)(x), functional.linear(x, weight, bias)
        assert 0 < ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.025


def builds_in(folder, **environment):
    program = "import sys; from polymt.models.kernels import cpu; sys.exit(cpu.library() is None)"
    environment = os.environ | {"TMPDIR": str(folder)} | environment
    return subprocess.run([sys.executable, "-c", program], env=environment, check=False).returncode == 0


@needs_compiler
def test_the_kernels_are_built_once_and_never_loaded_from_a_folder_that_others_can_write(tmp_path):
    assert builds_in(tmp_path) and builds_in(tmp_path, PATH="")
    (folder,) = tmp_path.glob("polymt-kernels-*")
    folder.chmod(0o777)
    assert not builds_in(tmp_path, PATH="")
    assert list(tmp_path.glob("polymt-kernels-*")) == [folder]


def test_gradients_come_in_one_order_whatever_the_rows_since_zero_lays_them_out_so(monkeypatch):
    monkeypatch.setattr("polymt.models.kernels.matmul._cpu_prefers_onednn", lambda: True)
    weight, bias, order = torch.ones(8, 8, requires_grad=True), torch.ones(8, requires_grad=True), []
    weight.register_post_accumulate_grad_hook(lambda _: order.append("weight"))
    bias.register_post_accumulate_grad_hook(lambda _: order.append("bias"))
    for rows in (0, 3, 64, 70):
        linear(torch.ones(rows, 8, requires_grad=True), weight, bias).sum().backward()
    assert order == order[:2] * 4
