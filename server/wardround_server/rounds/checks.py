"""Whether a site's reply could have come from the method. One that could not is never used."""

import math
from collections.abc import Mapping

import numpy as np
import torch

from wardround.learning.estimate import MAX_BASIS_WIDTH
from wardround.learning.judging import NONCONFORMITIES, SHARPNESSES
from wardround.learning.releases import MAX_AXES
from wardround.model.embedder import embedding_shape
from wardround.model.vit.adapter import LAYER_OF, expand_factors, max_update_norms, update_norms
from wardround.model.vit.backbone import load_backbone
from wardround.protocol.counts import MAX_CASES
from wardround.protocol.replies import (
    Comparison,
    Curve,
    Evaluation,
    Factors,
    Histograms,
    Projection,
    Reply,
    Scores,
    Summary,
    TrainedNetwork,
)
from wardround.protocol.tasks import Calibrate, Rank, Request, StudyState, TrainNetwork, Weights
from wardround_server.rounds.drdn_checks import could_be_taught, has_fitting_appearance

_ROUNDING = 1.01
_NOISE_DEVIATIONS = 7
# No policy needs more noise than this, and no embedding varies less. Past them, the arithmetic could overflow.
_MAX_DEVIATION = 1e4
_LEAST_SPREAD = 1e-7
_MAX_WHITENED = 1e12
_MAX_LOSS = float(NONCONFORMITIES[-1])


class Checks:
    def __init__(self, study: StudyState) -> None:
        self._study = study
        self._labels = len(study.labels)
        # An embedding joins this many parts, each of length 1, which bounds its mean and its variance.
        self.parts = 0
        self._features = 0
        self._measurements = 0
        self._pooled_parts = 0

    def expect(self, weights: Weights) -> None:
        """The replies that follow are made under `weights`."""
        shape = embedding_shape(self._study.settings, weights)
        self.parts, self._features, self._measurements = shape.parts, shape.features, shape.measurements
        self._pooled_parts = shape.pooled_parts

    def passes(self, request: Request, reply: Reply) -> bool:
        match reply:
            case Summary():
                has_shapes = self._has_shapes(reply) and has_fitting_appearance(self._study.settings, reply)
                return has_shapes and self._is_bounded(reply)
            case Projection():
                return self._projection(reply)
            case Curve():
                return _curve(reply, len(SHARPNESSES if isinstance(request, Calibrate) else NONCONFORMITIES))
            case Factors():
                return self._factors(reply)
            case TrainedNetwork():
                return isinstance(request, TrainNetwork) and could_be_taught(self._study, request, reply)
            case Comparison():
                return _comparison(reply)
            case Scores(answers=np.ndarray() as answers):
                return _are_counts(answers, self._labels, self._labels + 1) and _has_patients(reply, answers)
            case Histograms():
                return isinstance(request, Rank) and reply.classes.keys() <= set(request.label_ids)
            case Evaluation():
                return self._evaluation(reply) and (reply.scores is None or self.passes(request, reply.scores))
        return True

    def _evaluation(self, reply: Evaluation) -> bool:
        by_label: list[Mapping[int, object]] = [reply.covered, reply.cohort.classes]
        for tally in reply.tallies:
            by_label += [tally.positives, tally.negatives, tally.flagged, tally.cleared]
        named = {(each.column, name) for each in self._study.settings.subgroups for name in each.names}
        sent = {(column, name) for column, groups in reply.subgroups.items() for name in groups}
        counts = [*reply.covered.values(), *(count for tally in reply.tallies for count in tally.counts)]
        counts += [reply.gain.better, reply.gain.worse] if reply.gain else []
        if any(count.cases > reply.cohort.tested.cases for count in counts):
            return False
        return sent <= named and all(label < self._labels for each in by_label for label in each)

    def _has_shapes(self, reply: Summary) -> bool:
        return (
            _are_counts(reply.patients, self._labels)
            and _are_counts(reply.cases, self._labels)
            and bool(reply.patients.any() and ((reply.cases > 0) == (reply.patients > 0)).all())
            and _are_floats(reply.means, self._labels, self._features)
            and _are_deviations(reply.deviations, self._labels, _MAX_DEVIATION)
            and _are_floats(reply.axes, min(_rows(reply.axes), MAX_AXES), self._features)
            and reply.measurements == self._measurements
            and len(reply.part_spreads) in (0, self._pooled_parts * reply.is_exact)
            and max(reply.held_out, reply.left_out) <= MAX_CASES
        )

    def _is_bounded(self, reply: Summary) -> bool:
        length, noise_length = math.sqrt(self.parts), math.sqrt(self._features) + _NOISE_DEVIATIONS
        # A private mean is a clipped offset from a centre that may itself be noisy.
        longest = (3 if reply.epsilon else _ROUNDING) * length + 2 * noise_length * reply.deviations.astype(float)
        longest_axis = 2 * length + noise_length * reply.axes_deviation
        spreads = (reply.within, abs(reply.between or 0), reply.reach or 0, reply.measured_within, *reply.part_spreads)
        return bool(
            (_lengths(reply.means) <= longest).all()
            and reply.axes_deviation <= length
            and (_lengths(reply.axes) <= longest_axis).all()
            and reply.within >= _LEAST_SPREAD
            and (reply.measured_within >= _LEAST_SPREAD or not reply.measurements)
            and max(spreads) <= (4 * length + 2 * longest.max()) ** 2
        )

    def _projection(self, reply: Projection) -> bool:
        width = min(_rows(reply.basis), MAX_BASIS_WIDTH)
        if not (
            _are_floats(reply.basis, width, self._features)
            and _are_floats(reply.means, self._labels, width)
            and _are_deviations(reply.deviations, self._labels, _MAX_WHITENED)
            and _are_floats(reply.scatter, width, width)
        ):
            return False
        lengths = _lengths(reply.basis)
        farthest = (
            3 * math.sqrt(self.parts) * lengths + 2 * math.sqrt(width) + _NOISE_DEVIATIONS * reply.deviations[:, None]
        )
        return bool(
            ((lengths > 1 / _MAX_WHITENED) & (lengths < _MAX_WHITENED)).all()
            and (np.abs(reply.means) <= farthest).all()
            and (np.abs(reply.scatter) <= _MAX_WHITENED).all()
            and reply.scatter_patients <= MAX_CASES
        )

    def _factors(self, reply: Factors) -> bool:
        settings = self._study.settings
        encoder = load_backbone(settings.backbone, self._study.backbone_sha256)
        depth, width = encoder.shape.depth, encoder.shape.width
        if not _is(reply.mask, np.bool_, depth, 2, settings.recipe.max_rank):
            return False
        rows, columns = int(reply.mask.sum()), int(reply.mask[:, LAYER_OF].sum())
        if not (_is(reply.u_columns, np.float16, columns, width) and _is(reply.v_rows, np.float16, rows, width)):
            return False
        a, b = expand_factors(*map(torch.tensor, (reply.mask, reply.u_columns, reply.v_rows)))
        return bool((update_norms(a.double(), b.double()) <= _ROUNDING * max_update_norms(encoder)).all())


def _has_patients(reply: Scores, answers: np.ndarray) -> bool:
    return reply.patients is None or bool(min(answers.sum(), 1) <= reply.patients <= answers.sum())


def _curve(reply: Curve, points: int) -> bool:
    if reply.patients > MAX_CASES or reply.deviation > MAX_CASES or not _are_floats(reply.sums, points):
        return False
    # Far from an outline's anchor, the noise of its rises adds up to less than twice its deviation.
    most_noise = _NOISE_DEVIATIONS * 2 * reply.deviation
    return bool((np.abs(reply.sums) <= _ROUNDING * reply.patients + most_noise).all())


def _comparison(reply: Comparison) -> bool:
    most_gain = _ROUNDING * _MAX_LOSS * reply.patients
    counts_fit = max(reply.better + reply.worse, reply.taken_for_new) <= reply.patients <= MAX_CASES
    return counts_fit and abs(reply.gain) <= most_gain and reply.squared_gain <= most_gain * _MAX_LOSS


def _rows(array: np.ndarray) -> int:
    return len(array) if array.ndim else 0


def _lengths(rows: np.ndarray) -> np.ndarray:
    return np.linalg.norm(rows.astype(np.float64), axis=1)


def _is(array: np.ndarray, dtype: type, *shape: int) -> bool:
    return array.dtype == dtype and array.shape == shape and bool(np.isfinite(array).all())


def _are_floats(array: np.ndarray, *shape: int) -> bool:
    return _is(array, np.float32, *shape)


def _are_deviations(array: np.ndarray, labels: int, most: float) -> bool:
    return _are_floats(array, labels) and bool(((array >= 0) & (array <= most)).all())


def _are_counts(array: np.ndarray, *shape: int) -> bool:
    return _is(array, np.int64, *shape) and bool(array.min() >= 0 and array.sum(dtype=np.float64) <= MAX_CASES)
