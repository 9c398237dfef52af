"""Which patches drove an answer: each token's gradient times its difference from the picture's mean token."""

from itertools import product

import torch
from torch import Tensor, nn

from wardround.model.prototypes import Head
from wardround.model.vit.encoder import Encoder
from wardround.model.vit.pooling import SlabsAndSpots, join_views, pool


def patch_evidence(encoder: Encoder, head: Head, pixels: Tensor, column: int) -> Tensor:
    """[inputs, views, 3, size, size] to [inputs, views, grid, grid]: how much each patch speaks for one class.

    Tokens are read half way up, where they are still about their own place, and all of the embedding is above them.
    """
    pictures = pixels.flatten(0, 1).to(encoder.device).split(1)
    features = torch.cat([pool(encoder(picture)) for picture in pictures]).cpu().requires_grad_()
    logits = head.logits(join_views(features.view(1, *pixels.shape[:2], -1)))[0]
    (gradients,) = torch.autograd.grad(logits[column] - logits.mean(), features)
    evidence = torch.cat([_evidence(encoder, *each) for each in zip(pictures, gradients.split(1), strict=True)])
    grid = pixels.shape[-1] // encoder.shape.patch_px
    return evidence.view(*pixels.shape[:2], grid, grid).cpu()


def whole_volume_evidence(encoder: Encoder, pooling: SlabsAndSpots, head: Head, pixels: Tensor, column: int) -> Tensor:
    """As `patch_evidence`, in logits. A close-up's patches share evenly what the answer would lose without it."""
    with torch.no_grad():
        tokens = [encoder.patch_tokens(each.to(encoder.device)) for each in pooling.pictures(pixels[None]).split(1)]
    layers = [torch.cat(layer).cpu().requires_grad_() for layer in zip(*tokens, strict=True)]
    grid = pixels.shape[-1] // encoder.shape.patch_px
    features = pooling.pool(layers[0], layers[1], grid).unflatten(0, (1, *pixels.shape[:2]))
    weights = pooling.weights(pixels[None])

    def lead(weights: Tensor) -> Tensor:
        logits = head.logits(pooling.join_weighted(features, weights))[0]
        return logits[column] - logits.mean()

    evidence = torch.zeros(*pixels.shape[:2], grid, grid)
    for layer, pull in zip(layers, torch.autograd.grad(lead(weights), layers), strict=True):
        patches = layer.detach()
        evidence += (pull * (patches - patches.mean(dim=1, keepdim=True))).sum(dim=-1).view_as(evidence)
    for place, close_up in product(range(len(pixels)), range(-pooling.close_ups, 0)):
        without = weights.clone()
        without[0, place, close_up] = 0
        evidence[place, close_up] = (lead(weights) - lead(without)).detach() / grid**2
    return evidence


def _evidence(encoder: Encoder, picture: Tensor, gradient: Tensor) -> Tensor:
    """[1, patches]. One picture at a time, so that a volume takes no more memory than a photograph."""
    kept: list[Tensor] = []

    def keep(block: nn.Module, inputs: object, tokens: Tensor) -> None:
        kept.append(tokens.requires_grad_())

    with encoder.blocks[encoder.shape.depth // 2 - 1].register_forward_hook(keep):
        (pull,) = torch.autograd.grad(pool(encoder(picture)), kept, gradient.to(encoder.device))
    leading = encoder.shape.leading_tokens
    tokens = kept[0].detach()[:, leading:]
    return (pull[:, leading:] * (tokens - tokens.mean(dim=1, keepdim=True))).relu().sum(dim=-1)
