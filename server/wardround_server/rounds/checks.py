"""Whether a site's reply could have come from the method. One that could not is never used."""

import numpy as np
import torch

from wardround.learning.calibration import SCALES
from wardround.learning.trust import DISTANCES, SURPRISES
from wardround.model.embedder import embedding_shape
from wardround.model.vit.adapter import expand_factors, max_b_norm
from wardround.protocol import replies
from wardround.protocol.replies import Reply
from wardround.protocol.tasks import Adapter, Project, Request, StudyState, TrainNetwork, Weights
from wardround_server.rounds.network_checks import could_be_taught

MAX_CASES = 1_000_000
_ROUNDING = 1.01
# A private mean holds the noise of its sum and of the centre, and a clipped offset from that centre.
_NOISE_ALLOWANCE = 6
# A cosine spans 2, and a log frequency less than this.
_MAX_LOSS = 2 * SCALES.numpy() + 2 * np.log(MAX_CASES)


class Checks:
    def __init__(self, study: StudyState) -> None:
        self._study, self._labels = study, len(study.labels)
        self._b_shape: tuple[int, ...] = ()
        # An embedding joins this many parts, each of length 1, which bounds its mean and its variance.
        self.parts = self._features = 0

    def expect(self, weights: Weights) -> None:
        """The replies that follow are made under `weights`."""
        self._b_shape = weights.b.shape if isinstance(weights, Adapter) else ()
        self.parts, width = embedding_shape(self._study.settings, weights)
        self._features = self.parts * width

    def passes(self, request: Request, reply: Reply) -> bool:
        match reply:
            case replies.Means():
                return self._means(reply)
            case replies.Directions(directions=np.ndarray() as directions):
                return _is(directions, np.float32, self._labels, self._features)
            case replies.Scatter() if isinstance(request, Project):
                return self._scatter(reply, width=request.basis.shape[1])
            case replies.Losses(cases=cases, sums=sums):
                fits = cases <= MAX_CASES and _is(sums, np.float32, len(SCALES))
                return fits and bool(((sums >= 0) & (sums <= cases * _MAX_LOSS)).all())
            case replies.Factors():
                return self._factors(reply)
            case replies.TrainedNetwork():
                return isinstance(request, TrainNetwork) and could_be_taught(self._study, request, reply)
            case replies.Comparison(patients=patients):
                return max(reply.better + reply.worse, reply.taken_for_new) <= patients <= MAX_CASES
            case replies.Histograms(surprises=surprises, distances=distances):
                fits = _are_counts(surprises, len(SURPRISES)) and _are_counts(distances, len(DISTANCES))
                may_be_empty = bool(self._study.settings.drdn)
                return fits and _are_counts(reply.patients, self._labels) and (may_be_empty or bool(distances.any()))
            case replies.Scores(confusion=confusion):
                return _are_counts(confusion, self._labels, self._labels) and reply.right_alone <= confusion.sum()
        return True

    def _means(self, reply: replies.Means) -> bool:
        if not (_are_counts(reply.counts, self._labels) and _is(reply.means, np.float32, self._labels, self._features)):
            return False
        longest = np.full(self._labels, _ROUNDING * np.sqrt(self.parts))
        if reply.noise:
            longest += _NOISE_ALLOWANCE * reply.noise.deviation * np.sqrt(self._features) / reply.counts.clip(min=1)
            longest += np.sqrt(self.parts)
        return bool(reply.counts.any() and (np.linalg.norm(reply.means.astype(np.float64), axis=1) <= longest).all())

    def _scatter(self, reply: replies.Scatter, width: int) -> bool:
        if reply.scatter is None:
            return reply.mean_variance <= self.parts
        if not _is(reply.scatter, np.float32, width, width):
            return False
        variances = np.linalg.eigvalsh(reply.scatter.astype(np.float64))
        is_covariance = np.allclose(reply.scatter, reply.scatter.T, atol=1e-5) and variances[0] >= -1e-5
        return bool(is_covariance and max(variances.sum(), reply.mean_variance) <= self.parts)

    def _factors(self, reply: replies.Factors) -> bool:
        depth, layers, width, rank = self._b_shape
        if not _is(reply.mask, np.bool_, depth, layers, rank):
            return False
        active = int(reply.mask.sum())
        if not (_is(reply.u_columns, np.float16, active, width) and _is(reply.v_rows, np.float16, active, rank)):
            return False
        b = expand_factors(*map(torch.tensor, (reply.mask, reply.u_columns, reply.v_rows)))
        return bool(torch.linalg.matrix_norm(b).max() <= _ROUNDING * max_b_norm(width))


def _is(array: np.ndarray, dtype: type, *shape: int) -> bool:
    return array.dtype == dtype and array.shape == shape and bool(np.isfinite(array).all())


def _are_counts(array: np.ndarray, *shape: int) -> bool:
    return _is(array, np.int64, *shape) and bool(array.min() >= 0 and array.sum(dtype=np.float64) <= MAX_CASES)
