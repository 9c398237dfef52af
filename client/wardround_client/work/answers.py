"""A domain's answer to each step of a round. Whatever leaves the site is made here."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import assert_never

import torch

from wardround.learning import calibration, metrics, statistics, trust
from wardround.learning.alone import classify_alone
from wardround.learning.statistics import Sample
from wardround.learning.training import Inheritance, Training
from wardround.model.prototypes import Head
from wardround.model.vit.adapter import active_factors
from wardround.protocol import replies, tasks, wire
from wardround_client.work import checkpoints
from wardround_client.work.drdn import teach
from wardround_client.work.embeddings import Embeddings, OnProgress
from wardround_client.work.holdout import MIN_HELD_OUT_PATIENTS


@dataclass(frozen=True)
class Answers:
    """`replayed` are the site's other domains that the request names."""

    embeddings: Embeddings
    on_progress: OnProgress
    replayed: Sequence[Embeddings] = ()

    def to(self, request: tasks.Request) -> replies.Reply:
        match request:
            case tasks.Embed():
                return self._means(request)
            case tasks.Solve():
                return self._directions(request)
            case tasks.Project():
                return self._scatter(request)
            case tasks.Calibrate():
                return self._losses(request)
            case tasks.TrainAdapter():
                return self._factors(request)
            case tasks.TrainNetwork():
                return teach(request, self.embeddings, self.replayed, self.on_progress)
            case tasks.Compare():
                return self._comparison(request)
            case tasks.CountHistograms():
                return self._histograms(request)
            case tasks.Score():
                return self._scores(request)
        assert_never(request)

    def _means(self, request: tasks.Embed) -> replies.Means:
        self.embeddings.keep_adapter(request.weights)
        sample = self._sample(request.weights.digest, "train")
        counts, means = statistics.class_means(sample, len(self.embeddings.study.labels))
        return replies.Means(counts=counts.numpy(), means=means.numpy(), left_out=self.embeddings.domain.left_out)

    def _directions(self, request: tasks.Solve) -> replies.Directions:
        sample = self._sample(request.adapter, "train")
        directions = statistics.directions(sample, torch.tensor(request.targets), torch.tensor(request.between))
        if directions is None:
            return replies.Directions(directions=None)
        # The digest of the cases never leaves the site.
        secret, question = bytes.fromhex(self.embeddings.domain.digest), hashlib.sha256(wire.encode(request)).digest()
        return replies.Directions(directions=statistics.blurred(directions, secret, question).numpy())

    def _scatter(self, request: tasks.Project) -> replies.Scatter:
        scatter, variance = statistics.scatter(self._sample(request.adapter, "train"), torch.tensor(request.basis))
        return replies.Scatter(scatter=None if scatter is None else scatter.numpy(), mean_variance=variance)

    def _losses(self, request: tasks.Calibrate) -> replies.Losses:
        head = Head.from_message(request.classifier.prototypes)
        sample = self._held_out(request.classifier.adapter, head)
        return replies.Losses(cases=len(sample.labels), sums=calibration.summed_losses(head, sample).numpy())

    def _factors(self, request: tasks.TrainAdapter) -> replies.Reply:
        embeddings, settings = self.embeddings, self.embeddings.study.settings
        key = hashlib.sha256(wire.encode(request) + wire.encode(settings)).hexdigest()
        path = embeddings.folder(request.classifier.adapter) / f"factors-{key}"
        return checkpoints.train_once(path, lambda: self._training(request), _trained_factors, self.on_progress)

    def _training(self, request: tasks.TrainAdapter) -> Training:
        embeddings, settings = self.embeddings, self.embeddings.study.settings
        a, merged_b = (torch.tensor(array).float() for _, array in embeddings.adapter(request.classifier.adapter))
        return Training(
            embeddings.backbone,
            Inheritance(a, merged_b, Head.from_message(request.classifier.prototypes)),
            embeddings.training_set(request.classifier.adapter, self.on_progress),
            settings.recipe,
            seed=embeddings.seed,
        )

    def _comparison(self, request: tasks.Compare) -> replies.Comparison:
        previous, head = (Head.from_message(each.prototypes) for each in (request.previous, request.classifier))
        before, after = (self._held_out(each.adapter, previous) for each in (request.previous, request.classifier))
        return metrics.compare(previous, before, head, after)

    def _histograms(self, request: tasks.CountHistograms) -> replies.Histograms:
        head, adapter = Head.from_message(request.classifier.prototypes), request.classifier.adapter
        taught, held_out = self._sample(adapter, "train"), self._held_out(adapter, head)
        # A network that learns from scratch draws its own training cases closer than any new case will come.
        like_new = held_out if self.embeddings.study.settings.drdn else taught
        return replies.Histograms(
            surprises=trust.count_surprises(head, held_out).numpy(),
            distances=trust.count_distances(head, torch.tensor(request.class_means), like_new).numpy(),
            patients=taught.patients_by_label(len(self.embeddings.study.labels)).numpy(),
        )

    def _scores(self, request: tasks.Score) -> replies.Scores:
        head, adapter = Head.from_message(request.classifier.prototypes), request.classifier.adapter
        sample = self.embeddings.tested(adapter, head, self.on_progress)
        predicted = head.classify(sample.embeddings)
        confusion = metrics.count_confusion(sample.labels, predicted, len(self.embeddings.study.labels))
        has_alone = confusion.any() and not self.embeddings.study.settings.drdn
        return replies.Scores(confusion=confusion.numpy(), right_alone=self._right_alone(adapter) if has_alone else 0)

    def _right_alone(self, adapter: str) -> int:
        frozen = self.embeddings.keep_frozen(self.embeddings.adapter(adapter))
        own, tested = self._sample(frozen, "train"), self._sample(frozen, "test")
        predicted = classify_alone(own, tested.embeddings, self.embeddings.study.settings.recipe.prior_weight)
        return int((predicted == tested.labels).sum())

    def _held_out(self, adapter: str, head: Head) -> Sample:
        """The `val` cases of classes that `head` knows, or none if they are too few patients to report on."""
        sample = self._sample(adapter, "val")
        known = torch.isin(sample.labels, head.label_ids)
        return sample.where(known & (sample.where(known).patient_count >= MIN_HELD_OUT_PATIENTS))

    def _sample(self, adapter: str, split: str) -> Sample:
        return self.embeddings.sample(adapter, split, self.on_progress)


def _trained_factors(training: Training) -> replies.Factors:
    mask, u_columns, v_rows = (tensor.numpy() for tensor in active_factors(training.adapter.cpu()))
    return replies.Factors(mask=mask, u_columns=u_columns, v_rows=v_rows)
