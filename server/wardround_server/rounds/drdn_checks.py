"""Whether a site's network and appearance could have come from DRDN."""

import numpy as np

from wardround.learning.drdn.learner import Decoder
from wardround.model.drdn.appearance import FEATURES_PER_INPUT
from wardround.model.drdn.network import count_weights, empty_network, recipe_of
from wardround.protocol.replies import Summary, TrainedNetwork
from wardround.protocol.study import Study
from wardround.protocol.tasks import StudyState, TrainNetwork
from wardround.protocol.whole_network import WholeNetwork

# Weights start at about 1 or less. With these, no activation can overflow.
MAX_WEIGHT = 1000


def could_be_taught(study: StudyState, request: TrainNetwork, reply: TrainedNetwork) -> bool:
    is_open = request.is_open or recipe_of(study.settings).task_tokens == "shared"
    return (
        _has_tasks(reply.weights, len(study.labels))
        and _has_weights(study.settings, reply)
        and (_grew_from(request.weights, reply.weights, is_open) if request.weights else len(reply.weights.tokens) == 1)
    )


def has_fitting_appearance(study: Study, summary: Summary) -> bool:
    appearance, features = summary.appearance, len(study.inputs) * FEATURES_PER_INPUT
    if appearance is None or not study.drdn:
        return appearance is None and not study.drdn
    return _are_weights(appearance.centre, (features,)) and _are_weights(appearance.whitening, (features, features))


def _has_tasks(network: WholeNetwork, labels: int) -> bool:
    classes, sizes = network.classes, network.task_sizes
    if not all(each.dtype == np.int64 and each.ndim == 1 and each.size for each in (classes, sizes)):
        return False
    are_labels = len(set(classes.tolist()) & set(range(labels))) == len(classes)
    return bool(are_labels and sizes.min() > 0 and sum(sizes.tolist()) == len(classes))


def _has_weights(study: Study, reply: TrainedNetwork) -> bool:
    recipe, network = recipe_of(study), reply.weights
    expected = (
        (network.backbone, (count_weights(empty_network(study)),)),
        (network.tokens, (len(network.task_sizes), recipe.token_layers, recipe.width)),
        (network.heads, (len(network.classes), len(study.inputs) * recipe.width)),
        (reply.decoder, (count_weights(Decoder(recipe, study.size_px)),)),
    )
    return all(_are_weights(array, shape) for array, shape in expected)


def _are_weights(array: np.ndarray, shape: tuple[int, ...]) -> bool:
    return array.dtype == np.float32 and array.shape == shape and bool(np.abs(array).max() <= MAX_WEIGHT)


def _grew_from(before: WholeNetwork, after: WholeNetwork, is_open: bool) -> bool:
    """By one task at most, with every old task as it was."""
    old_tasks = len(before.tokens) - is_open
    old_classes = int(before.task_sizes[:old_tasks].sum())
    return (
        len(after.tokens) <= old_tasks + 1
        and np.array_equal(after.classes[: len(before.classes)], before.classes)
        and np.array_equal(after.task_sizes[:old_tasks], before.task_sizes[:old_tasks])
        and np.array_equal(after.tokens[:old_tasks], before.tokens[:old_tasks])
        and np.array_equal(after.heads[:old_classes], before.heads[:old_classes])
    )
