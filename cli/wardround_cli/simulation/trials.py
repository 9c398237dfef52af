"""A study's answers for patients who did not teach it, by which its settings are compared with another's."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Self

import numpy as np

from wardround.errors import InputError
from wardround.evaluation.intervals import Estimate, difference_by_patient
from wardround.evaluation.performance import Answered, Performance
from wardround.learning.familiarity import is_unfamiliar
from wardround.learning.judging import Judged
from wardround.protocol.methods import method_of
from wardround_cli.simulation.federation import Simulation
from wardround_cli.simulation.replay import Cohort, Model, Replay, cohorts_of, folded
from wardround_client.consent.policy import Policy
from wardround_client.dataset.domain import Case
from wardround_client.work.embeddings import Embeddings

# A site, a patient, a row and a path. They name a case whatever a study makes of its pixels.
Place = tuple[str, str, int, str]


@dataclass(frozen=True)
class Trial:
    """`places` says which case each answer is for, and a repeat answers it again. Only one run leaves a `model`."""

    places: Sequence[Place]
    answered: Answered
    model: Path | None = None

    @classmethod
    def on_test_rows(cls, simulation: Simulation) -> Self:
        published = [version for version in simulation.run() if version.manifest.verdict.accepted][-1]
        sites = [simulation.sites.embeddings(arrival) for arrival in simulation.arrivals]
        places = [
            _place(arrival.ref.name, case)
            for arrival in simulation.arrivals
            for case in arrival.domain.cases
            if case.split == "test"
        ]
        if not places:
            raise InputError(
                "no_test_cases", "No site has a test case.", "Mark some patients as test, or give --folds."
            )
        return cls._of(places, [answers_at(sites, Model.of(published))], published.folder)

    @classmethod
    def in_folds(cls, simulation: Simulation, folds: int, repeats: int, on_run: Callable[[int], None]) -> Self:
        """Every patient is tested in turn, whatever split their rows have. Each repeat has other folds and noise."""
        study = simulation.arrivals[-1].study
        if not method_of(study.settings).has_backbone:
            cause = f"The study {study.settings.name} uses DRDN, which each fold would have to train from scratch."
            raise InputError("method_unsupported", cause, "Leave --folds out, to judge it on the test rows.")
        known = {
            each.ref.name: [_place(each.ref.name, case) for case in each.domain.cases] for each in simulation.arrivals
        }
        # Cases come in the order of their pixels, and two studies must deal the same folds.
        cohorts = [
            replace(cohort, cases=sorted(cohort.cases, key=lambda case: known[cohort.name][case.index]))
            for cohort in cohorts_of(simulation)
        ]
        places, parts = [], []
        for number, sites in enumerate(each for repeat in range(repeats) for each in folded(cohorts, folds, repeat)):
            on_run(number)
            parts.append(replayed_answers(sites, simulation.policy, study.settings.seed * folds * repeats + number))
            places += [known[site.name][case.index] for site in sites for case in site.cases if case.split == "test"]
        return cls._of(places, parts)

    @classmethod
    def _of(cls, places: Sequence[Place], parts: Sequence[Answered], model: Path | None = None) -> Self:
        return cls(places, replace(Answered.joined(parts), patients=_patients(places)), model)

    @property
    def figures(self) -> Performance:
        figures = Performance.of(self.answered, self.answered.headlines())
        return replace(figures, cases=len(set(self.places)))

    def gain_over(self, other: Self) -> Estimate | None:
        """In accuracy, on the cases that both have."""
        ours, theirs = self._rightness(), other._rightness()
        places = [place for place in ours if place in theirs]
        changes = np.array([ours[place] - theirs[place] for place in places])
        return difference_by_patient(changes, _patients(places)) if places else None

    def _rightness(self) -> dict[Place, float]:
        answers = defaultdict(list)
        for place, is_right in zip(self.places, self.answered.is_right.tolist(), strict=True):
            answers[place].append(is_right)
        return {place: fmean(each) for place, each in answers.items()}


def replayed_answers(cohorts: Sequence[Cohort], policy: Policy, seed: int) -> Answered:
    """For the `test` rows of a study of these sites."""
    with Replay(cohorts, policy, seed) as replay:
        model = replay.published[-1]
        if model is None:
            cause = "Without the tested patients, the sites have too few to make a model."
            raise InputError("data_unusable", cause, "Give more --folds, so that each holds fewer back.")
        return answers_at(list(replay.sites.values()), model)


def answers_at(sites: Sequence[Embeddings], model: Model) -> Answered:
    """For the sites' `test` rows, in order."""
    labels = max(len(site.study.labels) for site in sites)
    parts, first_patient = [], 0
    for site in sites:
        site.keep(model.weights)
        tested = site.tested(model.weights.digest, model.head)
        probabilities = Judged.by(model.head, 1, tested, labels).logits(1).softmax(dim=1)
        unfamiliar = is_unfamiliar(tested.embeddings, model.familiar, tested.appearances)
        columns = tested.labels, tested.patients + first_patient, probabilities, unfamiliar
        parts.append(Answered(*(column.numpy() for column in columns)))
        first_patient += len(site.patients)
    return Answered.joined(parts)


def _place(site: str, case: Case) -> Place:
    return site, case.patient, case.row or 0, case.path


def _patients(places: Sequence[Place]) -> np.ndarray:
    numbers: dict[tuple[str, str], int] = {}
    return np.array([numbers.setdefault(place[:2], len(numbers)) for place in places])
