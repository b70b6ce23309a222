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

from polymt.config.search import Search
from polymt.decode.moves import Rules
from polymt.decode.search import search_batch
from polymt.decode.seating import Seating
from polymt.decode.seats import Seats
from polymt.decode.steppers import Request
from polymt.kernels.tuning import PLAIN, Tuning
from polymt.model.network import Model
from polymt.model.transformer.stepper import TransformerStepper
from polymt.ragged import Ragged
from polymt.text.pieces import EOS, PAD
from tests.model.test_transformer import KERNELS, random_batch, random_model, transformers_twin
from tests.support import slow
from tools.peer import padded

TAG, WORDS = 4, [10, 11, 12]
SPECIAL, ALL_BUT_WORDS = [0, 1, 3], [id_ for id_ in range(50) if id_ not in (EOS, *WORDS)]
GRAPHS = Tuning(kernels=True, graphs=True)


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def sources_of(*lengths):
    return random_batch([(length, 1) for length in lengths]).source


def request_for(sources, limits, *contrasted):
    openings = Ragged.of([[EOS, TAG]] * len(sources))
    return Request([(each, openings) for each in (sources, *contrasted)], np.array(limits))


def plainly(model, request, rules):
    return search_batch(model, request, rules, torch.manual_seed(0))


def seats_for(model, request, rules, seats=2, compiled=False):
    """Fewer seats than sentences, so that they change hands."""
    room = replace(request.room(1), rows=seats * rules.beam, sentences=len(request))
    return Seats(model, room, rules, len(request.framings), compiled)


def in_seats(model, request, rules):
    rules = replace(rules, scored=True)
    seats = seats_for(model, request, rules, max(len(request) // 3, 2))
    seats.generator = torch.manual_seed(0)
    return seats.search(request)


def for_search(model, device="cpu", precision=torch.float32):
    """As a searcher loads it: on a CPU, with its stacks fused."""
    loaded = Model(model.shape)
    loaded.load_for_search(model.weights().get, torch.device(device), precision)
    loaded.tune(model.tuning, precision)
    return loaded


def fused(model, request, rules):
    return plainly(for_search(model), request, rules)


def without_kernels(model, request, rules):
    model.tune(PLAIN, torch.float32)
    return plainly(model, request, rules)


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
    found = search(model, request_for(sources, limits), Rules(Search(beam=1), SPECIAL))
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

    rules = Rules(Search(beam=120, length_penalty=length_penalty), ALL_BUT_WORDS)
    found = search(model, request_for(sources, limits), rules)
    for hypotheses, source, limit in zip(found, sources.tolist(), limits, strict=True):
        every = [list(tokens) for length in range(1, limit + 1) for tokens in product(WORDS, repeat=length)]
        best = sorted(((float(score(source, tokens)), tokens) for tokens in every), reverse=True)[:5]
        assert [hypothesis.tokens for hypothesis in hypotheses[:5]] == [tokens for _, tokens in best]
        assert [hypothesis.score for hypothesis in hypotheses[:5]] == pytest.approx([s for s, _ in best], abs=1e-3)


def test_a_sentences_beam_does_not_depend_on_its_batch(search):
    model, request = random_model(), request_for(sources_of(3, 20, 7, 41), [30, 6, 19, 12])
    rules = Rules(Search(beam=3), ALL_BUT_WORDS)
    assert_same(search(model, request, rules), [search(model, request.take(np.array([n])), rules)[0] for n in range(4)])


@pytest.mark.parametrize("size", [None, 2, 3])
@pytest.mark.parametrize("beam", [1, 3])
def test_the_guard_against_repetition_holds_in_every_search(search, size, beam):
    rules, width = Rules(Search(beam=beam, no_repeat_ngram=size), SPECIAL), size or 3
    found = search(random_model(), request_for(sources_of(3, 20, 7, 41), [40] * 4), rules)
    ngrams = [[tuple(h.tokens[at : at + width]) for at in range(len(h.tokens) - width + 1)] for h in chain(*found)]
    assert any(len(set(own)) < len(own) for own in ngrams) == (size is None)


@pytest.mark.parametrize("options", [{}, {"temperature": 3}, {"top_k": 2}, {"top_p": 0.5}])
def test_sampling_follows_its_distribution(search, options):
    model, source, rules = random_model(), [TAG, 20, 21, EOS], Rules(Search(sample=True, **options), [*SPECIAL, TAG])
    drawn = search(model, request_for(Ragged.of([source] * 6000), [1] * 6000), rules)
    scores = log_probabilities(transformers_twin(model), source, [])[0]
    scores[[EOS, *rules.banned]] = -torch.inf
    expected, ids = (scores / rules.search.temperature).softmax(0).sort(descending=True)
    kept = rules.search.top_k or int((expected.cumsum(0) < rules.search.top_p).sum()) + 1
    counts = Counter(hypothesis.tokens[0] for (hypothesis,) in drawn)
    assert set(counts) <= set(ids[:kept].tolist())
    shares = [counts[id_] / 6000 for id_ in ids[:kept].tolist()]
    assert shares == pytest.approx((expected[:kept] / expected[:kept].sum()).tolist(), abs=0.025)


def test_contrast_subtracts_the_other_languages_probabilities(search):
    model, source, other = random_model(), [TAG, 20, 21, EOS], [7, 30, EOS]
    twin, rules = transformers_twin(model), Rules(Search(beam=3, length_penalty=0, contrast=0.1), ALL_BUT_WORDS)
    (hypotheses,) = search(model, request_for(Ragged.of([source]), [4], Ragged.of([other])), rules)
    for each in hypotheses:
        places = range(len(each.tokens) + 1), [*each.tokens, EOS]
        wanted, rival = (log_probabilities(twin, own, each.tokens)[places].exp() for own in (source, other))
        assert each.score == pytest.approx((wanted - 0.1 * rival).log().sum().item(), abs=1e-3)


def test_a_shortlist_searches_as_if_the_rest_were_banned():
    model, request = random_model(), request_for(sources_of(3, 20, 7), [9, 6, 19])
    found = search_batch(
        model, request, Rules(Search(beam=1), SPECIAL), torch.Generator(), torch.tensor([0, 1, 2, 3, *WORDS])
    )
    expected = plainly(model, request, Rules(Search(beam=1), ALL_BUT_WORDS))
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
    request, rules = (
        request_for(sources_of(*lengths), limits),
        Rules(Search(beam=beam, no_repeat_ngram=ngram), banned, True),
    )
    seating = Seating(model, GRAPHS, memory=1 << 20)  # room for a few seats, and so for only some of the sentences
    for rows in (np.arange(len(request)), np.arange(len(request))[::-1]):  # the second finds the seats used
        assert_same(
            seating.search(request.take(rows), rules, torch.Generator()), plainly(model, request.take(rows), rules)
        )


@slow
def test_the_compiled_step_finds_what_the_plain_search_finds_and_never_recompiles():
    model, rules = random_model(), Rules(Search(beam=3), ALL_BUT_WORDS, scored=True)
    request = request_for(sources_of(*range(1, 41)), [5, 30, 12, 9] * 10)
    seats = seats_for(model, request, rules, compiled=True)
    seats.search(request.take(np.arange(2)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(seats.search(request), without_kernels(model, request, rules))


@pytest.mark.parametrize(
    "options", [{}, {"beam": 1}, {"sample": True, "top_p": 0.9}, {"no_repeat_ngram": 2}, {"contrast": 0.1}]
)
def test_a_step_reads_no_value_on_the_host(options):
    """A tensor on the meta device has none, so any attempt raises."""
    model, sources = for_search(random_model(tuning=GRAPHS), "meta", torch.bfloat16), sources_of(3, 20, 7)
    request, rules = (
        request_for(sources, [9] * 3, *[sources] * ("contrast" in options)),
        Rules(Search(**options), SPECIAL, True),
    )
    seats_for(model, request, rules).step(2)
    with pytest.raises((RuntimeError, NotImplementedError), match=r"meta|data-dependent|nonzero"):
        search_batch(model, request, Rules(Search(), SPECIAL), torch.Generator())


def test_seats_that_differ_say_so_and_step_aside(monkeypatch, capsys):
    monkeypatch.setattr(TransformerStepper, "keep", lambda self, rows: None)  # so beams read each other's pasts
    seating = Seating(random_model(tuning=KERNELS), GRAPHS, memory=1 << 24)
    request, rules = request_for(sources_of(3, 20, 7), [9] * 3), Rules(Search(no_repeat_ngram=2), SPECIAL)
    assert [seating.search(request, rules, torch.Generator()) for _ in range(2)] == [None, None]
    assert capsys.readouterr().err.count("search goes on without CUDA graphs") == 1


def test_seats_that_are_dropped_free_their_memory_without_the_garbage_collector():
    request, rules = request_for(sources_of(3, 7), [5, 5]), Rules(Search(), SPECIAL, scored=True)
    seats = seats_for(random_model(), request, rules)
    seats.search(request)
    watched = weakref.ref(seats)
    del seats
    assert watched() is None
