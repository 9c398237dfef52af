"""Classifiers on the frozen backbone's class token. Each gives probabilities [cases, labels] for `queries`."""

import torch
import torch.nn.functional as F
from torch import Tensor

RANDOM_FEATURES = 10_000


def majority(embeddings: Tensor, labels: Tensor, queries: Tensor, label_count: int) -> Tensor:
    return (labels.bincount(minlength=label_count) / len(labels)).expand(len(queries), -1)


def class_means(embeddings: Tensor, labels: Tensor, queries: Tensor, label_count: int) -> Tensor:
    sums = F.one_hot(labels, label_count).float().T @ embeddings
    return _among_known(queries @ F.normalize(sums, dim=1).T, labels)


def ranpac(embeddings: Tensor, labels: Tensor, queries: Tensor, label_count: int) -> Tensor:
    """Ridge regression on rectified random features, with the ridge picked on a fifth of the training cases."""
    generator = torch.Generator().manual_seed(0)
    projection = torch.randn(embeddings.shape[1], RANDOM_FEATURES, generator=generator)
    features, targets = (embeddings @ projection).relu(), F.one_hot(labels, label_count).double()
    gram = (features @ features.T).double()
    held_out, *rest = torch.randperm(len(labels), generator=generator).tensor_split(5)
    fitted = torch.cat(rest)

    def solve(cases: Tensor, ridge: float) -> Tensor:
        return torch.linalg.solve(gram[cases][:, cases] + ridge * torch.eye(len(cases)), targets[cases])

    def error(ridge: float) -> float:
        return float(F.mse_loss(gram[held_out][:, fitted] @ solve(fitted, ridge), targets[held_out]))

    weights = solve(torch.arange(len(labels)), min((10.0**power for power in range(-1, 7)), key=error))
    return _among_known((queries @ projection).relu() @ features.T @ weights.float(), labels)


def _among_known(scores: Tensor, labels: Tensor) -> Tensor:
    return scores.masked_fill(labels.bincount(minlength=scores.shape[1]) == 0, -torch.inf).softmax(dim=1)


BASELINES = {"Majority class": majority, "Frozen class means": class_means, "RanPAC's head": ranpac}
