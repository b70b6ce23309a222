"""Both searches, with and without kernels, against transformers, which sees whole sequences."""

import weakref
from collections import Counter
from dataclasses import replace
from itertools import chain, product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from polymt.core.config.stages import Search
from polymt.core.ragged import Ragged
from polymt.data.text.pieces import EOS, PAD
from polymt.inference.search.beam import LogitConstraints, beam_search
from polymt.inference.search.decoders import Request
from polymt.inference.search.slots import SlotSearch, SlotSearches
from polymt.models.kernels.options import REFERENCE, KernelOptions
from polymt.models.model import Model
from polymt.models.transformer.kv_cache import TransformerDecoder
from tests.models.test_transformer import KERNELS, random_batch, random_model, transformers_twin
from tests.support import slow
from tools.peer import padded

TAG, WORDS = 4, [10, 11, 12]
SPECIAL, ALL_BUT_WORDS = [0, 1, 3], [id_ for id_ in range(50) if id_ not in (EOS, *WORDS)]
GRAPHS = KernelOptions(kernels=True, graphs=True)


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def sources_of(*lengths):
    return random_batch([(length, 1) for length in lengths]).source


def request_for(sources, limits, *contrasted):
    prefixes = Ragged.of([[EOS, TAG]] * len(sources))
    return Request([(each, prefixes) for each in (sources, *contrasted)], np.array(limits))


def plainly(model, request, constraints):
    return beam_search(model, request, constraints)


def seats_for(model, request, constraints, slots=2, compiled=False):
    """Fewer seats than sentences, so that they change hands."""
    capacity = replace(request.capacity(1), rows=slots * constraints.beam, sentences=len(request))
    return SlotSearch(model, capacity, constraints, len(request.variants), compiled)


def in_seats(model, request, constraints):
    constraints = replace(constraints, scored=True)
    slots = seats_for(model, request, constraints, max(len(request) // 3, 2))
    return slots.search(request)


def for_search(model, device="cpu", precision=torch.float32):
    """As a searcher loads it: on a CPU, with its stacks fused."""
    loaded = Model(model.config)
    loaded.load_for_search(model.weights().get, torch.device(device), precision)
    loaded.configure(model.kernel_options, precision)
    return loaded


def fused(model, request, constraints):
    return plainly(for_search(model), request, constraints)


def without_kernels(model, request, constraints):
    model.configure(REFERENCE, torch.float32)
    return plainly(model, request, constraints)


@pytest.fixture(params=[plainly, fused, without_kernels, in_seats])
def search(request):
    return request.param


def assert_same(found, expected):
    def without_scores(results):
        return [[(each.tokens, each.cut_off) for each in own] for own in results]

    assert without_scores(found) == without_scores(expected)
    assert [each.score for each in chain(*found)] == pytest.approx([each.score for each in chain(*expected)], abs=1e-3)


def log_probabilities(twin, source, tokens):
    logits = twin(torch.tensor([source]), decoder_input_ids=torch.tensor([[EOS, TAG, *tokens]])).logits
    return logits[0, 1:].log_softmax(1)


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_greedy_search_equals_transformers_generate(search, norm):
    model, sources = random_model(norm), sources_of(3, 20, 7, 41, 9)
    limits, source = [40, 5, 18, 33, 1], padded(sources, PAD)
    found = search(model, request_for(sources, limits), LogitConstraints(Search(beam=1), SPECIAL))
    expected = transformers_twin(model).generate(
        source,
        attention_mask=source != PAD,
        decoder_input_ids=torch.tensor([[EOS, TAG]] * 5),
        decoder_start_token_id=EOS,
        suppress_tokens=SPECIAL,
        min_new_tokens=1,
        max_new_tokens=42,
    )
    for (hypothesis,), row, limit in zip(found, expected[:, 2:].tolist(), limits, strict=True):
        whole = row[: row.index(EOS)]
        assert (hypothesis.tokens, hypothesis.cut_off) == (whole[:limit], len(whole) > limit)


@pytest.mark.parametrize("length_penalty", [0, 1, 2])
def test_a_beam_wide_enough_finds_the_best_of_all_sequences(search, length_penalty):
    model, sources, limits = random_model(), sources_of(4, 17, 9), [3, 2, 3]
    twin = transformers_twin(model)

    def score(source, tokens):
        total = log_probabilities(twin, source, tokens)[range(len(tokens) + 1), [*tokens, EOS]].sum()
        return total / (len(tokens) + 1) ** length_penalty

    constraints = LogitConstraints(Search(beam=120, length_penalty=length_penalty), ALL_BUT_WORDS)
    found = search(model, request_for(sources, limits), constraints)
    for hypotheses, source, limit in zip(found, sources.tolist(), limits, strict=True):
        every = [list(tokens) for length in range(1, limit + 1) for tokens in product(WORDS, repeat=length)]
        best = sorted(((float(score(source, tokens)), tokens) for tokens in every), reverse=True)[:5]
        assert [hypothesis.tokens for hypothesis in hypotheses[:5]] == [tokens for _, tokens in best]
        assert [hypothesis.score for hypothesis in hypotheses[:5]] == pytest.approx([s for s, _ in best], abs=1e-3)


def test_a_sentences_beam_does_not_depend_on_its_batch(search):
    model, request = random_model(), request_for(sources_of(3, 20, 7, 41), [30, 6, 19, 12])
    constraints = LogitConstraints(Search(beam=3), ALL_BUT_WORDS)
    assert_same(
        search(model, request, constraints),
        [search(model, request.take(np.array([n])), constraints)[0] for n in range(4)],
    )


@pytest.mark.parametrize("size", [None, 2, 3])
@pytest.mark.parametrize("beam", [1, 3])
def test_the_guard_against_repetition_holds_in_every_search(search, size, beam):
    constraints, width = LogitConstraints(Search(beam=beam, no_repeat_ngram=size), SPECIAL), size or 3
    found = search(random_model(), request_for(sources_of(3, 20, 7, 41), [40] * 4), constraints)
    ngrams = [[tuple(h.tokens[at : at + width]) for at in range(len(h.tokens) - width + 1)] for h in chain(*found)]
    assert any(len(set(own)) < len(own) for own in ngrams) == (size is None)


@pytest.mark.parametrize("options", [{}, {"temperature": 3}, {"top_k": 2}, {"top_p": 0.5}])
def test_sampling_follows_its_distribution(search, options):
    model, source, constraints = (
        random_model(),
        [TAG, 20, 21, EOS],
        LogitConstraints(Search(sample=True, **options), [*SPECIAL, TAG]),
    )
    drawn = search(model, request_for(Ragged.of([source] * 6000), [1] * 6000), constraints)
    scores = log_probabilities(transformers_twin(model), source, [])[0]
    scores[[EOS, *constraints.banned]] = -torch.inf
    expected, ids = (scores / constraints.search.temperature).softmax(0).sort(descending=True)
    kept = constraints.search.top_k or int((expected.cumsum(0) < constraints.search.top_p).sum()) + 1
    counts = Counter(hypothesis.tokens[0] for (hypothesis,) in drawn)
    assert set(counts) <= set(ids[:kept].tolist())
    shares = [counts[id_] / 6000 for id_ in ids[:kept].tolist()]
    assert shares == pytest.approx((expected[:kept] / expected[:kept].sum()).tolist(), abs=0.025)


def test_contrast_subtracts_the_other_languages_probabilities(search):
    model, source, other = random_model(), [TAG, 20, 21, EOS], [7, 30, EOS]
    twin, constraints = (
        transformers_twin(model),
        LogitConstraints(Search(beam=3, length_penalty=0, contrast=0.1), ALL_BUT_WORDS),
    )
    (hypotheses,) = search(model, request_for(Ragged.of([source]), [4], Ragged.of([other])), constraints)
    for each in hypotheses:
        places = range(len(each.tokens) + 1), [*each.tokens, EOS]
        wanted, rival = (log_probabilities(twin, own, each.tokens)[places].exp() for own in (source, other))
        assert each.score == pytest.approx((wanted - 0.1 * rival).log().sum().item(), abs=1e-3)


def test_a_shortlist_searches_as_if_the_rest_were_banned():
    model, request = random_model(), request_for(sources_of(3, 20, 7), [9, 6, 19])
    found = beam_search(model, request, LogitConstraints(Search(beam=1), SPECIAL), torch.tensor([0, 1, 2, 3, *WORDS]))
    expected = plainly(model, request, LogitConstraints(Search(beam=1), ALL_BUT_WORDS))
    assert [best.tokens for (best,) in found] == [best.tokens for (best,) in expected]


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(1, 30), st.integers(1, 20)), min_size=1, max_size=40),
    st.sampled_from([1, 2, 5]),
    st.sampled_from([None, 3]),
    st.sampled_from([SPECIAL, ALL_BUT_WORDS]),
)
def test_seats_of_any_number_find_what_the_plain_search_finds(lengths_and_limits, beam, ngram, banned):
    (lengths, limits), model = zip(*lengths_and_limits, strict=True), random_model()
    request, constraints = (
        request_for(sources_of(*lengths), limits),
        LogitConstraints(Search(beam=beam, no_repeat_ngram=ngram), banned, True),
    )
    slot_searches = SlotSearches(
        model, GRAPHS, memory=1 << 20
    )  # room for a few seats, and so for only some of the sentences
    for rows in (np.arange(len(request)), np.arange(len(request))[::-1]):  # the second finds the seats used
        assert_same(
            slot_searches.search(request.take(rows), constraints), plainly(model, request.take(rows), constraints)
        )


@slow
def test_the_compiled_step_finds_what_the_plain_search_finds_and_never_recompiles():
    model, constraints = random_model(), LogitConstraints(Search(beam=3), ALL_BUT_WORDS, scored=True)
    request = request_for(sources_of(*range(1, 41)), [5, 30, 12, 9] * 10)
    slots = seats_for(model, request, constraints, compiled=True)
    slots.search(request.take(np.arange(2)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(slots.search(request), without_kernels(model, request, constraints))


@pytest.mark.parametrize(
    "options", [{}, {"beam": 1}, {"sample": True, "top_p": 0.9}, {"no_repeat_ngram": 2}, {"contrast": 0.1}]
)
def test_a_step_reads_no_value_on_the_host(options):
    """A tensor on the meta device has none, so any attempt raises."""
    model, sources = for_search(random_model(kernel_options=GRAPHS), "meta", torch.bfloat16), sources_of(3, 20, 7)
    request, constraints = (
        request_for(sources, [9] * 3, *[sources] * ("contrast" in options)),
        LogitConstraints(Search(**options), SPECIAL, True),
    )
    seats_for(model, request, constraints).step(2)
    with pytest.raises((RuntimeError, NotImplementedError), match=r"meta|data-dependent|nonzero"):
        beam_search(model, request, LogitConstraints(Search(), SPECIAL))


def test_seats_that_differ_say_so_and_step_aside(monkeypatch, capsys):
    monkeypatch.setattr(
        TransformerDecoder, "reorder_cache", lambda self, rows: None
    )  # so beams read each other's pasts
    slot_searches = SlotSearches(random_model(kernel_options=KERNELS), GRAPHS, memory=1 << 24)
    request, constraints = (
        request_for(sources_of(3, 20, 7), [9] * 3),
        LogitConstraints(Search(no_repeat_ngram=2), SPECIAL),
    )
    assert [slot_searches.search(request, constraints) for _ in range(2)] == [None, None]
    assert capsys.readouterr().err.count("search goes on without CUDA graphs") == 1


def test_seats_that_are_dropped_free_their_memory_without_the_garbage_collector():
    request, constraints = request_for(sources_of(3, 7), [5, 5]), LogitConstraints(Search(), SPECIAL, scored=True)
    slots = seats_for(random_model(), request, constraints)
    slots.search(request)
    watched = weakref.ref(slots)
    del slots
    assert watched() is None
