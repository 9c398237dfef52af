"""DRDN's losses, apart from plain cross-entropy."""

import torch.nn.functional as F
from torch import Tensor

TEMPERATURE = 2.0
# A blank patch, as around most scans, has no variance to divide by.
_VARIANCE_FLOOR = 1e-4


def reconstruction(predicted: Tensor, patches: Tensor) -> Tensor:
    """The mean squared error against patches [..., pixels] that are each brought to mean 0 and variance 1."""
    return F.mse_loss(predicted, F.layer_norm(patches, patches.shape[-1:], eps=_VARIANCE_FLOOR))


def distillation(logits: Tensor, taught: Tensor) -> Tensor:
    """T^2 KL(teacher || student) at temperature T, over the teacher's classes, which are the first of `logits`."""
    student, teacher = (F.log_softmax(each / TEMPERATURE, dim=1) for each in (logits[:, : taught.shape[1]], taught))
    return TEMPERATURE**2 * F.kl_div(student, teacher, reduction="batchmean", log_target=True)


def diversity(logits: Tensor, columns: Tensor, old_classes: int) -> Tensor:
    """Each task's auxiliary cross-entropy, averaged. `logits` is [tasks, cases, 1 + new classes].

    All `old_classes`, which are the first `columns` [cases], count as class 0.
    """
    targets = (columns - old_classes + 1).clamp(min=0)
    return F.cross_entropy(logits.flatten(0, 1), targets.repeat(len(logits)))
