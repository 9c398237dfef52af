"""How a study learns. docs/method.md gives the equations behind each setting."""

from pydantic import Field

from wardround.protocol.base import Frozen


class Recipe(Frozen):
    epochs: int = Field(default=4, ge=0, le=200, description="0 leaves the backbone as it is")
    batch_size: int = Field(default=16, ge=2, le=256)
    learning_rate: float = Field(default=1e-3, gt=0, le=1)
    patch_share: float = Field(default=0.5, gt=0, le=1, description="Share of patches seen in training")
    max_rank: int = Field(default=32, ge=1, le=128)
    min_rank: int = Field(default=4, ge=1, le=128)
    sparsity_weight: float = Field(default=1.0, ge=0)
    initial_alpha: float = Field(default=0.1, ge=0, le=1, description="1 turns fusion off")
    contrastive_weight: float = Field(default=0.1, ge=0)
    max_gain: float = Field(default=2.0, ge=1, le=4)
    prior_weight: float = Field(default=0.75, ge=0, le=1, description="Lower favours rare classes")
