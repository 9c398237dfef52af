"""Parts of an embedding that vary by different amounts."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.method.patients import LIMIT, statistics_of
from wardround.learning.balance import balancing_weights, head_of, part_spreads
from wardround.learning.statistics import Sample


def patients(count, seed):
    """Only the quiet first part tells the classes apart. The loud second varies 16 times as much."""
    labels = torch.arange(count) % 2
    parts = torch.randn(count, 2, 200, generator=torch.Generator().manual_seed(seed))
    parts[:, 0] += 0.35 * labels[:, None]
    embeddings = 1 + (parts * torch.tensor([[0.01], [0.04]])).flatten(1)
    return Sample(embeddings, labels, torch.arange(count), parts=2)


def test_small_sites_learn_from_a_quiet_part():
    def mean_right(parts):
        tested, rights = patients(400, 99), []
        for seed in range(4):
            sites = [replace(patients(30, 10 * seed + site), parts=parts) for site in range(2)]
            head = head_of(statistics_of(sites, 2, math.inf), prior_weight=0)
            rights.append((head.classify(tested.embeddings) == tested.labels).float().mean())
        return np.mean(rights)

    assert mean_right(parts=2) > 0.9
    assert mean_right(parts=1) < 0.75


def test_a_protected_site_tells_nothing_of_its_parts():
    (sent,) = statistics_of([patients(30, 0)], 2, LIMIT)
    assert sent.summary.part_spreads == ()


@pytest.mark.parametrize("seed", range(5))
def test_the_weights_even_the_parts_out_and_keep_the_measurements(seed):
    scales = torch.rand(3, generator=torch.Generator().manual_seed(seed)) + 0.4
    embeddings = torch.randn(50, 32) * torch.cat([scales.repeat_interleave(10), torch.ones(2)])
    sample = Sample(embeddings, torch.arange(50) % 2, torch.arange(50), measurements=2, parts=3)
    weights = balancing_weights(part_spreads(sample), 32, 2)
    evened = part_spreads(replace(sample, embeddings=embeddings * weights))
    torch.testing.assert_close(evened, part_spreads(sample).mean().expand(3))
    assert weights[-2:].tolist() == [1, 1]


def test_a_part_that_never_varies_is_not_blown_up():
    weights = balancing_weights(torch.tensor([0.0, 0.2]), 2, 0)
    assert weights.tolist() == pytest.approx([20**0.5, 1])
    assert balancing_weights(torch.zeros(2), 2, 0).tolist() == pytest.approx([1, 1])
