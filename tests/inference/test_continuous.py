"""Sentences that join a running search get what they would get alone."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from polymt.core.config.stages import Search
from polymt.inference.search.beam import LogitConstraints
from polymt.inference.search.continuous import GrowingBatch
from polymt.inference.search.decoders import Ensemble
from polymt.inference.search.slots import SlotSearch
from polymt.models.base import CacheCapacity
from tests.inference.test_search import (
    ALL_BUT_WORDS,
    SPECIAL,
    assert_same,
    for_search,
    plainly,
    request_for,
    sources_of,
    without_kernels,
)
from tests.models.test_transformer import random_model

KINDS = {
    "fused": lambda model, capacity, constraints: GrowingBatch(for_search(model), capacity, constraints),
    "an ensemble": lambda model, capacity, constraints: GrowingBatch(
        Ensemble([model, for_search(model)]), capacity, constraints
    ),
    "seats": lambda model, capacity, constraints: SlotSearch(
        model, replace(capacity, sentences=9), constraints, variants=1
    ),
}
ARRIVALS = st.tuples(st.integers(1, 30), st.integers(1, 20), st.integers(0, 3), st.sampled_from([False, False, True]))


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=10)
@given(st.lists(ARRIVALS, min_size=4, max_size=20), st.sampled_from([1, 3]), st.sampled_from([SPECIAL, ALL_BUT_WORDS]))
@torch.inference_mode()
def test_a_sentence_is_not_changed_by_when_others_join_leave_or_are_dropped(kind, arrivals, beam, banned):
    (lengths, limits, pauses, is_dropped), model = zip(*arrivals, strict=True), random_model()
    request, constraints = (
        request_for(sources_of(*lengths), limits),
        LogitConstraints(Search(beam=beam), banned, scored=True),
    )
    search, rows, found = KINDS[kind](model, CacheCapacity(6 * beam, 24, 6, 70, 2), constraints), {}, {}

    def advance():
        found.update((rows.pop(number), own) for number, own in search.advance(lambda: None).items())

    for row, pause in enumerate(pauses):
        while not (numbers := search.add(request.take(np.array([row])))):
            advance()
        rows[numbers[0]] = row
        for _ in range(pause):
            if rows:
                advance()
        if is_dropped[row] and rows.get(numbers[0]) == row:
            search.drop(numbers[0])
    while rows:
        advance()
    kept = np.flatnonzero(~np.array(is_dropped))
    expected = plainly(model, request, constraints)
    assert len(found) == len(request)
    assert_same([found[row] for row in kept], [expected[row] for row in kept])


@pytest.mark.parametrize("kind", KINDS)
@torch.inference_mode()
def test_a_sentence_that_is_dropped_leaves_at_once(kind):
    constraints = LogitConstraints(Search(), SPECIAL, scored=True)
    search = KINDS[kind](random_model(), CacheCapacity(8, 44, 2, 70, 2), constraints)
    dropped, _ = search.add(request_for(sources_of(7, 7), [40, 40]))
    assert not search.advance(lambda: None)
    search.drop(dropped)
    assert list(search.advance(lambda: None) | search.advance(lambda: None)) == [dropped]


@settings(max_examples=20)
@given(
    st.sampled_from(["gelu", "gelu_new", "relu", "swish"]),
    st.sampled_from(["pre", "post"]),
    st.sampled_from(["learned", "learned_without_norm", "sinusoidal"]),
    st.sampled_from([(6, 1), (30, 2), (64, 2), (72, 3)]),
    st.integers(1, 70),
    st.sampled_from([50, 512, 1100]),
    st.booleans(),
)
@torch.inference_mode()
def test_fused_stacks_of_any_shape_find_what_torch_finds(
    activation, norm, positions, sizes, inner, vocabulary, has_bias
):
    traits = {"activation": activation, "positions": positions, "output_bias": has_bias, "vocab_size": vocabulary}
    model = random_model(norm, width=sizes[0], heads=sizes[1], feed_forward=inner, **traits)
    request, constraints = (
        request_for(sources_of(3, 20, 7, 41), [4, 6, 3, 5]),
        LogitConstraints(Search(beam=2), SPECIAL),
    )
    fused = for_search(model)
    assert fused.decoder.fused
    found, expected = plainly(fused, request, constraints), without_kernels(model, request, constraints)
    assert [own[0].score for own in found] == pytest.approx([own[0].score for own in expected], abs=1e-3)
