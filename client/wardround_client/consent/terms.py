"""What a site has approved for one domain, and which tasks that covers."""

from datetime import datetime

from wardround.errors import WardroundError
from wardround.protocol.base import Frozen, Name, Sha256, Text
from wardround.protocol.domains import DomainOffer
from wardround.protocol.labels import MAX_LABELS
from wardround.protocol.methods import method_of
from wardround.protocol.tasks import Evaluate, Project, Rank, Request, StudyState, Summarise, TrainAdapter, TrainNetwork
from wardround_client.consent.policy import Policy


class Approval(Frozen):
    """Who approved and when, and the risks that they `accepted` by name. It stays at the site."""

    by: Text
    at: datetime
    accepted: tuple[str, ...] = ()


class Terms(Frozen):
    """`cases_sha256` stays at the site: with it, someone who has all cases but one could test for that one.

    `digest` stands for it outside. `classes` counts training cases by label id, or all cases of a domain that
    only validates.
    """

    study: StudyState
    policy: Policy
    cases_sha256: Sha256
    digest: Sha256
    classes: dict[int, int]
    left_out: int
    approval: Approval | None = None

    @property
    def sends_network(self) -> bool:
        return self.policy.sends_network(self.study.settings)

    @property
    def is_protected(self) -> bool:
        return self.policy.protects(self.study.settings)

    @property
    def max_labels(self) -> int:
        return min(len(self.study.labels) + self.policy.new_labels, MAX_LABELS)

    def offer(self, name: Name) -> DomainOffer:
        """The one place where an approved offer is made."""
        policy = self.policy
        offer = DomainOffer(
            name=name, approved=True, refreshes=policy.refreshes, validates=policy.validates, digest=self.digest
        )
        if policy.epsilon:
            return offer
        return offer.model_copy(update={"classes": self.classes, "left_out": self.left_out})

    def difference(self, study: StudyState) -> str | None:
        """In words, how `study` goes beyond these terms."""
        approved = self.study
        changed = [name for name, value in approved.settings if getattr(study.settings, name) != value]
        if changed:
            return f"has other settings than were approved ({', '.join(changed)})"
        if study.backbone_sha256 != approved.backbone_sha256:
            return "has another backbone than was approved"
        if _names(study)[: len(approved.labels)] != _names(approved):
            return "has changed the labels that were approved"
        if len(study.labels) > self.max_labels:
            return f"has {len(study.labels)} labels, and at most {self.max_labels} were approved"
        return None

    def require_allowed(self, request: Request) -> None:
        cause = self._objection(request)
        if cause:
            raise WardroundError("policy_refused", cause, "Nothing was sent. Ask the coordinator why.")

    def _objection(self, request: Request) -> str | None:
        if self.policy.validates and not isinstance(request, Evaluate):
            return f"The domain only validates, and the step {request.step} is asked."
        method = method_of(self.study.settings)
        is_training = isinstance(request, TrainAdapter | TrainNetwork)
        has_other_weights = isinstance(request, Summarise | Rank | Evaluate) and not isinstance(
            request.weights, method.weights
        )
        if has_other_weights or (is_training and not isinstance(request, method.training)):
            return f"The coordinator asked for a step of another method than {method.title}."
        if self.policy.epsilon and not isinstance(request, Summarise | Project):
            return (
                f"Under differential privacy a domain sends only its statistics, and the step {request.step} is asked."
            )
        if self.is_protected and is_training:
            return "The coordinator asked for trained weights, which only the policy `trusting` allows."
        if isinstance(request, Project) and not (self.is_protected and request.basis.ndim == 2):
            return "The coordinator asked for a projection that the method does not need."
        return None


def _names(study: StudyState) -> list[tuple[int, str]]:
    return [(label.id, label.name) for label in study.labels]
