"""Masked reconstruction. It reads the backbone's patch path alone, so its gradient reaches no token and no head."""

import torch
from torch import Generator, Tensor, nn

from wardround.model.drdn.blocks import Block, draw_weights
from wardround.model.drdn.network import TOKEN_SPREAD
from wardround.protocol.recipe import DrdnRecipe


class Decoder(nn.Module):
    """One block over the visible patches and a learned token for each masked place."""

    def __init__(self, recipe: DrdnRecipe, size_px: int) -> None:
        super().__init__()
        self.mask_tokens = nn.Parameter(torch.zeros((size_px // recipe.patch_px) ** 2, recipe.width))
        self.block = Block(recipe.width, recipe.heads)
        self.norm = nn.LayerNorm(recipe.width)
        self.pixels = nn.Linear(recipe.width, 3 * recipe.patch_px**2)

    def draw(self, generator: Generator) -> None:
        draw_weights(self, generator)
        nn.init.normal_(self.mask_tokens, std=TOKEN_SPREAD, generator=generator)

    def forward(self, encoded: Tensor, masked: Tensor) -> Tensor:
        """[pictures, visible, width] to the pixels of the patches that `masked` [pictures, count] indexes."""
        x = self.block(torch.cat([encoded, nn.functional.embedding(masked, self.mask_tokens)], dim=1))
        return self.pixels(self.norm(x[:, encoded.shape[1] :])).float()


def choose_masks(pictures: int, patches: int, masked_share: float, generator: Generator) -> tuple[Tensor, Tensor]:
    """The indices of each picture's visible patches and of its masked ones. Neither is empty."""
    order = torch.rand(pictures, patches, generator=generator).argsort(dim=1)
    masked = min(max(round(masked_share * patches), 1), patches - 1)
    return order[:, masked:], order[:, :masked]
