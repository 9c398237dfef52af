"""A candidate for the next version: weights, every domain's statistics under them, and the classifier made of those."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from wardround.errors import RoundError
from wardround.learning.balance import head_of
from wardround.learning.estimate import Estimate
from wardround.learning.judging import USUAL_SHARPNESS
from wardround.model.prototypes import Head
from wardround.protocol.domains import DomainRef
from wardround.protocol.replies import Projection, Summary
from wardround.protocol.tasks import Classifier, Project, Statistics, Summarise, Weights
from wardround_server.rounds.contributions import Contribution, Contributions
from wardround_server.rounds.roster import Roster

# Beside others with this many class means and axes, a small domain's own patients hardly move the classifier.
_MAX_ROWS_OF_OTHERS = 150


@dataclass(frozen=True)
class Candidate:
    """`head` has this `sharpness` in its scale. `others_make_it` if a site can make such a head from statistics."""

    weights: Weights
    head: Head
    contributions: Contributions
    sharpness: float = USUAL_SHARPNESS
    others_make_it: bool = True
    decoder: np.ndarray | None = None

    def classifier_for(self, domain: DomainRef) -> Classifier:
        own = self.contributions.get(domain)
        leaves_out = self.others_make_it and own is not None and not own.summary.held_out
        return Classifier(
            adapter=self.weights.digest,
            prototypes=self.head.to_message(),
            sharpness=self.sharpness,
            others=self._others(domain) if leaves_out else None,
            has_trained=own is not None and own.merged,
        )

    def judges(self, among: Iterable[DomainRef]) -> list[DomainRef]:
        """Under differential privacy a domain says nothing but its statistics."""
        return [domain for domain in among if not self.contributions[domain].summary.epsilon]

    def _others(self, domain: DomainRef) -> tuple[Statistics, ...]:
        """The largest first, and then only those with a class that is still missing."""
        others = [each for each in self.contributions.values() if each.domain != domain]
        chosen, rows, labels = [], 0, set[int]()
        for each in sorted(others, key=lambda each: -each.cases):
            its_labels = set(each.summary.patients.nonzero()[0].tolist())
            if rows < _MAX_ROWS_OF_OTHERS or not its_labels <= labels:
                chosen.append(each.statistics)
                rows += len(its_labels) + len(each.summary.axes)
                labels |= its_labels
        return tuple(chosen)


@dataclass(frozen=True)
class Start:
    """What a round builds on. Only `published` holds anything of the `dropped` domains, which leave or arrive again."""

    contributions: Contributions = field(default_factory=dict)
    dropped: tuple[DomainRef, ...] = ()
    version: int | None = None
    published: Candidate | None = None


def summarise(roster: Roster, weights: Weights, known: Contributions, asked: Iterable[DomainRef]) -> Contributions:
    """`known`, with what the `asked` say under `weights`. A protected domain repeats the summary that it first gave."""
    centre = _centre(known.values())

    def request_for(domain: DomainRef) -> Summarise:
        return Summarise(weights=weights, centre=None if domain in known else centre)

    contributions = dict(known)
    for domain, summary in roster.ask(request_for, Summary, asked).items():
        earlier = known.get(domain, Contribution(domain=domain, summary=summary))
        projection = earlier.projection if np.array_equal(earlier.summary.means, summary.means) else None
        contributions[domain] = earlier.model_copy(update={"summary": summary, "projection": projection})
    return contributions


def candidate_of(roster: Roster, weights: Weights, contributions: Contributions) -> Candidate:
    require_two_classes(contributions)
    if not all(each.summary.is_exact for each in contributions.values()):
        contributions = _with_projections(roster, contributions)
    head = head_of([each.statistics for each in contributions.values()], roster.study.settings.recipe.prior_weight)
    return Candidate(weights, head.sharpened(USUAL_SHARPNESS), contributions)


def _with_projections(roster: Roster, contributions: Contributions) -> Contributions:
    """Protected domains that have not yet sent their projection are asked for it."""
    estimate, places = estimate_of(contributions), {domain: place for place, domain in enumerate(contributions)}

    def request_for(domain: DomainRef) -> Project:
        return Project(basis=estimate.basis_for(places[domain]).numpy(), centre=estimate.centre.float().numpy())

    known = {domain: each.projection for domain, each in contributions.items() if each.projection}
    asked = [domain for domain, each in contributions.items() if not (each.summary.is_exact or each.projection)]
    fresh = roster.ask(request_for, Projection, asked)
    projected = dict(contributions)
    for domain, projection in (known | fresh).items():
        projected[domain] = projected[domain].model_copy(update={"projection": estimate.restricted(projection)})
    return projected


def estimate_of(contributions: Contributions) -> Estimate:
    return Estimate([each.statistics for each in contributions.values()])


def cases_by_label(contributions: Iterable[Contribution]) -> np.ndarray:
    return np.sum([each.summary.cases for each in contributions], axis=0)


def require_two_classes(contributions: Contributions) -> None:
    if np.count_nonzero(cases_by_label(contributions.values())) < 2:
        raise RoundError(
            "too_few_classes",
            "The domains so far have fewer than two classes with enough patients, and a classifier needs two.",
            "Start the round together with a domain that has another class.",
        )


def _centre(contributions: Iterable[Contribution]) -> np.ndarray | None:
    summaries = [each.summary for each in contributions]
    if not summaries:
        return None
    weights = np.concatenate([each.patients**2 for each in summaries])
    return np.average(np.concatenate([each.means for each in summaries]), axis=0, weights=weights).astype(np.float32)
