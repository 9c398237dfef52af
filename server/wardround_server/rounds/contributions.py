"""All that a domain has given to a study's model."""

from collections.abc import Mapping

from wardround.protocol.base import Frozen
from wardround.protocol.domains import DomainRef
from wardround.protocol.replies import Factors, Projection, Summary
from wardround.protocol.tasks import Statistics

# In a version's folder. It holds what domains have sent, in files that are named by their hashes.
PARTS_FOLDER = "contributions"


class Contribution(Frozen):
    """Its statistics stand in while the site is offline. `merged` says whether the version's adapter holds its B."""

    domain: DomainRef
    summary: Summary
    projection: Projection | None = None
    factors: Factors | None = None
    merged: bool = False

    @property
    def cases(self) -> int:
        return int(self.summary.cases.sum())

    @property
    def statistics(self) -> Statistics:
        return Statistics(summary=self.summary, projection=self.projection)

    def with_labels(self, count: int) -> "Contribution":
        projection = self.projection and self.projection.with_labels(count)
        return self.model_copy(update={"summary": self.summary.with_labels(count), "projection": projection})


Contributions = Mapping[DomainRef, Contribution]
