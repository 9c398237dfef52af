"""Between DRDN's modules and the arrays that travel."""

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from wardround.model.drdn.network import TaskNetwork
from wardround.protocol.recipe import DrdnRecipe
from wardround.protocol.study import Study
from wardround.protocol.whole_network import WholeNetwork


def recipe_of(study: Study) -> DrdnRecipe:
    if not study.drdn:
        raise ValueError(f"The study {study.name} does not use DRDN.")
    return study.drdn


def empty_network(study: Study) -> TaskNetwork:
    """With no task, and a backbone that has yet to be drawn or loaded."""
    return TaskNetwork(recipe_of(study), study.size_px, len(study.inputs))


@torch.no_grad()
def pack(network: TaskNetwork) -> WholeNetwork:
    return WholeNetwork(
        backbone=flatten(network.backbone),
        tokens=torch.stack(list(network.tokens)).cpu().numpy(),
        heads=torch.cat(list(network.heads)).cpu().numpy(),
        classes=np.array(network.label_ids, np.int64),
        task_sizes=np.array([len(head) for head in network.heads], np.int64),
    )


def unpack(study: Study, weights: WholeNetwork) -> TaskNetwork:
    network = empty_network(study)
    unflatten(network.backbone, weights.backbone)
    network.tokens.extend(torch.tensor(each) for each in weights.tokens)
    network.heads.extend(torch.tensor(each) for each in np.split(weights.heads, weights.task_sizes.cumsum()[:-1]))
    network.label_ids = weights.classes.tolist()
    return network


def flatten(module: nn.Module) -> np.ndarray:
    """Its parameters in the order in which they are declared, which is therefore part of the stored format."""
    return parameters_to_vector(module.parameters()).detach().cpu().numpy()


def unflatten(module: nn.Module, values: np.ndarray) -> None:
    vector_to_parameters(torch.tensor(values), module.parameters())
    for weight in module.parameters():
        # As views of one vector they could not be saved in a checkpoint.
        weight.data = weight.data.clone()


def count_weights(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
