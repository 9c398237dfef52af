"""The mechanism draws from the system's secure source, so these bounds are wide enough never to be met by chance."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from wardround.learning.whitening import pool_means

from wardround.learning import privacy
from wardround.learning.statistics import Sample, blurred


def sample(labels, patients, seed=0, features=300):
    generator = torch.Generator().manual_seed(seed)
    points = F.normalize(1 + 0.3 * torch.randn(len(labels), features, generator=generator))
    return Sample(points, torch.tensor(labels), torch.tensor(patients))


@pytest.mark.parametrize("epsilon", [1.0, 4.0, 8.0])
def test_the_noise_meets_the_gaussian_mechanisms_exact_condition_with_little_to_spare(epsilon):
    def delta(scale):
        return norm.cdf(0.5 / scale - epsilon * scale) - np.exp(epsilon) * norm.cdf(-0.5 / scale - epsilon * scale)

    assert delta(privacy.noise_scale(epsilon)) <= privacy.DELTA < delta(0.85 * privacy.noise_scale(epsilon))


@given(st.lists(st.integers(0, 2), min_size=1, max_size=30), st.integers(0, 100))
def test_one_patient_moves_all_releases_together_by_at_most_what_the_noise_covers(their_labels, seed):
    """The second run gets the first's noisy answers, as an adaptive composition assumes."""
    labels, patients = [0, 1, 2] * 40, [*range(120)]
    without = sample(labels, patients)
    outlier = F.normalize(torch.randn(300, generator=torch.Generator().manual_seed(seed)) - 1, dim=0)
    with_them = Sample(
        torch.cat([without.embeddings, outlier.expand(len(their_labels), -1)]),
        torch.tensor(labels + their_labels),
        torch.tensor(patients + [120] * len(their_labels)),
    )
    first, moves = [], []

    def replay(values, scale):
        moves.append(float((values - first[len(moves)]).norm() / scale))
        return first[len(moves) - 1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(privacy, "_noised", lambda values, scale: first.append(values) or values)
        privacy.private_means(without, 3, parts=1, epsilon=4.0, min_patients=5)
        patch.setattr(privacy, "_noised", replay)
        privacy.private_means(with_them, 3, parts=1, epsilon=4.0, min_patients=5)
    assert len(moves) == 3
    assert 0.5 < np.linalg.norm(moves) * privacy.noise_scale(4.0) <= 1.0001


def test_the_stated_noise_is_added_afresh_and_a_class_of_two_is_not_released():
    cases = sample([0] * 400 + [1] * 2, [*range(402)])
    first, second = (privacy.private_means(cases, 3, parts=1, epsilon=4.0, min_patients=60) for _ in range(2))
    assert (first.counts[1:].tolist(), first.means[1:].any()) == ([0, 0], False)
    error = first.counts[0] * (first.means[0] - cases.embeddings[:400].mean(dim=0).numpy())
    assert error.std() == pytest.approx(first.noise.deviation, rel=0.3)
    assert not np.array_equal(first.means, second.means)


def test_a_noisy_mean_weighs_as_much_as_the_cases_that_would_be_as_precise():
    counts, means = torch.tensor([[100], [100]]), torch.tensor([[[0.0] * 25], [[0.1] * 25]])
    # Noise of 25 * 3^2 / 100^2 is nine times the 0.25 / 100 of sampling, so 100 cases are worth 10.
    pooled = pool_means(counts, means, 1, deviations=torch.tensor([0.0, 3.0]))
    assert (int(pooled.counts), float(pooled.means[0, 0])) == (200, pytest.approx(0.1 * 10 / 110))


def test_noise_does_not_pass_for_distance_between_classes():
    generator, counts = torch.Generator().manual_seed(0), torch.tensor([[100, 100]])
    true = torch.stack([torch.zeros(4000), torch.full((4000,), 0.01)])
    noisy = true + torch.randn(2, 4000, generator=generator) / 100
    found, gap = pool_means(counts, noisy[None], 1, deviations=torch.ones(1)).means, noisy[1] - noisy[0]
    # Along the one axis that a classifier can use, the true means are a third as far apart as the noisy ones.
    assert float((found[1] - found[0]) @ gap) == pytest.approx(float(true[1] @ gap), rel=0.15)


def test_blur_can_be_neither_averaged_nor_subtracted_away():
    exact = torch.ones(1, 2000)
    answers = torch.cat([blurred(exact, b"secret", bytes([question])) for question in range(100)])
    assert torch.equal(blurred(exact, b"secret", bytes([0])), answers[:1])
    assert float((answers.mean(dim=0) - 1).std()) == pytest.approx(0.55, rel=0.1)
    assert float((answers[0] - answers[1]).std()) == pytest.approx(0.55 * 2**0.5, rel=0.1)
    assert not torch.equal(blurred(exact, b"another", bytes([0])), answers[:1])
