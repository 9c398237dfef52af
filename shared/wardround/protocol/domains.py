"""What the coordinator knows of a site's labelled folder."""

from typing import Self

from pydantic import AwareDatetime, Field, NonNegativeInt, model_validator

from wardround.protocol.base import Frozen, Name, Sha256
from wardround.protocol.labels import MAX_LABELS

# What a round takes of a domain's budget at most: with a training, and the statistics and comparison that follow it.
ANSWERS_A_ROUND = 8


class DomainRef(Frozen):
    """A domain, pinned by a hash of its cases."""

    site: Name
    name: Name
    digest: Sha256

    @property
    def id(self) -> str:
        return f"{self.site}/{self.name}"


class DomainOffer(Frozen):
    """Until the site has approved the study's terms, it holds a name and nothing that comes from the data."""

    name: Name
    approved: bool = False
    refreshes: bool = Field(default=False, description="The approval covers later rounds too")
    validates: bool = Field(default=False, description="It teaches nothing, and all of its cases test a version")
    digest: Sha256 | None = Field(default=None, description="A hash of the cases, under a key that the site keeps")
    classes: dict[NonNegativeInt, NonNegativeInt] = Field(
        default={},
        max_length=MAX_LABELS,
        description="Training cases by label id, or all cases of a domain that validates. Empty under --epsilon.",
    )
    left_out: NonNegativeInt = Field(default=0, description="Cases that are unusable, or in a class that is too small")
    answers_left: NonNegativeInt | None = Field(
        default=None, description="Of its budget, as its site last said: on approving, or at the end of a round"
    )
    max_labels: NonNegativeInt | None = Field(default=None, description="The approval covers a study with this many")

    @model_validator(mode="after")
    def _figures_follow_approval(self) -> Self:
        if self.approved and not self.digest:
            raise ValueError("an approved domain needs a digest")
        if not self.approved and (self.digest or self.classes or self.left_out or self.refreshes or self.validates):
            raise ValueError("a domain that is not approved has only a name")
        return self


class PastWithdrawal(Frozen):
    """A domain's last withdrawal by its site. `at` is by the site's clock."""

    study: Name
    name: Name
    at: AwareDatetime
    offered_again: bool


class Confirmation(Frozen):
    """Every withdrawal that a site has ever made, which it repeats whenever it connects."""

    withdrawals: tuple[PastWithdrawal, ...] = ()
