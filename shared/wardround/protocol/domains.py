"""What the coordinator knows of a site's labelled folder."""

from pydantic import Field, NonNegativeInt

from wardround.protocol.base import Frozen, Name, Sha256
from wardround.protocol.labels import MAX_LABELS


class DomainRef(Frozen):
    """A domain, pinned by a hash of its cases."""

    site: Name
    name: Name
    digest: Sha256

    @property
    def id(self) -> str:
        return f"{self.site}/{self.name}"


class DomainOffer(Frozen):
    name: Name
    digest: Sha256
    classes: dict[NonNegativeInt, NonNegativeInt] = Field(
        max_length=MAX_LABELS, description="Training cases by label id, for classes with enough patients"
    )
    left_out: NonNegativeInt = Field(description="Cases that are unusable, or in a class that is too small")
