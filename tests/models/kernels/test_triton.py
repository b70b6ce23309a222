"""The GPU kernels without a GPU: run in Triton's interpreter, and compiled for each GPU that they cover."""

import os
import subprocess
import sys

import pytest
import torch

from polymt.models.kernels.options import AMD_ARCHITECTURES, NVIDIA_GENERATIONS
from tests.models.kernels.references import check_attention, check_cross_entropy, check_ranking, check_slots
from tests.support import ROOT, slow

triton = pytest.importorskip("triton")


def attend(queries, keys_and_values, own, other, causal, pull):
    from polymt.models.kernels import triton_attention

    inputs = [each for each in (queries, keys_and_values) if each is not None]
    gradients, parts = [torch.full_like(each, torch.nan) for each in inputs], [p for x in inputs for p in x.unbind(1)]
    output, totals = torch.full_like(parts[0], torch.nan).contiguous(), queries.new_empty(parts[0].shape[:2]).float()
    triton_attention.forward(parts, output, totals, own.sequence_ids, other.cu_seqlens, causal)
    to_parts = [part for each in gradients for part in each.unbind(1)]
    triton_attention.backward(parts, output, totals, pull.view_as(output), to_parts, (*own, *other), causal)
    return output.flatten(1), *gradients


def attend_to_slots(queries, *arguments):
    from polymt.models.kernels import triton_search

    triton_search.attend_to_slots(queries, *arguments, output := queries.new_empty(queries.shape))
    return output


def cross_entropy(logits, *arguments):
    from polymt.models.kernels import triton_loss

    triton_loss.cross_entropy(logits, *arguments, losses := logits.new_empty(len(logits), dtype=torch.float32))
    return losses


def check_all(device, half):
    from polymt.models.kernels import triton_search

    for width in (50, 20_003):
        check_cross_entropy(cross_entropy, width, device=device)
    check_cross_entropy(cross_entropy, 20_003, half, device)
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
    program = "import torch; from tests.models.kernels.test_triton import check_all; check_all('cpu', torch.float16)"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


def compiled(kernel, gpu, dtype, types, constants, **options):
    """An argument that `types` does not name is a tensor of `dtype`."""
    from triton.backends.compiler import GPUTarget

    signature = {name: "constexpr" if name in constants else types.get(name, f"*{dtype}") for name in kernel.arg_names}
    aligned = {(at,): [["tt.divisibility", 16]] for at, name in enumerate(kernel.arg_names) if name not in constants}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    return triton.compile(
        source,
        target=GPUTarget(*(("hip", gpu, 64) if gpu in AMD_ARCHITECTURES else ("cuda", gpu, 32))),
        options=options | {"enable_fp_fusion": True},
    )


SHARED_KIB = {80: 99, 90: 227, 100: 227, 120: 99, "gfx90a": 64, "gfx942": 64}  # the least in each generation
assert set(SHARED_KIB) == {*(10 * generation for generation in NVIDIA_GENERATIONS), *AMD_ARCHITECTURES}
OTHER_HEADS = [("fp16", 15), ("bf16", 128), ("bf16", 256), ("fp32", 64)]
SLOW = [(gpu, *head) for gpu in (80, 90) for head in OTHER_HEADS] + [(gpu, "bf16", 64) for gpu in list(SHARED_KIB)[2:]]


@pytest.mark.parametrize(
    ("gpu", "dtype", "width"), [(80, "bf16", 64), (90, "bf16", 64), *(pytest.param(*each, marks=slow) for each in SLOW)]
)
def test_the_kernels_compile_and_fit(gpu, dtype, width):
    from polymt.models.kernels import triton_attention as attention
    from polymt.models.kernels import triton_loss as loss
    from polymt.models.kernels import triton_search as search

    types = dict.fromkeys(["sequence_ids", "key_cu_seqlens", "query_cu_seqlens", "slots"], "*i32") | {
        "on_label": "fp32"
    }
    types |= dict.fromkeys(["count", "query_stride", "key_stride", "width", "stride", "blocks", "vocab_size"], "i32")
    types |= dict.fromkeys(["totals", "means", "penalties", "maxima", "losses"], "*fp32")
    types |= dict.fromkeys(["starts", "lengths", "labels"], "*i64")
    query = torch.empty(1, 8, width, dtype=torch.float32 if dtype == "fp32" else torch.half)
    constants = attention.constants(query, causal=True, has_wgmma=gpu == 90)
    kernels = [attention.forward_kernel, attention.query_gradient_kernel, attention.key_gradient_kernel]
    results = [compiled(kernel, gpu, dtype, types, constants, **attention.OPTIONS) for kernel in kernels]
    if gpu == 90 and width in (64, 128) and dtype == "bf16":
        assert all("wgmma" in result.asm["ptx"] for result in results)
    sizes = {key: constants[key] for key in ("HEADS", "WIDTH", "PADDED", "SCALE")} | {"KEYS": search.KEYS_AT_ONCE}
    results.append(compiled(search.slots_kernel, gpu, dtype, types, sizes, num_warps=1))
    blocks = {"BLOCK": search.BLOCK, "BLOCKS": search.BLOCKS_AT_ONCE}
    results.append(compiled(search.summary_kernel, gpu, dtype, types, blocks))
    results.append(compiled(loss.cross_entropy_kernel, gpu, dtype, types, {"BLOCK": loss.LARGEST_BLOCK}, num_warps=16))
    assert all(result.kernel and result.metadata.shared <= SHARED_KIB[gpu] << 10 for result in results)
