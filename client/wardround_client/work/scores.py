"""How a classifier fares on a domain's `test` rows, counted as a clinician would get its answers."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from wardround.evaluation.confusion import confusion_matrix
from wardround.learning.blurring import noisy_count, whole_table
from wardround.learning.exposure import NoisySum, SecretNoise, noisy_sum
from wardround.learning.familiarity import is_unfamiliar
from wardround.learning.statistics import Sample
from wardround.model.prototypes import Head
from wardround.protocol.replies import Scores
from wardround.protocol.tasks import Familiar, Score
from wardround_client.work.allowances import of_test_class, of_test_patients
from wardround_client.work.releases import Releases

# Under this much noise a count comes out as it is, and more precision would be paid for in vain.
_LEAST_DEVIATION = 0.5


def scores(releases: Releases, request: Score) -> Scores:
    embeddings, head = releases.embeddings, Head.from_message(request.classifier.prototypes)
    tested = embeddings.tested(request.classifier.adapter, head)
    labels = len(embeddings.study.labels)
    answers = answer(head, request.familiar, tested, labels)
    table = confusion_matrix(tested.labels.numpy(), answers.numpy(), labels)
    if math.isinf(releases.limit) or not len(tested.labels):
        return Scores(answers=table, patients=tested.patient_count)
    right = _count(releases, int(table.trace()), tested, table.tobytes())
    if right.deviation > math.sqrt(len(tested.labels)):
        return Scores(answers=None)
    blurred, is_blurred = _blurred(releases, F.one_hot(answers, labels + 1), tested, int(right.total), head)
    return Scores(
        answers=blurred.numpy(),
        blurred=is_blurred or right.deviation > 0,
        deviation=right.deviation,
        patients=tested.patient_count,
    )


def answer(head: Head, familiar: Familiar, sample: Sample, label_count: int) -> Tensor:
    """[cases]: each case's label id, or `label_count` if it is unfamiliar."""
    unfamiliar = is_unfamiliar(sample.embeddings, familiar, sample.appearances)
    return head.classify(sample.embeddings).masked_fill(unfamiliar, label_count)


def _count(releases: Releases, right: int, tested: Sample, statistic: bytes) -> NoisySum:
    def release(allowance: float, noise_key: bytes) -> NoisySum:
        cases_of_a_patient = len(tested.labels) / tested.patient_count
        counted = noisy_count(right, len(tested.labels), allowance / cases_of_a_patient, SecretNoise(noise_key))
        return NoisySum(counted.total, counted.deviation, counted.exposure * cases_of_a_patient)

    return of_test_patients(releases).spend(statistic, release)


def _blurred(releases: Releases, answers: Tensor, tested: Sample, right: int, head: Head) -> tuple[Tensor, bool]:
    """The table of `answers` [cases, labels + 1] with `right` on its diagonal, and whether a row needed noise."""
    labels = answers.shape[1] - 1
    noisy, deviations = torch.zeros(labels, labels + 1).double(), torch.zeros(labels)
    for label in tested.labels.unique().tolist():
        rows = tested.labels == label
        patients, places = tested.patients[rows].unique(return_inverse=True)
        by_patient = torch.zeros(len(patients), labels + 1).index_add(0, places, answers[rows].float())
        statistic = by_patient.numpy().tobytes()
        row = of_test_class(releases, label).spend(statistic, partial(_row, by_patient, label))
        noisy[label], deviations[label] = row.total, row.deviation
    unlearnt = sorted(set(range(labels)) - set(head.label_ids.tolist()))
    table = whole_table(noisy, deviations, tested.labels.bincount(minlength=labels), right, unlearnt)
    return table, bool(deviations.any())


def _row(by_patient: Tensor, label: int, allowance: float, noise_key: bytes) -> NoisySum:
    """A row in which every answer is right says only what is expected of anyone."""
    if by_patient[:, label].sum() == by_patient.sum():
        return NoisySum(by_patient.sum(dim=0).double(), 0, 0)
    # The patients of a tiny class may all be alike by chance, so one who is answered rightly stands beside them.
    usual = F.one_hot(torch.tensor([label]), by_patient.shape[1])
    row = noisy_sum(torch.cat([by_patient, usual]), allowance, SecretNoise(noise_key), _LEAST_DEVIATION)
    return NoisySum(row.total - usual[0], row.deviation, row.exposure)
