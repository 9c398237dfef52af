"""How a study learns. docs/explanation/method.md and docs/explanation/drdn.md explain each setting."""

from typing import Literal, Self

from pydantic import Field, model_validator

from wardround.protocol.base import Frozen


class Recipe(Frozen):
    epochs: int = Field(default=5, ge=0, le=200, description="0 leaves the backbone as it is")
    batch_size: int = Field(default=16, ge=2, le=256)
    learning_rate: float = Field(default=1e-3, gt=0, le=1)
    patch_share: float = Field(default=0.4, gt=0, le=1, description="Share of patches seen in training")
    max_rank: int = Field(default=16, ge=1, le=128)
    min_rank: int = Field(default=4, ge=1, le=128)
    sparsity_weight: float = Field(
        default=0.05, ge=0, description="The price of rank. At 1, every layer keeps min_rank."
    )
    initial_alpha: float = Field(default=0.1, ge=0, le=1, description="1 turns fusion off")
    contrastive_weight: float = Field(default=0.1, ge=0)
    max_gain: float = Field(default=2.5, ge=1, le=4)
    prior_weight: float = Field(default=0.2, ge=0, le=1, description="Lower favours rare classes")

    @property
    def trains(self) -> str:
        return f"a small adapter for {self.epochs} epoch(s)"

    @property
    def replayed_cases(self) -> int:
        return 0


class DrdnRecipe(Frozen):
    """The sizes and the schedule default to the paper's, which need a GPU."""

    depth: int = Field(default=6, ge=1, le=12)
    width: int = Field(default=384, ge=8, le=768)
    heads: int = Field(default=12, ge=1, le=48)
    patch_px: int = Field(default=16, ge=2, le=64)
    task_tokens: Literal["every layer", "last layer", "shared"] = "every layer"
    epochs: int = Field(default=400, ge=1, le=2000)
    batch_size: int = Field(default=256, ge=2, le=1024)
    learning_rate: float = Field(default=5e-4, gt=0, le=0.1)
    distortion: float = Field(default=0.0, ge=0, le=1, description="Strength of shifts, tints and blanked squares")
    masked_share: float = Field(default=0.75, gt=0, lt=1)
    reconstruction_weight: float = Field(default=1.0, ge=0, le=100)
    distillation_weight: float = Field(default=1.0, ge=0, le=100)
    diversity_weight: float = Field(default=1.0, ge=0, le=100)
    adjust_logits: bool = Field(default=True, description="Training adds the log of the site's class frequencies")
    exemplars: int = Field(default=2000, ge=0, le=100_000, description="The size of each site's buffer")
    balancing_epochs: int = Field(default=20, ge=0, le=2000)
    prototypes: bool = Field(default=True, description="The gate may choose prototypes over the network's heads")
    max_forgetting: float = Field(default=0.0, ge=0, le=1, description="Share of held-out patients that may be lost")

    @model_validator(mode="after")
    def _heads_share_the_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError("width must be a multiple of heads")
        return self

    @property
    def trains(self) -> str:
        return f"a whole network ({self.depth} blocks, {self.width} wide) for {self.epochs} epoch(s)"

    @property
    def replayed_cases(self) -> int:
        return self.exemplars

    @property
    def token_layers(self) -> int:
        return self.depth if self.task_tokens == "every layer" else 1
