"""A domain's summary and projection, under its policy."""

import math
from dataclasses import dataclass

import torch

from wardround.errors import InputError
from wardround.learning import releases
from wardround.learning.exposure import Protection, SecretNoise
from wardround.learning.private_releases import project_privately, summarise_privately
from wardround.learning.statistics import Sample
from wardround.model.drdn.appearance import appearance_of
from wardround.protocol import wire
from wardround.protocol.replies import Appearance, Projection, Summary
from wardround.protocol.tasks import Project, Summarise
from wardround_client.consent.account import Account
from wardround_client.consent.policy import MAX_AUC, Policy
from wardround_client.work.embeddings import Embeddings

# Where no patients are held out, those who teach also judge, and keep this share of their limit for it.
_JUDGING_SHARE = 0.12


@dataclass(frozen=True)
class Releases:
    embeddings: Embeddings
    policy: Policy
    account: Account

    @property
    def limit(self) -> float:
        """The exposure that a patient may have in all, as the site measures it."""
        if not self.policy.protects(self.embeddings.study.settings):
            return math.inf
        return Protection.at_auc(MAX_AUC[self.policy.level]).limit

    @property
    def judging_limit(self) -> float:
        return self.limit if self.embeddings.splits["val"] else _JUDGING_SHARE * self.limit

    @property
    def teaching_limit(self) -> float:
        return self.limit if self.embeddings.splits["val"] else (1 - _JUDGING_SHARE) * self.limit

    def summary(self, request: Summarise) -> Summary:
        """A protected one is made under the frozen backbone, so that no later adapter calls for another."""
        embeddings, labels = self.embeddings, len(self.embeddings.study.labels)
        embeddings.keep(request.weights)
        if not self.policy.protects(embeddings.study.settings):
            exact = self._with_counts(self.summarise(embeddings.sample(request.weights.digest, "train"), b""))
            return exact.model_copy(update={"appearance": self._appearance()})
        summary = self.account.once(Summary, lambda: self._first_summary(request))
        if not summary.patients.any():
            cause = f"At epsilon {self.policy.epsilon:g} no class is large enough to stand out from the noise."
            raise InputError("data_unusable", cause, "That epsilon is spent. It needs more patients.")
        return summary.with_labels(labels)

    def projection(self, request: Project) -> Projection:
        projection = self.account.once(Projection, lambda: self._first_projection(request))
        return projection.with_labels(len(self.embeddings.study.labels))

    def summarise(self, sample: Sample, noise_key: bytes) -> Summary:
        """Of any of the domain's cases, as it would be sent."""
        level = "trusting" if math.isinf(self.limit) else self.policy.level
        labels = len(self.embeddings.study.labels)
        return releases.summarise(sample, labels, level, self.teaching_limit, SecretNoise(noise_key))

    def project(self, sample: Sample, basis: torch.Tensor, noise_key: bytes) -> Projection:
        labels = len(self.embeddings.study.labels)
        return releases.project(sample, labels, basis, self.teaching_limit, SecretNoise(noise_key))

    def _first_summary(self, request: Summarise) -> Summary:
        embeddings, policy = self.embeddings, self.policy
        centre = None if request.centre is None else torch.tensor(request.centre).float()
        if not policy.epsilon:
            sample = embeddings.sample(embeddings.frozen(), "train")
            return self._with_counts(self.summarise(sample, self.account.noise_key(b"summary")))
        noise = SecretNoise(self.account.noise_key(b"summary" + (b"" if centre is None else centre.numpy().tobytes())))
        sample = embeddings.sample(embeddings.frozen(), "train", "val")
        parts = embeddings.shape(embeddings.frozen()).parts
        labels = len(embeddings.study.labels)
        return summarise_privately(sample, labels, parts, centre, policy.epsilon, policy.patients_per_class, noise)

    def _first_projection(self, request: Project) -> Projection:
        embeddings, sent = self.embeddings, self.account.sent(Summary)
        if sent is None:
            raise InputError("policy_refused", "A projection was asked for before any summary.", "Nothing was sent.")
        basis = torch.tensor(request.basis[: self.policy.basis_width]).float()
        noise_key = self.account.noise_key(wire.encode(request))
        if not self.policy.epsilon:
            return self.project(embeddings.sample(embeddings.frozen(), "train"), basis, noise_key)
        sample, centre = embeddings.sample(embeddings.frozen(), "train", "val"), torch.tensor(request.centre).float()
        sent = sent.with_labels(len(embeddings.study.labels))
        return project_privately(sample, sent, basis, centre, SecretNoise(noise_key))

    def _appearance(self) -> Appearance | None:
        indices = [*self.embeddings.splits["train"], *self.embeddings.splits["val"]]
        described = self.embeddings.appearances(indices)
        return None if described is None else appearance_of(described, self.embeddings.patients[indices])

    def _with_counts(self, summary: Summary) -> Summary:
        embeddings = self.embeddings
        held_out = len(embeddings.patients[embeddings.splits["val"]].unique())
        return summary.model_copy(update={"held_out": held_out, "left_out": embeddings.domain.left_out})
