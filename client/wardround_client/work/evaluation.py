"""A finished version's tallies on a domain's `test` rows. The most wanted come first, and so get the least noise."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from wardround.learning.familiarity import is_unfamiliar
from wardround.learning.judging import Judged
from wardround.model.prototypes import Head
from wardround.protocol.counts import Count
from wardround.protocol.replies import Evaluation
from wardround.protocol.subgroups import Grouping
from wardround.protocol.tallies import Cohort, Group, Histogram, Tally
from wardround.protocol.tasks import Evaluate, Score
from wardround_client.work import sums
from wardround_client.work.allowances import Allowance, of_test_class, of_test_patients
from wardround_client.work.alone import gain
from wardround_client.work.embeddings import Embeddings
from wardround_client.work.releases import Releases
from wardround_client.work.scores import scores


def evaluate(releases: Releases, request: Evaluate) -> Evaluation:
    embeddings, validates = releases.embeddings, releases.policy.validates
    embeddings.keep(request.weights)
    scored = scores(releases, Score(classifier=request.classifier, familiar=request.familiar)) if validates else None
    head = Head.from_message(request.classifier.prototypes)
    tested = embeddings.tested(request.classifier.adapter, head)
    probabilities = Judged.by(head, 1, tested, len(embeddings.study.labels)).logits(1).double().softmax(dim=1)
    familiar = ~is_unfamiliar(tested.embeddings, request.familiar, tested.appearances)
    answers = _Answers(releases, request, probabilities, familiar, tested.labels, tested.patients)
    overall = answers.overall()
    gained = None if validates else gain(releases, request.classifier.adapter, head, tested)
    return Evaluation(
        policy=releases.policy.level if releases.policy.protects(embeddings.study.settings) else "trusting",
        cohort=_cohort(embeddings),
        overall=overall,
        gain=gained,
        subgroups={each.column: answers.subgroups(each) for each in embeddings.study.settings.subgroups},
        covered=answers.covered(),
        scores=scored,
    )


@dataclass(frozen=True)
class _Answers:
    """`probabilities` is [cases, labels], and the others [cases]. An unfamiliar case is wrong in every count."""

    releases: Releases
    request: Evaluate
    probabilities: Tensor
    familiar: Tensor
    labels: Tensor
    patients: Tensor

    @property
    def classes(self) -> list[int]:
        return self.request.classifier.prototypes.label_ids.tolist()

    @property
    def everyone(self) -> Allowance:
        return of_test_patients(self.releases)

    def overall(self) -> Tally:
        fields: dict[str, dict[int, Any]] = defaultdict(dict)
        for field, label, by_group in self._at_operating_points(torch.zeros_like(self.labels)):
            if by_group:
                fields[field][label] = by_group[0]
        return Tally(**fields, **self._histograms(torch.ones_like(self.familiar)))

    def subgroups(self, grouping: Grouping) -> dict[str, Tally]:
        """A protected domain has too little to spare for their histograms."""
        embeddings = self.releases.embeddings
        cells = embeddings.domain.column(grouping.column)
        groups = torch.tensor([grouping.place(cells[index]) for index in embeddings.splits["test"]], dtype=torch.long)
        is_right = self.familiar & (self.probabilities.argmax(dim=1) == self.labels)
        fields: dict[int, dict[str, Any]] = defaultdict(dict)
        for group, count in sums.counts(self.everyone, is_right, self.patients, groups).items():
            fields[group]["right"] = count
        for field, label, by_group in self._at_operating_points(groups):
            for group, count in by_group.items():
                fields[group].setdefault(field, {})[label] = count
        for group in () if self.everyone.is_protected else fields:
            fields[group] |= self._histograms(groups == group)
        return {grouping.names[group]: Tally(**each) for group, each in sorted(fields.items())}

    def covered(self) -> dict[int, Count]:
        """A label set always holds the likeliest class."""
        is_likeliest = self.probabilities.argmax(dim=1) == self.labels
        covered = {}
        for label in self.classes:
            is_admitted = self.probabilities[:, label] >= self.request.min_probabilities[label]
            hits, own = self.familiar & (is_likeliest | is_admitted), self.labels == label
            covered[label] = sums.count(of_test_class(self.releases, label), hits[own], self.patients[own])
        return {label: count for label, count in covered.items() if count}

    def _at_operating_points(self, groups: Tensor) -> Iterator[tuple[str, int, dict[int, Count]]]:
        """A field of `Tally`, a label id, and the count in each of the `groups` [cases]."""
        for label, threshold in self.request.thresholds.items():
            own, is_flagged = self.labels == label, self.probabilities[:, label] >= threshold
            shown = self._shown_on_both_sides(own, groups)
            sides = [("flagged", of_test_class(self.releases, label), own), ("cleared", self.everyone, ~own)]
            for field, allowance, chosen in sides:
                hits, rows = self.familiar & (is_flagged == own), chosen & shown
                yield field, label, sums.counts(allowance, hits[rows], self.patients[rows], groups[rows])

    def _shown_on_both_sides(self, own: Tensor, groups: Tensor) -> Tensor:
        """[cases]. A subgroup's size, less its cases on one side, would tell how few it has on the other."""
        shown = torch.ones_like(own)
        if self.everyone.is_protected and len(groups.unique()) > 1:
            for side in own, ~own:
                kept_back = set(groups[side].tolist()) - set(sums.not_thin(self.patients[side], groups[side]))
                shown &= ~torch.isin(groups, torch.tensor(list(kept_back), dtype=torch.long))
        return shown

    def _histograms(self, among: Tensor) -> dict[str, dict[int, Histogram]]:
        """The `positives` and `negatives` of a `Tally`, `among` some cases [cases]."""

        def of(label: int, chosen: Tensor, allowance: Allowance, share: float) -> Histogram | None:
            rows = among & chosen
            return sums.histogram(allowance, self.probabilities[rows, label], self.patients[rows], share)

        classes, share = self.classes, sums.HISTOGRAM_SHARE
        positives = {each: of(each, self.labels == each, of_test_class(self.releases, each), share) for each in classes}
        if len(classes) == 2 and set(self.labels.tolist()) <= set(classes):
            # Each class's cases are the other's negatives, and need not be paid for again.
            others = zip(classes, reversed(positives.values()), strict=True)
            negatives = {label: other and other.mirrored() for label, other in others}
        else:
            # Everyone pays for each of these, so they go evenly into one share.
            shares = [share / (len(classes) - share * place) for place in range(len(classes))]
            pairs = zip(classes, shares, strict=True)
            negatives = {label: of(label, self.labels != label, self.everyone, part) for label, part in pairs}
        sides = {"positives": positives, "negatives": negatives}
        return {side: {label: each for label, each in found.items() if each} for side, found in sides.items()}


def _cohort(embeddings: Embeddings) -> Cohort:
    def group(split: str) -> Group:
        indices = embeddings.splits[split]
        return Group(patients=len(embeddings.patients[indices].unique()), cases=len(indices))

    return Cohort(
        teaching=group("train"),
        held_out=group("val"),
        tested=group("test"),
        left_out=embeddings.domain.left_out,
        classes={label: cases for label, cases in enumerate(embeddings.labels.bincount().tolist()) if cases},
    )
