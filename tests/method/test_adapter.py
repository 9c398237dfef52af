"""The adapter, fusion and the merge, against numbers worked out by hand."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from wardround.learning.merge import fuse, fusion_alpha, merge_b
from wardround.model.vit.adapter import DynamicRank, active_factors, expand_factors, make_a
from wardround.model.vit.encoder import Architecture

LN3 = math.log(3)  # sigmoid(LN3) = 3/4, with a slope of 3/16


def adapter_with(scores, min_rank=1):
    adapter = DynamicRank(depth=1, width=2, max_rank=len(scores), min_rank=min_rank)
    adapter.scores.data[:] = torch.tensor(scores)
    return adapter


def test_a_has_orthonormal_rows_and_follows_its_seed():
    shape = Architecture(16, 2, 2, 32, 8, 4, (0.5,) * 3, (0.5,) * 3)
    a = make_a(shape, rank=4, seed=3)
    torch.testing.assert_close(a @ a.mT, torch.eye(4).expand(2, 2, 4, 4))
    assert torch.equal(a, make_a(shape, 4, seed=3))
    assert not torch.equal(a, make_a(shape, 4, seed=4))


def test_b_starts_at_zero_with_every_rank_active():
    adapter = DynamicRank(2, 8, max_rank=6, min_rank=2)
    assert not adapter().any()
    assert adapter.mask().all()


def test_the_mask_is_binary_with_a_floor():
    assert adapter_with([LN3, -LN3, 2.0, -1.0]).mask()[0, 0].tolist() == [1, 0, 1, 0]
    assert adapter_with([-4.0, -1.0, -3.0, -2.0], min_rank=2).mask()[0, 0].tolist() == [0, 1, 0, 1]


def test_the_gradient_passes_straight_through_the_mask():
    adapter = adapter_with([LN3, -LN3, 0.0])
    (adapter.mask()[0, 0] @ torch.tensor([1.0, 2.0, 4.0])).backward()
    assert adapter.scores.grad[0, 0].tolist() == pytest.approx([3 / 16, 2 * 3 / 16, 4 / 4])
    assert adapter.thresholds.grad[0, 0].item() == pytest.approx(-7)


def test_sparsity_is_the_mean_sigmoid():
    assert adapter_with([LN3, LN3, 0.0]).sparsity().item() == pytest.approx((0.75 + 0.75 + 0.5) / 3)


def test_b_keeps_the_active_directions_and_scales_them_up():
    adapter = adapter_with([1.0, -1.0])
    adapter.u.data[:] = torch.tensor([[1.0, 10], [2, 20]])
    adapter.v.data[:] = torch.tensor([[3.0, 4], [50, 60]])
    # One of two ranks is active, so B = 2 * [1, 2]^T [3, 4].
    assert adapter()[0, 3].tolist() == [[6, 8], [12, 16]]


@given(st.integers(0, 1000), st.integers(1, 6))
def test_the_factors_that_travel_rebuild_b(seed, min_rank):
    torch.manual_seed(seed)
    adapter = DynamicRank(2, 5, max_rank=6, min_rank=min_rank)
    for weight in (adapter.u, adapter.v, adapter.scores):
        weight.data.normal_()
    adapter.u.data /= 100
    mask, u_columns, v_rows = active_factors(adapter)
    assert mask.sum(dim=-1).min() >= min_rank
    assert u_columns.dtype == torch.float16
    assert len(u_columns) == len(v_rows) == mask.sum()
    torch.testing.assert_close(expand_factors(mask, u_columns, v_rows), adapter(), atol=5e-4, rtol=0.002)


@pytest.mark.parametrize(("progress", "alpha"), [(0, 0.1), (1 / 3, 0.325), (0.5, 0.55), (1, 1)])
def test_alpha_rises_on_a_cosine(progress, alpha):
    assert fusion_alpha(progress, initial=0.1) == pytest.approx(alpha)


def test_fusion_adds_what_is_left_of_the_merged_b():
    assert fuse(torch.tensor(2.0), torch.tensor(8.0), alpha=0.25) == 8
    assert fuse(torch.tensor(2.0), torch.tensor(8.0), alpha=1) == 2


@pytest.mark.parametrize(
    ("values", "cases", "merged"),
    [([5], [7], 5), ([1, 5], [30, 10], 2 * math.sqrt(2)), ([1, 2, 3, 4, 10], [1] * 5, 4 * 2)],
)
def test_the_merge_is_a_weighted_mean_times_the_gain(values, cases, merged):
    assert merge_b(map(torch.tensor, values), cases, max_gain=2).item() == pytest.approx(merged)
