"""All that one site's releases say about each candidate, over a study's whole life."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import attacks
from benchmarks.attacks import Means, Population, Tester
from benchmarks.cohorts import join
from wardround.learning import judging
from wardround.learning.judging import Judged
from wardround.learning.statistics import Sample, group_means, patient_means, residuals
from wardround.model.prototypes import Head
from wardround.protocol import tasks
from wardround.protocol.replies import Comparison, Curve, Projection, Scores, Summary
from wardround_cli.simulation.replay import Cohort, Model, Replay
from wardround_client.work.scores import answer

# By the name of a release: scores [candidates, variants].
Evidence = dict[str, Tensor]

PUBLISHED = ("regions", "prototypes", "loss", "score tables", "evaluations")
SENT_TO_SITES = ("forwarded statistics", "bases")
SENT_BY_THE_SITE = ("means", "axes", "spread", "projected means", "scatter", "curves and comparisons", "thresholds")
_REFERENCE_CASES = 300
_IN_THE_SPAN = 1e-3


class Target:
    """A site, as a tester who holds all the `others`' cases sees it before the study begins."""

    def __init__(self, cohort: Cohort, others: Sequence[Cohort], span: Tensor, label_count: int) -> None:
        """`span` [features, dimensions] is orthonormal, and holds every case."""
        self.cohort = cohort
        self.label_count = label_count
        nobody = cohort.sample.where(slice(0))
        cases = join([nobody, *(each.sample for each in others)])
        rows = cases.by_patient() if others else nobody
        points = rows.embeddings @ span
        spread = residuals(points, rows.labels)
        variances, axes = attacks.spectrum(spread.T @ spread / max(len(spread), 1))
        self.rotation = span @ axes
        means = group_means(points, rows.labels, label_count) @ axes
        counts = rows.labels.bincount(minlength=label_count)
        self.population = Population(variances, means, counts, len(span))
        own = cohort.sample.by_patient()
        self.rows = replace(own, embeddings=own.embeddings @ self.rotation)
        self.raw_rows = own
        order = torch.randperm(len(cases.labels), generator=torch.Generator().manual_seed(0))
        self.with_references = join([cohort.sample, cases.where(order[:_REFERENCE_CASES])])

    def placed(self, vectors: np.ndarray) -> Tensor:
        return torch.tensor(vectors) @ self.rotation


class Statistics:
    """What reached anyone of a target's teaching patients. The methods' `known` and `candidates` are [patients]."""

    def __init__(self, target: Target, replay: Replay) -> None:
        self._target = target
        name, labels = target.cohort.name, target.label_count
        sent = [reply for task, reply in replay.exchanges if task.domain.name == name]
        self._summary = summary = next(each for each in sent if isinstance(each, Summary)).with_labels(labels)
        self._projection = next((each.with_labels(labels) for each in sent if isinstance(each, Projection)), None)
        self._patients = torch.tensor(summary.patients)
        self._means = Means(target.placed(summary.means), self._patients, torch.tensor(summary.deviations))
        self._axes = target.placed(summary.axes)
        self._basis = target.placed(self._projection.basis) if self._projection else None

        models = list({each.manifest.version: each for each in replay.published if each}.values())
        self._with = [each for each in models if name in {result.domain.name for result in each.manifest.domains}]
        self._without = models[: len(models) - len(self._with)][-1:]
        self._discriminants = [self._weights(each) for each in (*self._with[:1], *self._with[-1:], *self._without)]
        regions = [each.familiar.centres for each in models]
        self._in_regions = _is_in_span(summary.means, regions)

        elsewhere = [task.request for task, _ in replay.exchanges if task.domain.name != name]
        forwarded = [each.summary.means for request in elsewhere for each in _forwarded(request)]
        self._is_forwarded = any(np.array_equal(each, summary.means[: len(each)]) for each in forwarded)
        centres = [each.centre[None] for each in elsewhere if getattr(each, "centre", None) is not None]
        regions += [each.familiar.centres for each in elsewhere if isinstance(each, tasks.Score)]
        self._in_tasks = _is_in_span(summary.means, regions + centres)
        bases = [each.basis for each in elsewhere if isinstance(each, tasks.Project)]
        self._bases = target.placed(np.concatenate(bases)) if bases else None

    def evidence(self, known: Tensor, candidates: Tensor) -> Evidence:
        rows = self._target.rows
        is_known, is_candidate = known[rows.patients], candidates[rows.patients]
        tested = rows.where(is_candidate)
        tester = Tester(self._target.population, rows.where(is_known), tested)
        found = dict(self._of_summary(tester))
        found |= self._of_projection(rows.where(is_known), tested)
        forwarded = torch.cat(list(found.values()), dim=1) * self._is_forwarded
        recovered = found["means"] * self._in_tasks[tested.labels, None] * (not self._is_forwarded)
        found["forwarded statistics"] = torch.cat([recovered, forwarded], dim=1)
        if self._bases is not None:
            found["bases"] = tester.span(self._bases)
        if self._with:
            recovered = found["means"] * self._in_regions[tested.labels, None]
            found["regions"] = torch.cat([recovered, tester.centre(self._means)], dim=1)
            found |= self._of_heads(tester, self._target.raw_rows.where(is_candidate))
        return {name: _by_patient(scores, tested) for name, scores in found.items()}

    def _of_summary(self, tester: Tester) -> Iterator[tuple[str, Tensor]]:
        summary, distances = self._summary, tester.distances
        yield "means", tester.class_means(self._means)
        if len(self._axes):
            turned = tester.axes(self._axes, summary.axes_deviation, int(self._patients.sum()))
            yield "axes", torch.cat([turned, tester.span(self._axes)], dim=1)
        else:
            yield "axes", torch.zeros(len(distances), 2 * len(attacks.RIDGES))
        yield "spread", ((distances / tester.spread - 1) * (summary.within / tester.spread - 1))[:, None]

    def _of_projection(self, known: Sample, tested: Sample) -> Iterator[tuple[str, Tensor]]:
        projection = self._projection
        if projection is None:
            return
        population, rotation = self._target.population.along(self._basis)
        known, tested = (
            replace(each, embeddings=each.embeddings @ self._basis.T @ rotation) for each in (known, tested)
        )
        tester = Tester(population, known, tested)
        means = Means(torch.tensor(projection.means) @ rotation, self._patients, torch.tensor(projection.deviations))
        yield "projected means", tester.class_means(means)
        scatter = rotation.T @ torch.tensor(projection.scatter) @ rotation
        yield "scatter", tester.scatter(scatter, projection.scatter_patients)

    def _of_heads(self, tester: Tester, tested: Sample) -> Iterator[tuple[str, Tensor]]:
        """The first and the last version that the site taught, against the one before and the tester's own."""
        first, last, *before = self._discriminants
        gained = first - before[0] if before else first
        yield "prototypes", torch.cat([tester.discriminants(each) for each in (first, last, gained)], dim=1)
        first, last, *before = (
            attacks.margins(Judged.by(each.head, 1, tested, self._target.label_count).logits(1), tested.labels)
            for each in (self._with[0], self._with[-1], *self._without)
        )
        own = attacks.margins(tester.own_logits(), tested.labels)
        yield "loss", torch.cat([first, last, -own, -before[0] if before else -own], dim=1)

    def _weights(self, model: Model) -> Tensor:
        """[labels, dimensions]: the direction in which each class's logit rises."""
        head = model.head
        weights = head.scale / model.manifest.trust.sharpness * head.prototypes[:, :-1] @ head.projection.T
        placed = weights @ self._target.rotation
        return torch.zeros(self._target.label_count, placed.shape[1]).index_copy(0, head.label_ids, placed)


class Verdicts:
    """A target's curves and comparisons of every round, beside what each patient would have added to them."""

    def __init__(self, target: Target, replay: Replay) -> None:
        self._target = target
        self._patients = 0
        parts = {}
        for task, reply in replay.exchanges:
            if task.domain.name != target.cohort.name:
                continue
            if isinstance(reply, Curve) and reply.patients:
                parts[reply.sums.tobytes()] = self._of_curve(task.request, reply)
            elif isinstance(reply, Comparison) and reply.better + reply.worse + reply.taken_for_new:
                counts = torch.tensor([reply.better, reply.worse, reply.taken_for_new])
                parts[task.round] = self._changes(task.request), counts, torch.zeros(3)
            else:
                continue
            self._patients = max(self._patients, reply.patients)
        self._joined = [torch.cat(each, dim=-1) for each in zip(*parts.values(), strict=True)]

    def evidence(self, known: Tensor, candidates: Tensor) -> Evidence:
        if not self._joined:
            return {}
        added, sums, noise = self._joined
        own, others = added[: len(known)], added[len(known) :]
        return {
            "curves and comparisons": attacks.in_sums(sums, noise, self._patients, own[candidates], own[known], others)
        }

    def _judged(self, classifier: tasks.Classifier) -> Judged:
        head, target = Head.from_message(classifier.prototypes), self._target
        return Judged.by(head, classifier.sharpness, target.with_references, target.label_count)

    def _of_curve(self, request: tasks.Calibrate | tasks.Cover, sent: Curve) -> tuple[Tensor, Tensor, Tensor]:
        """What each patient would add, the sums, and their noise. A noisy curve holds no more than its outline."""
        everyone = self._judged(request.classifier)
        judged = everyone.where(everyone.known[everyone.labels])
        if isinstance(request, tasks.Calibrate):
            curves, outline = judging.overconfidence(judged), judging.OVERCONFIDENCE_OUTLINE
        else:
            curves, outline = judging.covered(judged, request.classifier.sharpness), judging.COVERAGE_OUTLINE
        added = torch.zeros(len(everyone.patients.unique()), curves.shape[1])
        added[judged.patients.unique()] = curves
        sums = torch.tensor(sent.sums)
        if sent.deviation:
            added, sums = outline.numbers(added), outline.numbers(sums)
        return added, sums, torch.full(sums.shape, sent.deviation**2)

    def _changes(self, request: tasks.Compare) -> Tensor:
        before, after = self._judged(request.previous), self._judged(request.classifier)
        then, now = (each.logits(judging.USUAL_SHARPNESS) for each in (before, after))
        right_now = now.where(before.known, -torch.inf).argmax(dim=1) == after.labels
        change = right_now.float() - (then.argmax(dim=1) == after.labels).float()
        taken_for_new = before.known[after.labels] & ~before.known[now.argmax(dim=1)]
        changes, news = patient_means(torch.stack([change, taken_for_new], dim=1), after.patients).T
        return torch.stack([changes > 0, changes < 0, news > 0], dim=1).float()


class ScoreTables:
    """A target's tables of answers of every round, beside the answers that each patient would have got."""

    def __init__(self, target: Target, replay: Replay) -> None:
        sample, labels = target.with_references, target.label_count
        self._rows = sample.patients, sample.labels
        answers, tables, noises, self._blurred = [], [], [], []
        for task, reply in replay.exchanges:
            if task.domain.name == target.cohort.name and isinstance(reply, Scores) and reply.answers is not None:
                head = Head.from_message(task.request.classifier.prototypes)
                answers.append(F.one_hot(answer(head, task.request.familiar, sample, labels), labels + 1).float())
                table, missing = torch.tensor(reply.answers).float(), labels - len(reply.answers)
                table = torch.cat([F.pad(table[:, :-1], (0, missing)), table[:, -1:]], dim=1)
                tables.append(F.pad(table, (0, 0, 0, missing)))
                noises.append(reply.deviation**2)
                self._blurred.append(reply.blurred)
        self._answers, self._tables, self._noises = answers, tables, torch.tensor(noises)

    def evidence(self, known: Tensor, candidates: Tensor) -> Evidence:
        """The number right, whose noise is told, and each class's row, at two guesses of its noise."""
        if not self._tables or not self._tables[0].any():
            return {}
        patients, labels = self._rows
        answers, tables = torch.stack(self._answers, dim=1), torch.stack(self._tables, dim=1)
        right = answers[torch.arange(len(labels)), :, labels]
        sums = torch.stack([each.trace() for each in self._tables])
        total = in_case_sums(right, patients, sums, self._noises, int(self._tables[0].sum()), known, candidates)
        rows = torch.zeros(len(total), 2 * total.shape[1])
        blurred = torch.tensor(self._blurred).repeat_interleave(tables.shape[2])
        for label in tables[:, 0].sum(dim=1).nonzero().flatten().tolist():
            added, whose = answers[labels == label].flatten(1), patients[labels == label]
            cases = int(tables[label, 0].sum())
            guesses = [
                in_case_sums(added, whose, tables[label].flatten(), blurred * guess, cases, known, candidates)
                for guess in (0.5, 10.0)
            ]
            rows += torch.cat(guesses, dim=1)
        return {"score tables": torch.cat([total, rows], dim=1)}


def in_case_sums(
    added: Tensor, whose: Tensor, sums: Tensor, noise: Tensor, cases: int, known: Tensor, candidates: Tensor
) -> Tensor:
    """For `sums` over cases, each case is tested, and a patient's scores are added up.

    `whose` [cases] numbers the site's patients as `known` and `candidates` do, and other sites' after them.
    """
    is_other = whose >= len(known)
    is_known, is_candidate = (each[whose.masked_fill(is_other, 0)] & ~is_other for each in (known, candidates))
    scores = attacks.in_sums(sums, noise, cases, added[is_candidate], added[is_known], added[is_other])
    return torch.zeros(len(known), scores.shape[1]).index_add(0, whose[is_candidate], scores)[candidates]


def _forwarded(request: tasks.Request) -> list[tasks.Statistics]:
    classifiers = [each for _, each in request if isinstance(each, tasks.Classifier)]
    return [statistics for each in classifiers for statistics in each.others or ()]


def _is_in_span(means: np.ndarray, seen: Sequence[np.ndarray]) -> Tensor:
    """[labels]: whether sums and differences of the rows that were `seen` give each of the `means`.

    Whoever sees them is taken to find the right weights, which are the classes' counts.
    """
    targets = torch.tensor(means).double()
    rows = torch.from_numpy(np.concatenate([np.zeros_like(means[:1]), *seen])).double()
    sizes, mixes = attacks.spectrum(rows @ rows.T)
    kept = sizes > 1e-11 * sizes[0]
    span = (mixes[:, kept] / sizes[kept].sqrt()).T @ rows
    return (targets - targets @ span.T @ span).norm(dim=1) < _IN_THE_SPAN * targets.norm(dim=1)


def _by_patient(scores: Tensor, rows: Sample) -> Tensor:
    """A patient with cases in several classes has evidence from each."""
    centred = scores - group_means(scores, rows.labels, int(rows.labels.max()) + 1)[rows.labels]
    return patient_means(centred * rows.rows_of_patient().sqrt()[:, None], rows.patients)
