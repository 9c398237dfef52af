"""Each loss on three cases in a plane, with answers worked out by hand."""

import math

import pytest
import torch

from wardround.learning import losses
from wardround.learning.training import Objective
from wardround.model.prototypes import Head

POINTS = torch.tensor([[1.0, 0], [0.6, 0.8], [0, 1]])
LABELS = torch.tensor([0, 0, 1])
# The prototypes are (1, 0), (0, 1) and (0.8, -0.6).
COSINES = torch.tensor([[1.0, 0, 0.8], [0.6, 0.8, 0], [0, 1, -0.6]])
LOCAL = torch.tensor([True, True, False])
EARLIER = torch.tensor([False, True, True])

POSITIVE = (0 + 0.4 + 0) / 3
SEPARATION = (2 * math.log(1 + math.exp(-1)) + math.log(1 + math.exp(0.2))) / 3
SUPPRESSION = (0 + 0.8 + 0.8 + 0 + 0) / 5
COMPACTNESS = 0.4


def test_positive_alignment():
    assert losses.positive_alignment(COSINES, LABELS).item() == pytest.approx(POSITIVE)


def test_separation_is_among_the_domains_own_classes():
    assert losses.intra_domain_separation(COSINES, LABELS, LOCAL).item() == pytest.approx(SEPARATION)


def test_suppression_spares_a_cases_own_class():
    assert losses.cross_domain_suppression(COSINES, LABELS, EARLIER).item() == pytest.approx(SUPPRESSION)


def test_compactness():
    assert losses.intra_class_compactness(POINTS, LABELS).item() == pytest.approx(COMPACTNESS)


def test_terms_with_no_pairs_are_zero():
    assert losses.intra_class_compactness(POINTS, torch.arange(3)) == 0
    assert losses.cross_domain_suppression(COSINES, LABELS, torch.zeros(3, dtype=torch.bool)) == 0


def test_the_pushing_terms_grow_with_progress():
    total = losses.contrastive_loss(POINTS, COSINES, LABELS, LOCAL, EARLIER, progress=0.25)
    assert total.item() == pytest.approx(POSITIVE + COMPACTNESS + (SEPARATION + SUPPRESSION) / 4)


def test_training_adds_the_domains_own_frequencies_and_ignores_classes_that_it_lacks():
    head = Head(
        label_ids=torch.tensor([0, 2, 5]),
        counts=torch.tensor([100, 100, 100]),
        centre=torch.zeros(2),
        projection=torch.eye(2),
        prototypes=torch.tensor([[1.0, 0, 0], [0, 1, 0], [1, 0, 0]]),
        scale=torch.tensor(5.0),
        log_prior=torch.zeros(3),
    )
    objective = Objective(head, labels=torch.tensor([0, 0, 0, 2]), contrastive_weight=0)
    # (1.5, 0) is lifted to (1.5, 0, 2), whose cosines are 0.6, 0 and 0.6.
    loss = objective(torch.tensor([[1.5, 0]]), torch.tensor([2]), progress=0)
    assert loss.item() == pytest.approx(math.log(1 + 3 * math.exp(3)))
