"""Checks of a kernel against torch, one sequence at a time. They serve the C kernels and Triton's alike."""

import numpy as np
import torch
from torch.nn import functional

from polymt.models.kernels.attention import Sequences
from polymt.models.kernels.search import reference_attend_to_slots, reference_best_tokens

FILLER_ROWS = 5


def sequences(lengths, device="cpu"):
    bounds = np.cumsum([0, *lengths, 0, 0])
    sequence_ids = np.arange(len(lengths) + 1).repeat([*lengths, FILLER_ROWS])
    return Sequences(*(torch.tensor(each, dtype=torch.int32, device=device) for each in (bounds, sequence_ids)))


def one_by_one(query, key_value, queries, keys, causal):
    query, key_value = (each[:-FILLER_ROWS].permute(1, 2, 0, 3) for each in (query, key_value))
    pairs = zip(query.split(queries, 2), key_value.split(keys, 2), strict=True)
    outputs = [functional.scaled_dot_product_attention(q, kv[:1], kv[1:], is_causal=causal) for q, kv in pairs]
    return functional.pad(torch.cat(outputs, 2)[0].transpose(0, 1).flatten(1), (0, 0, 0, FILLER_ROWS))


def check_attention(attend, lengths, width, causal, dtype=torch.float32, device="cpu"):
    """`attend(queries, keys_and_values, query_sequences, key_sequences, causal, pull)` gives output and gradients."""
    queries, keys = zip(*lengths, strict=True)
    keys = queries if causal else keys
    torch.manual_seed(0)
    inputs = [
        torch.randn(sum(rows) + FILLER_ROWS, n, 3, width).mul(1.5).to(dtype) for n, rows in ((1, queries), (2, keys))
    ]
    exact = [each.double().requires_grad_() for each in inputs]
    expected = one_by_one(*exact, queries, keys, causal)
    pull = torch.randn_like(expected).to(dtype)
    expected = [expected.detach(), *torch.autograd.grad(expected, exact, pull.double())]
    if causal:  # self-attention has all three parts in one tensor
        inputs, expected = [torch.cat(inputs, 1)], [expected[0], torch.cat(expected[1:], 1)]
    given = [each.to(device) for each in inputs] + [None] * causal
    found = attend(*given, sequences(queries, device), sequences(keys, device), causal, pull.to(device))
    tolerance = {torch.float32: 3e-4, torch.float16: 0.03, torch.bfloat16: 0.25}[dtype]
    torch.testing.assert_close([each.double().cpu() for each in found], expected, atol=tolerance, rtol=tolerance / 3)


def check_slots(attend, lengths, width, device="cpu"):
    torch.manual_seed(0)
    queries, table = torch.randn(len(lengths), 3, 3, width)[:, 0], torch.randn(160, 2, 3, width) * 2
    slots, starts = torch.randint(160, (40 * len(lengths),), dtype=torch.int32), torch.arange(len(lengths)) * 40
    seen = [table[slots[start : start + length]] for start, length in zip(starts, lengths, strict=True)]
    weights = [
        torch.einsum("hw,lhw->hl", query, own[:, 0]).div(width**0.5).softmax(1)
        for query, own in zip(queries, seen, strict=True)
    ]
    expected = torch.stack(
        [torch.einsum("hl,lhw->hw", each, own[:, 1]) for each, own in zip(weights, seen, strict=True)]
    )
    arguments = [each.to(device) for each in (queries, table, slots, starts, torch.tensor(lengths))]
    for function in (attend, reference_attend_to_slots):
        torch.testing.assert_close(function(*arguments).cpu(), expected, atol=1e-4, rtol=1e-4)


def check_ranking(best_tokens, width, count, device="cpu"):
    """The logits are a view of wider rows, as they are when the vocabulary is padded."""
    torch.manual_seed(0)
    logits, penalties = (
        (torch.randn(5, width + 7) * 5)[:, :width],
        torch.where(torch.rand(width) < 0.2, -torch.inf, 0.0),
    )
    penalties[:count] = 0
    found = best_tokens(logits.to(device), penalties.to(device), count)
    torch.testing.assert_close(
        [each.cpu() for each in found], list(reference_best_tokens(logits, penalties, count, True))
    )


def check_cross_entropy(in_place, width, dtype=torch.float32, device="cpu"):
    """In half precision the rows are padded with zeros, as the model's are."""
    torch.manual_seed(0)
    logits, labels = (torch.randn(3, width) * 4).to(dtype), torch.tensor([0, width // 2, width - 1])
    exact = logits.double().requires_grad_()
    expected = exact.logsumexp(1) - 0.9 * exact[range(3), labels]
    expected.sum().backward()
    padding = 0 if dtype == torch.float32 else -width % 64
    given = functional.pad(logits, (0, padding)).to(device)
    torch.testing.assert_close(in_place(given, width, labels.to(device), 0.9).cpu(), expected.detach().float())
    torch.testing.assert_close(given.cpu(), functional.pad(exact.grad, (0, padding)).to(dtype))
