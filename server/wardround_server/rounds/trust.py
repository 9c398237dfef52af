"""Finds how far the chosen candidate's answers can be trusted, and who stands behind each class."""

from dataclasses import replace

import numpy as np
import torch

from wardround.learning import trust
from wardround.protocol.replies import Histograms
from wardround.protocol.results import Support, Trust
from wardround.protocol.tasks import CountHistograms
from wardround_server.rounds.roster import Roster
from wardround_server.rounds.statistics import Candidate, Contributions


def gauge(roster: Roster, chosen: Candidate) -> tuple[Candidate, Trust]:
    """An absent domain's last distances stand in. Its surprises do not, since they were another classifier's."""
    fresh = roster.ask(CountHistograms(classifier=chosen.classifier, class_means=chosen.class_means), Histograms)
    contributions = {
        domain: each.model_copy(update={"histograms": fresh.get(domain, each.histograms)})
        for domain, each in chosen.contributions.items()
    }
    surprises = sum((torch.tensor(each.surprises) for each in fresh.values()), torch.zeros_like(trust.SURPRISES))
    label_ids = chosen.classifier.prototypes.label_ids.tolist()
    return replace(chosen, contributions=contributions), Trust(
        min_probability=trust.min_probability(surprises),
        held_out_cases=int(surprises.sum()),
        max_distance=_max_distance(contributions, label_ids),
        support=[_support(contributions, label_id) for label_id in label_ids],
    )


def _max_distance(contributions: Contributions, label_ids: list[int]) -> float | None:
    """None if some class has only a noisy mean, from which its own cases would seem far, or no distances."""
    reports = [found for each in contributions.values() if (found := each.histograms) and found.distances.any()]
    if not all(any(_of(each.patients, label_id) for each in reports) for label_id in label_ids):
        return None
    return trust.max_distance(torch.tensor(np.sum([each.distances for each in reports], axis=0)))


def _support(contributions: Contributions, label_id: int) -> Support:
    """A private domain's counts are of patients already."""
    patients = {
        domain: _of(each.histograms.patients if each.histograms else each.means.counts, label_id)
        for domain, each in contributions.items()
    }
    sites = {domain.site for domain, count in patients.items() if count}
    return Support(label_id=label_id, patients=sum(patients.values()), sites=len(sites))


def _of(by_label: np.ndarray, label_id: int) -> int:
    return int(by_label[label_id]) if label_id < len(by_label) else 0
