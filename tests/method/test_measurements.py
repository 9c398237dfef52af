"""The measurements that end a volume's embedding, and what a small protected site gains by them."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.method.patients import LIMIT, draw, share_right, statistics_of, summary_of
from wardround.learning import releases
from wardround.learning.estimate import MAX_BASIS_WIDTH, Estimate
from wardround.model.measurements import measure_finding, measure_slabs, measure_whole, spot_clarities
from wardround.protocol.study import Study

SIDE = torch.arange(112) - 55.5
RADII = (SIDE[:, None] ** 2 + SIDE**2).sqrt()


def disc(radius):
    return (radius > RADII).float().expand(1, 3, -1, -1)


def test_a_wider_structure_moves_the_spectrum_to_a_wider_sieve_of_its_own_polarity():
    def strongest(slabs):
        return int(measure_slabs(slabs)[0, :10].argmax())

    assert [strongest(0.4 + 0.4 * disc(radius)) for radius in (1, 2.5, 5, 9, 15)] == [0, 1, 2, 3, 4]
    assert [strongest(0.8 - 0.4 * disc(radius)) for radius in (1, 15)] == [5, 9]


def test_a_solid_spot_counts_for_more_than_a_dot_or_an_edge_that_stands_out_as_much():
    def clearness(close_up):
        return float(spot_clarities(close_up[:, :1], torch.tensor([[0.3]])))

    edge = (SIDE > -15).float().expand(1, 1, 112, -1)
    assert min(clearness(disc(18)), clearness(0.6 - 0.4 * disc(18))) > 0.8
    assert [clearness(disc(4)), clearness(edge)] == pytest.approx([0.3, 0.3])


def test_a_scanners_contrast_changes_nothing():
    slabs = 0.3 + 0.2 * torch.rand(1, 3, 112, 112, generator=torch.Generator().manual_seed(0)) + 0.3 * disc(12)
    plain, flatter = (measure_whole(measure_slabs(each), torch.zeros(1, 1)) for each in (slabs, 0.2 + slabs / 2))
    torch.testing.assert_close(plain, flatter, atol=0.003, rtol=0)


def test_a_findings_width_outline_and_grey_are_those_of_its_mask():
    def measured(mask, grey):
        picture = 0.2 + (grey - 0.2) * mask
        vector = measure_finding(picture, picture * mask)[0]
        return vector[:-1] / vector[-1]

    small, large, white = measured(disc(8), 0.5), measured(disc(16), 0.5), measured(disc(8), 1.0)
    ring = measured(disc(16) - disc(12), 0.5)
    assert float(large[0] - small[0]) == pytest.approx(0.15 * math.log(2), abs=0.005)
    assert ring[1] > large[1] + 0.3
    assert (white - small > 0.1).tolist() == [False, False, True, False, True, False]


@pytest.mark.parametrize("grey", [0.0, 1.0])
def test_a_blank_volume_and_an_empty_mask_have_measurements_of_length_1(grey):
    blank = torch.full((2, 3, 16, 16), grey)
    for measured in (measure_whole(measure_slabs(blank), torch.zeros(2, 1)), measure_finding(blank, 0 * blank)):
        torch.testing.assert_close(measured.norm(dim=1), torch.ones(2))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, True), ({"mask": True}, True), ({"slices_per_plane": 3}, False), ({"measurements": False}, False)],
)
def test_a_new_study_has_them_and_a_stored_one_keeps_its_embedding(settings, expected):
    study = Study(name="s", kind="volume", **settings)
    stored = json.loads(study.model_dump_json())
    assert study.measurements == Study.model_validate(stored).measurements == expected
    stored.pop("measurements", None)
    assert not Study.model_validate(stored).measurements


def measured(counts, seed, told=True):
    """Only the first two of 12 measurements tell the classes apart, and they vary far less than the rest does."""
    sample = draw(counts, seed, apart=0)
    values = torch.randn(len(sample.labels), 12, generator=torch.Generator().manual_seed(seed + 1000))
    values[:, :2] += 2 * sample.labels[:, None]
    return replace(sample, embeddings=torch.cat([sample.embeddings, 0.01 * values], dim=1), measurements=12 * told)


def test_small_protected_sites_learn_from_measurements_what_the_noise_hides_among_all_features():
    def mean_right(told):
        studies = ([measured([15, 15], 10 * seed + site, told) for site in range(2)] for seed in range(5))
        return np.mean([share_right(statistics_of(each, 2, LIMIT), measured([200, 200], 99)) for each in studies])

    assert mean_right(told=True) > 0.85
    assert mean_right(told=False) < 0.6


def test_a_wide_study_still_asks_for_every_measurement():
    estimate = Estimate(statistics_of([measured([100] * 4, seed) for seed in range(3)], 4))
    basis = estimate.basis_for(0).double()
    wanted = torch.eye(basis.shape[1]).double()[-12:]
    assert len(estimate.span) > MAX_BASIS_WIDTH >= len(basis)
    torch.testing.assert_close(wanted @ torch.linalg.pinv(basis) @ basis, wanted, atol=1e-4, rtol=0)


def test_their_spread_is_told_with_noise():
    sample = measured([30, 30], 0)
    exact = summary_of(sample, 2).measured_within
    noisy = [summary_of(sample, 2, LIMIT, seed).measured_within / exact for seed in range(20)]
    assert exact == pytest.approx(12e-4, rel=0.15)
    assert np.mean(noisy) == pytest.approx(1, abs=0.1)
    assert 0.01 < np.std(noisy) < 0.3


def test_a_site_too_small_for_a_covariance_spends_that_share_on_its_means(monkeypatch):
    def projection(patients):
        return statistics_of([measured([patients] * 2, 0)], 2, LIMIT)[0].projection

    small, large = projection(12), projection(200)
    assert (small.scatter_patients, small.scatter.any()) == (0, False)
    assert large.scatter_patients > 50
    monkeypatch.setattr(releases, "_LEAST_SCATTER_PATIENTS", 1e-9)
    assert (small.deviations < 0.8 * projection(12).deviations).all()
