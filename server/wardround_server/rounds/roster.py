"""Puts a round's questions to its domains, checks the answers, and notes who has dropped out."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np

from wardround.learning.calibration import SCALES
from wardround.model.encoder import Encoder
from wardround.protocol import replies
from wardround.protocol.base import Frozen
from wardround.protocol.domains import DomainRef
from wardround.protocol.tasks import Adapter, Project, Request, StudyState, Task
from wardround_server.rounds.failures import explain
from wardround_server.rounds.sites import Sites

R = TypeVar("R", bound=Frozen)


class Roster:
    """An arriving domain that fails stops the round. An earlier one is marked `absent` and asked no more."""

    def __init__(
        self,
        sites: Sites,
        study: StudyState,
        number: int,
        arrivals: Sequence[DomainRef],
        earlier: Sequence[DomainRef],
        adapter: Adapter,
    ) -> None:
        self.study = study
        self.arrivals = arrivals
        self.earlier = earlier
        self.absent: dict[DomainRef, replies.FailureCode] = {}
        self._sites = sites
        self._number = number
        self._b_shape = adapter.b.shape

    @property
    def parts(self) -> int:
        """An embedding joins this many parts, each of length 1."""
        return len(self.study.settings.inputs) * Encoder.PARTS

    def ask(self, request: Request, expected: type[R], only: Iterable[DomainRef] | None = None) -> dict[DomainRef, R]:
        asked = [*self.earlier, *self.arrivals] if only is None else only
        domains = [domain for domain in asked if domain not in self.absent]
        tasks = [Task(study=self.study, round=self._number, domain=each, request=request) for each in domains]
        answers: dict[DomainRef, R] = {}
        for domain, reply in zip(domains, self._sites.ask(tasks) if tasks else [], strict=True):
            if isinstance(reply, expected) and self._fits(request, reply):
                answers[domain] = reply
                continue
            code = reply.code if isinstance(reply, replies.Failure) else "message_invalid"
            if domain in self.arrivals:
                raise explain(domain, code)
            self.absent[domain] = code
        return answers

    def _fits(self, request: Request, reply: Frozen) -> bool:
        depth, layers, width, rank = self._b_shape
        labels, features = len(self.study.labels), self.parts * width
        match reply:
            case replies.Means(counts=counts, means=means):
                return _is(counts, np.int64, labels) and bool(counts.any()) and _is(means, np.float32, labels, features)
            case replies.Directions(directions=np.ndarray() as directions):
                return _is(directions, np.float32, labels, features)
            case replies.Scatter(scatter=np.ndarray() as scatter) if isinstance(request, Project):
                return _is(scatter, np.float32, request.basis.shape[1], request.basis.shape[1])
            case replies.Losses(sums=sums):
                return _is(sums, np.float32, len(SCALES))
            case replies.Factors(mask=mask, u_columns=u, v_rows=v):
                active = int(mask.sum())
                fits = _is(u, np.float16, active, width) and _is(v, np.float16, active, rank)
                return fits and _is(mask, np.bool_, depth, layers, rank)
            case replies.Scores(confusion=confusion):
                return _is(confusion, np.int64, labels, labels)
        return True


def _is(array: np.ndarray, dtype: type, *shape: int) -> bool:
    """Integers are counts, so they must not be negative."""
    return array.dtype == dtype and array.shape == shape and (dtype is not np.int64 or bool(array.min() >= 0))
