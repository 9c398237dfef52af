"""What every training keeps beside its weights, so that it can go on exactly as it would have."""

from collections.abc import Iterable, Mapping

import torch
from torch import Generator, Tensor
from torch.optim import Optimizer


def place_of(done: int, generator: Generator, optimizer: Optimizer) -> dict[str, Tensor]:
    """The steps done, the random state, and Adam's moments by the index of their weight."""
    moments = optimizer.state_dict()["state"]
    flat = {f"{index} {name}": tensor for index, each in moments.items() for name, tensor in each.items()}
    return {"done": torch.tensor(done), "generator": generator.get_state()} | flat


def return_to(place: Mapping[str, Tensor], generator: Generator, optimizer: Optimizer, indices: Iterable[int]) -> int:
    """Restores `generator` and the moments of the weights at `indices`, and gives the steps done."""
    generator.set_state(place["generator"])
    moments = {
        index: {name: place[f"{index} {name}"] for name in ("step", "exp_avg", "exp_avg_sq")} for index in indices
    }
    optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
    return int(place["done"])
