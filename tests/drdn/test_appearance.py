import numpy as np
import pytest
import torch

from tests.drdn.tiny import random_pixels, seeded
from wardround.model.drdn.appearance import FEATURES_PER_INPUT, appearance_of, describe, joined, lies_outside

# Of one made-up picture, as format 2 described it: its colour, and its texture at each scale.
THEN = [
    [2.173, -0.147, -0.358, -1.688, -1.2, -1.298, 0.333, 0.779, 0.169],
    [-2.376, -2.085, -1.706, 0.432, -5.041, 2.063, 0.462, 0.613, -0.514],
    [-1.831, -1.535, -1.214, 0.383, -3.925, 2.175, 0.487, 0.605, -0.536],
    [-1.466, -1.037, -0.841, 0.213, -3.2, 1.973, 0.476, 0.642, -0.466],
    [-1.391, -0.833, -1.022, 0.22, -2.091, 1.76, 0.53, 0.614, -0.179],
]


def correlated(cases, seed):
    mixing = torch.randn(8, FEATURES_PER_INPUT, generator=seeded())
    return torch.randn(cases, 8, generator=seeded(seed)) @ mixing


def test_a_plain_picture_has_only_its_colour():
    described = describe(torch.tensor([255, 0, 0], dtype=torch.uint8).view(1, 1, 1, 3, 1, 1).expand(1, 1, 1, 3, 16, 16))
    none = torch.tensor(0.002).log().item()
    colour, texture = [5 / 3, 5, 2.5, *[none] * 3, 0, 0, 0], [*[none] * 3, *[0] * 6]
    assert described[0].tolist() == pytest.approx(colour + 4 * texture, abs=1e-2)


def test_stored_regions_keep_their_meaning():
    """If this fails, models that were stored earlier would refuse other cases than they did."""
    rows, columns = torch.meshgrid(torch.arange(32), torch.arange(32), indexing="ij")
    picture = torch.stack([rows * columns % 256, 7 * rows, (5 * columns + rows**2) % 256]).to(torch.uint8)
    assert describe(picture[None, None, None]).view(5, 9).numpy() == pytest.approx(np.array(THEN), abs=2e-3)


def test_views_are_averaged_and_inputs_joined():
    pixels = random_pixels(2, inputs=2, views=3)
    each = describe(pixels.view(12, 1, 1, 3, 32, 32)).view(2, 2, 3, -1)
    assert torch.allclose(describe(pixels), each.mean(dim=2).flatten(1), atol=1e-5)


@pytest.mark.parametrize("patients", [10, 40, 300])
def test_a_domain_of_any_size_keeps_its_new_cases_and_refuses_distant_ones(patients):
    refused = []
    for seed in range(1, 11):
        familiar = joined([appearance_of(correlated(patients, seed), torch.arange(patients))])
        refused.append(lies_outside(correlated(200, 100 + seed), familiar).float().mean())
        assert lies_outside(correlated(200, 100 + seed) + 30, familiar).all()
    assert torch.stack(refused).mean() < 0.03


def test_few_patients_send_no_covariance_however_many_cases_they_have():
    whitening = torch.tensor(appearance_of(correlated(300, 1), torch.arange(300) % 30).whitening)
    assert torch.equal(whitening, whitening.diag().diag())


def test_a_few_odd_cases_do_not_make_their_kind_familiar():
    odd = torch.randn(FEATURES_PER_INPUT, generator=seeded(5))
    taught = correlated(300, 1) + odd * (torch.arange(300) < 5)[:, None]
    assert lies_outside(correlated(100, 2) + odd, joined([appearance_of(taught, torch.arange(300))])).all()


def test_cases_that_are_all_alike_still_give_a_region():
    same = describe(random_pixels(1)).expand(3, -1)
    assert not lies_outside(same, joined([appearance_of(same, torch.arange(3))])).any()
