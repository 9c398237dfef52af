import math
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from wardround.learning.alone import classify_alone
from wardround.learning.whitening import build_basis, build_head, pool_means

from wardround.learning import trust
from wardround.learning.statistics import Sample, class_means
from wardround.model.batching import MODEL_THREAD, Batcher


def draw(cases, seed, apart=1.2):
    """Three overlapping classes in 30 dimensions, of length 1."""
    generator, labels = torch.Generator().manual_seed(seed), torch.arange(cases) % 3
    points = torch.randn(cases, 30, generator=generator) + apart * torch.eye(30)[labels] + 2
    return Sample(torch.nn.functional.normalize(points), labels, torch.arange(cases))


def model_of(sample):
    counts, means = class_means(sample, 3)
    pooled = pool_means(counts[None], means[None], 1, torch.zeros(1))
    basis = build_basis(pooled, torch.zeros_like(means))
    return build_head(pooled, basis, pooled.mean_variance * torch.eye(basis.shape[1]), 1), means


@given(st.integers(0, 1000), st.floats(0.3, 1.5))
def test_label_sets_from_summed_histograms_hold_the_truth_nine_times_in_ten(seed, apart):
    head, _ = model_of(draw(300, seed, apart))
    surprises = sum(trust.count_surprises(head, draw(1500, seed + site, apart)) for site in (1, 2))
    new = draw(6000, seed + 3, apart)
    truth = head.logits(new.embeddings).softmax(dim=1)[torch.arange(6000), new.labels]
    assert (truth >= trust.min_probability(surprises)).float().mean() == pytest.approx(0.9, abs=0.025)


def test_the_threshold_by_hand():
    surprises = torch.zeros(40)
    surprises[0], surprises[5] = 80, 19
    # The 90th of 99 is the 10th of the 19 between 1.0 and 1.2.
    assert trust.min_probability(surprises) == pytest.approx(math.exp(-(1 + 0.2 * 10 / 19)))


@pytest.mark.parametrize("cases", [0, 8])
def test_too_few_cases_rule_no_class_out(cases):
    assert trust.min_probability(cases * torch.eye(40)[0]) == 0


@pytest.mark.parametrize("cases", [15, 60, 900])
def test_new_cases_are_familiar_and_others_are_not(cases):
    shares = []
    for seed in range(10):
        head, means = model_of(taught := draw(cases, seed))
        limit, new = trust.max_distance(trust.count_distances(head, means, taught)), draw(600, 100 + seed).embeddings
        shares.append((trust.distances(new, means).amin(dim=1) > limit).float().mean())
        assert (trust.distances(new * torch.tensor([1, -1]).repeat(15), means) > limit).all()
    assert sum(shares) / 10 < 0.015


def test_a_patients_own_embedding_as_a_mean_shows_in_no_near_bin():
    head, means = model_of(taught := draw(90, seed=0))
    honest, trap = (trust.count_distances(head, each, taught) for each in (means, taught.embeddings[:3]))
    assert trap.nonzero().min() >= honest.nonzero().min()
    assert trap.sum() == 90


def test_a_domain_alone_knows_only_its_own_classes():
    own, new = draw(300, seed=0, apart=6), draw(90, seed=1, apart=6)
    predicted = classify_alone(own.where(own.labels > 0), new.embeddings, prior_weight=1)
    assert torch.equal(predicted == new.labels, new.labels > 0)
    assert classify_alone(own.where(own.labels == 2), new.embeddings, prior_weight=1).unique().tolist() == [2]


def test_waiting_cases_go_together_and_each_gets_its_own_result():
    sizes, results, go = [], {}, threading.Event()
    batcher = Batcher(lambda cases: sizes.append(len(cases)) or 2 * cases, size=3)
    MODEL_THREAD.submit(go.wait)
    callers = [
        threading.Thread(target=lambda n=n: results.update({n: int(batcher(torch.tensor(n)))})) for n in range(7)
    ]
    for caller in callers:
        caller.start()
    while len(batcher._waiting) < 7:
        go.wait(0.01)
    go.set()
    for caller in callers:
        caller.join()
    assert (sizes, results) == ([3, 3, 1], {n: 2 * n for n in range(7)})


def test_an_error_in_a_batch_reaches_its_caller_and_stops_nothing():
    batcher = Batcher(torch.linalg.inv, size=3)
    with pytest.raises(torch.linalg.LinAlgError):
        batcher(torch.zeros(1, 1))
    assert batcher(torch.full((1, 1), 2.0)) == 0.5
