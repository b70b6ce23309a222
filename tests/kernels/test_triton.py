"""The GPU kernels without a GPU: run in Triton's interpreter, and compiled for two generations."""

import os
import subprocess
import sys

import pytest
import torch

from tests.kernels.references import check_attention, check_ranking, check_slots
from tests.support import ROOT, slow

triton = pytest.importorskip("triton")


def attend(queries, keys_and_values, own, other, causal, pull):
    from polymt.kernels import triton_attention

    inputs = [each for each in (queries, keys_and_values) if each is not None]
    gradients, parts = [torch.full_like(each, torch.nan) for each in inputs], [p for x in inputs for p in x.unbind(1)]
    output, totals = torch.full_like(parts[0], torch.nan).contiguous(), queries.new_empty(parts[0].shape[:2]).float()
    triton_attention.forward(parts, output, totals, own.owners, other.bounds, causal)
    to_parts = [part for each in gradients for part in each.unbind(1)]
    triton_attention.backward(parts, output, totals, pull.view_as(output), to_parts, (*own, *other), causal)
    return output.flatten(1), *gradients


def attend_to_slots(queries, *arguments):
    from polymt.kernels import triton_search

    triton_search.attend_to_slots(queries, *arguments, output := queries.new_empty(queries.shape))
    return output


def check_all(device, half):
    from polymt.kernels import triton_search

    sentences, mixed = [(9, 14), (1, 1), (30, 22), (17, 40), (25, 3), (2, 31)], [(3, 150), (140, 70), (64, 64)]
    for causal in (False, True):
        check_attention(attend, sentences, 15, causal, device=device)
        check_attention(attend, mixed, 64, causal, half, device)
        check_attention(attend, [(70, 20)], 160, causal, device=device)
    for width in (15, 64):
        check_slots(attend_to_slots, [1, 16, 17, 40], width, device)
    for width, count in ((50, 1), (130, 5), (4099, 4)):
        check_ranking(triton_search.best_tokens, width, count, device)


def test_the_kernels_equal_torch_in_the_interpreter():
    # Triton reads the variable as it is imported. Its interpreter cannot multiply in bf16.
    program = "import torch; from tests.kernels.test_triton import check_all; check_all('cpu', torch.float16)"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


def compiled(kernel, capability, dtype, types, constants, **options):
    """An argument that `types` does not name is a tensor of `dtype`."""
    from triton.backends.compiler import GPUTarget

    signature = {name: "constexpr" if name in constants else types.get(name, f"*{dtype}") for name in kernel.arg_names}
    aligned = {(at,): [["tt.divisibility", 16]] for at, name in enumerate(kernel.arg_names) if name not in constants}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    return triton.compile(
        source, target=GPUTarget("cuda", capability, 32), options=options | {"enable_fp_fusion": True}
    )


SHARED_MEMORY = 99 << 10  # the least that a GPU since Ampere has


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("dtype", "width"),
    [("bf16", 64), *(pytest.param(*each, marks=slow) for each in [("fp16", 15), ("bf16", 256), ("fp32", 64)])],
)
def test_the_kernels_compile_and_fit(capability, dtype, width):
    from polymt.kernels import triton_attention as attention
    from polymt.kernels import triton_search as search

    types = dict.fromkeys(["owners", "key_bounds", "query_bounds", "slots"], "*i32")
    types |= dict.fromkeys(["count", "query_stride", "key_stride", "width", "stride", "blocks"], "i32")
    types |= dict.fromkeys(["totals", "means", "penalties", "maxima"], "*fp32") | {"starts": "*i64", "lengths": "*i64"}
    constants = attention.constants(
        torch.empty(1, 8, width, dtype=torch.float32 if dtype == "fp32" else torch.half), True
    )
    kernels = [attention.forward_kernel, attention.query_gradient_kernel, attention.key_gradient_kernel]
    results = [compiled(kernel, capability, dtype, types, constants, **attention.OPTIONS) for kernel in kernels]
    sizes = {key: constants[key] for key in ("HEADS", "WIDTH", "PADDED", "SCALE")} | {"KEYS": search.KEYS_AT_ONCE}
    results.append(compiled(search.slots_kernel, capability, dtype, types, sizes, num_warps=1))
    blocks = {"BLOCK": search.BLOCK, "BLOCKS": search.BLOCKS_AT_ONCE}
    results.append(compiled(search.summary_kernel, capability, dtype, types, blocks))
    assert all(result.asm["cubin"] and result.metadata.shared <= SHARED_MEMORY for result in results)
