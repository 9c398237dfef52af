"""A domain's verdicts on a classifier: from held-out patients, or else from its own, each left out in turn."""

import hashlib
import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from wardround.learning import judging
from wardround.learning.balance import head_of
from wardround.learning.blurring import count_exposure
from wardround.learning.estimate import Estimate
from wardround.learning.exposure import NoisySum, SecretNoise, noisy_sum
from wardround.learning.judging import Judged
from wardround.learning.outlines import Outline
from wardround.learning.statistics import Sample, folds_of
from wardround.model.prototypes import Head
from wardround.protocol import wire
from wardround.protocol.replies import FOLDS, Comparison, Curve, Histograms
from wardround.protocol.tasks import Classifier, Compare, Rank, Statistics
from wardround_client.work.allowances import of_judges, of_judging_class
from wardround_client.work.embeddings import cached_tensor
from wardround_client.work.releases import Releases
from wardround_client.work.sums import histogram

# For each patient. It is well under the sampling error, so less noise would be paid for in vain.
_LEAST_VARIANCE = 0.04
# Those who are answered wrongly stand out most, and a rare class may have no others.
_EXPOSED_SHARE = 0.25


@dataclass(frozen=True)
class Judge:
    releases: Releases

    def overconfidence(self, classifier: Classifier) -> Curve:
        judged = self._judged(classifier, classifier.has_trained)
        by_patient = judging.overconfidence(judged.where(judged.known[judged.labels]))
        return self._curve(by_patient, judging.OVERCONFIDENCE_OUTLINE)

    def coverage(self, classifier: Classifier) -> Curve:
        judged = self._judged(classifier, classifier.has_trained)
        by_patient = judging.covered(judged.where(judged.known[judged.labels]), classifier.sharpness)
        return self._curve(by_patient, judging.COVERAGE_OUTLINE)

    def histograms(self, request: Rank) -> Histograms:
        classifier = request.classifier
        self.releases.embeddings.keep(request.weights)
        judged = self._judged(classifier, classifier.has_trained)
        classes = {}
        for label in set(request.label_ids).intersection(judged.labels.tolist()):
            own = judged.where(judged.labels == label)
            probabilities = own.logits(classifier.sharpness).softmax(dim=1)[:, label]
            classes[label] = histogram(of_judging_class(self.releases, label), probabilities, own.patients)
        return Histograms(classes={label: each for label, each in classes.items() if each})

    def comparison(self, request: Compare) -> Comparison:
        has_trained = request.previous.has_trained or request.classifier.has_trained
        before, after = (self._judged(each, has_trained) for each in (request.previous, request.classifier))
        known = before.known[before.labels]
        comparison = judging.compare(before.where(known), after.where(known))
        return comparison if math.isinf(self.releases.limit) or not comparison.patients else self._guarded(comparison)

    def _curve(self, by_patient: Tensor, outline: Outline) -> Curve:
        patients = len(by_patient)
        if math.isinf(self.releases.limit) or not patients:
            return Curve(patients=patients, sums=by_patient.sum(dim=0).numpy())

        numbers = outline.numbers(by_patient)

        def release(allowance: float, noise_key: bytes) -> NoisySum:
            least_deviation = math.sqrt(_LEAST_VARIANCE * patients)
            return noisy_sum(numbers, allowance, SecretNoise(noise_key), least_deviation, _EXPOSED_SHARE)

        summed = of_judges(self.releases).spend(numbers.numpy().tobytes(), release)
        return Curve(patients=patients, sums=outline.curve(summed.total).float().numpy(), deviation=summed.deviation)

    def _guarded(self, exact: Comparison) -> Comparison:
        """Only whether there is harm, if there is or if the counts would expose too much.

        Nearly every round is harmless, so that one word says next to nothing of any patient.
        """
        counts = [exact.better, exact.worse, exact.taken_for_new]
        exposure = sum(count_exposure(count, exact.patients) for count in counts)

        def release(allowance: float, noise_key: bytes) -> NoisySum:
            is_told = exposure <= allowance and not exact.harmed
            return NoisySum(torch.tensor(counts) * is_told, 0, exposure * is_told)

        told = of_judges(self.releases).spend(wire.encode(exact), release)
        better, worse, taken_for_new = told.total.tolist()
        return Comparison(
            patients=exact.patients, better=better, worse=worse, taken_for_new=taken_for_new, harmed=exact.harmed
        )

    def _judged(self, classifier: Classifier, has_trained: bool) -> Judged:
        embeddings, head = self.releases.embeddings, Head.from_message(classifier.prototypes)
        leaves_out = not embeddings.splits["val"] and classifier.others is not None
        sample = embeddings.sample(classifier.adapter, "train" if leaves_out else "val")
        judged = Judged.by(head, classifier.sharpness, sample, len(embeddings.study.labels))
        if not leaves_out:
            return judged
        left_out = replace(judged, evidence=self._evidence_when_left_out(classifier, sample))
        return left_out.where(folds_of(sample, FOLDS) == 0) if has_trained else left_out

    def _evidence_when_left_out(self, classifier: Classifier, sample: Sample) -> Tensor:
        """[cases, labels], for each case by the classifier that the study would have made without its fold."""
        embeddings, labels = self.releases.embeddings, len(self.releases.embeddings.study.labels)
        others = classifier.others or ()
        key = hashlib.sha256(b"".join(map(wire.encode, others)) + f"{labels} {self.releases.limit}".encode())
        path = embeddings.folder(classifier.adapter) / f"left-out-{key.hexdigest()}"
        return cached_tensor(path, partial(self._leave_out, sample, others))

    def _leave_out(self, sample: Sample, others: tuple[Statistics, ...]) -> Tensor:
        embeddings, labels = self.releases.embeddings, len(self.releases.embeddings.study.labels)
        taught = sample if math.isinf(self.releases.limit) else embeddings.sample(embeddings.frozen(), "train")
        folds, evidence = folds_of(sample, FOLDS), torch.zeros(len(sample.labels), labels)
        for fold in range(FOLDS):
            head = self._head(taught.where(folds != fold), others, bytes([fold]))
            evidence[folds == fold] = Judged.by(head, 1, sample.where(folds == fold), labels).evidence
        return evidence

    def _head(self, taught: Sample, others: tuple[Statistics, ...], fold: bytes) -> Head:
        """Nothing of these releases is sent. They have noise so that the head is as uncertain as the study's."""
        releases = self.releases
        own = Statistics(summary=releases.summarise(taught, releases.account.noise_key(b"summary of a fold" + fold)))
        if not own.summary.is_exact:
            noise_key = releases.account.noise_key(b"projection of a fold" + fold)
            projection = releases.project(taught, Estimate([own, *others]).basis_for(0), noise_key)
            own = Statistics(summary=own.summary, projection=projection)
        return head_of([own, *others], prior_weight=0)
