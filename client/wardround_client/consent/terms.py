"""What a site has approved for one domain, and which tasks that covers."""

from wardround.errors import WardroundError
from wardround.protocol.base import Frozen, Name, Sha256
from wardround.protocol.domains import DomainOffer
from wardround.protocol.labels import MAX_LABELS
from wardround.protocol.tasks import Embed, Project, Request, Solve, StudyState, TrainAdapter, TrainNetwork
from wardround.protocol.whole_network import WholeNetwork
from wardround_client.consent.policy import COLUMNS_PER_LABEL, Policy

_OTHER_ANSWERS = 7


class Terms(Frozen):
    """`cases_sha256` stays at the site: with it, someone who has all cases but one could test for that one.

    `digest` stands for it outside. `classes` counts training cases by label id.
    """

    study: StudyState
    policy: Policy
    cases_sha256: Sha256
    digest: Sha256
    classes: dict[int, int]
    left_out: int

    @property
    def sends_network(self) -> bool:
        return self.study.settings.method == "drdn"

    @property
    def max_labels(self) -> int:
        room = len(self.study.labels) + self.policy.new_labels
        return min(room, self.policy.basis_width // COLUMNS_PER_LABEL, MAX_LABELS)

    @property
    def columns_per_round(self) -> int:
        """A round gathers statistics twice, and its other answers take a column each."""
        return 2 * (len(self.classes) + (1 + COLUMNS_PER_LABEL) * len(self.study.labels)) + _OTHER_ANSWERS

    def offer(self, name: Name) -> DomainOffer:
        """The one place where an approved offer is made."""
        offer = DomainOffer(name=name, approved=True, refreshes=self.policy.refreshes, digest=self.digest)
        if self.policy.epsilon:
            return offer
        return offer.model_copy(update={"classes": self.classes, "left_out": self.left_out})

    def difference(self, study: StudyState) -> str | None:
        """In words, how `study` goes beyond these terms."""
        approved = self.study
        if changed := [name for name, value in approved.settings if getattr(study.settings, name) != value]:
            return f"has other settings than were approved ({', '.join(changed)})"
        if study.backbone_sha256 != approved.backbone_sha256:
            return "has another backbone than was approved"
        if _names(study)[: len(approved.labels)] != _names(approved):
            return "has changed the labels that were approved"
        if len(study.labels) > self.max_labels:
            return f"has {len(study.labels)} labels, and at most {self.max_labels} were approved"
        return None

    def columns(self, request: Request, labels: int) -> int:
        """The most that an answer to `request` takes from the budget, in a study of so many `labels`."""
        if isinstance(request, Embed | TrainAdapter | TrainNetwork) and _is_of_drdn(request) != self.sends_network:
            cause = f"The coordinator asked for a step of another method than {self.study.settings.method}."
            raise WardroundError("policy_refused", cause, "Nothing was sent. Ask the coordinator why.")
        if self.policy.epsilon:
            if isinstance(request, Embed):
                return 1
            cause = f"Under differential privacy a domain sends only its means, and the step {request.step} is asked."
            raise WardroundError("policy_refused", cause, "Nothing was sent. Ask the coordinator why.")
        match request:
            case Embed():
                return len(self.classes)
            case Solve():
                return _at_most(labels, request.targets.shape)
            case Project():
                return _at_most(COLUMNS_PER_LABEL * labels, request.basis.shape[::-1])
        return 1


def _is_of_drdn(request: Request) -> bool:
    return isinstance(request, TrainNetwork) or (
        isinstance(request, Embed) and isinstance(request.weights, WholeNetwork)
    )


def _names(study: StudyState) -> list[tuple[int, str]]:
    return [(label.id, label.name) for label in study.labels]


def _at_most(limit: int, shape: tuple[int, ...]) -> int:
    """One wide enough question would give away the whole covariance. So would a stack of narrow ones."""
    if len(shape) != 2 or shape[0] > limit:
        cause = f"The coordinator asked for more than the {limit} columns of the covariance that the method needs."
        raise WardroundError("policy_refused", cause, "Nothing was sent. Ask the coordinator why.")
    return max(1, shape[0])
