"""How flash attention is called. It runs only on a GPU, so torch's plain attention stands in for its two operators."""

from itertools import pairwise

import pytest
import torch
from torch.nn import functional

from polymt.models.batch import pack
from polymt.models.kernels.options import REFERENCE, KernelOptions
from tests.models.test_transformer import gradients_of, random_batch, random_model


def attend(query, key, value, query_cu_seqlens, key_cu_seqlens, longest_query, longest_key, causal):
    assert (query_cu_seqlens[-1], key_cu_seqlens[-1]) == (len(query), len(key)), "other rows would be left as they are"
    assert query_cu_seqlens.dtype == key_cu_seqlens.dtype == torch.int32 and query_cu_seqlens.diff().all(), (
        "none may be empty"
    )
    assert query_cu_seqlens.diff().max() <= longest_query and key_cu_seqlens.diff().max() <= longest_key
    outputs = []
    for own, other in zip(pairwise(query_cu_seqlens.tolist()), pairwise(key_cu_seqlens.tolist()), strict=True):
        parts = query[slice(*own)], key[slice(*other)], value[slice(*other)]
        outputs.append(functional.scaled_dot_product_attention(*(x.transpose(0, 1) for x in parts), is_causal=causal))
    return torch.cat(outputs, 1).transpose(0, 1)


@pytest.fixture
def calls():
    """Whether each backward pass was asked to be repeatable."""
    repeatable = []

    def totals_for(query):
        return torch.arange(query.shape[:2].numel(), dtype=torch.float32).view(query.shape[1], -1)

    def forward(query, key, value, *places_and_options):
        *places, dropout, causal, debug = places_and_options
        assert not dropout and not debug
        return attend(query, key, value, *places, causal), totals_for(query), *[torch.empty(0)] * 3

    def backward(to_output, query, key, value, output, totals, *rest):
        *places, dropout, causal, _, _ = rest
        assert not dropout and torch.equal(totals, totals_for(query))
        repeatable.append(torch.are_deterministic_algorithms_enabled())
        with (
            torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), WITH_AUTOGRAD),
            torch.enable_grad(),
        ):
            parts = [x.detach().requires_grad_() for x in (query, key, value)]
            return torch.autograd.grad(attend(*parts, *places, causal), parts, to_output)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield repeatable


WITH_AUTOGRAD = torch._C._dispatch_tls_local_exclude_set()  # an operator's own code runs without it


@pytest.mark.parametrize(
    ("kernel_options", "length", "is_used"),
    [
        (KernelOptions(varlen=True), 20, True),
        (KernelOptions(kernels=True, varlen=True), 20, False),
        (KernelOptions(kernels=True, varlen=True), 600, True),
        (KernelOptions(kernels=True, graphs=True, varlen=True), 600, False),
    ],
)
def test_it_serves_long_sequences_and_stands_in_for_the_kernel(calls, kernel_options, length, is_used):
    batch, results = random_batch([(3, 9), (length, 5), (length // 2, length)]), []
    for each in (kernel_options, REFERENCE):
        model = random_model(kernel_options=each, max_length=640)
        (loss := model(model.to_device(pack(batch))).total / batch.target_tokens.sum()).backward()
        results.append(gradients_of(model) | {"loss": loss})
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)
    assert bool(calls) == is_used and all(calls) and not torch.are_deterministic_algorithms_enabled()
