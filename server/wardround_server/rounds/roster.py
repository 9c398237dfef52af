"""Puts a round's questions to its domains, checks the answers, and notes who has dropped out."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeVar

from wardround.protocol.domains import DomainRef
from wardround.protocol.replies import Failure, FailureCode, Reply
from wardround.protocol.tasks import Request, StudyState, Summarise, Task
from wardround_server.rounds.checks import Checks
from wardround_server.rounds.failures import explain

R = TypeVar("R", bound=Reply)


class Sites(Protocol):
    """The one way that a round reaches the sites, in a simulation and over Flower alike."""

    def ask(self, tasks: Sequence[Task]) -> list[Reply]:
        """One reply for each task, in order. A site that fails or is offline gives a `Failure`."""
        ...


class Roster:
    """An arriving domain that fails stops the round. An earlier one is marked `absent` and asked no more."""

    def __init__(
        self,
        sites: Sites,
        study: StudyState,
        number: int,
        arrivals: Sequence[DomainRef],
        earlier: Sequence[DomainRef],
    ) -> None:
        self.study = study
        self.arrivals = arrivals
        self.earlier = earlier
        self.absent: dict[DomainRef, FailureCode] = {}
        self._sites = sites
        self._number = number
        self._checks = Checks(study)

    @property
    def everyone(self) -> list[DomainRef]:
        return [*self.earlier, *self.arrivals]

    @property
    def parts(self) -> int:
        return self._checks.parts

    def ask(
        self, request_for: Callable[[DomainRef], Request], expected: type[R], asked: Iterable[DomainRef]
    ) -> dict[DomainRef, R]:
        tasks = [
            Task(study=self.study, round=self._number, domain=domain, request=request_for(domain))
            for domain in asked
            if domain not in self.absent
        ]
        answers: dict[DomainRef, R] = {}
        for task, reply in zip(tasks, self._sites.ask(tasks) if tasks else [], strict=True):
            if isinstance(task.request, Summarise):
                self._checks.expect(task.request.weights)
            if isinstance(reply, expected) and self._checks.passes(task.request, reply):
                answers[task.domain] = reply
                continue
            code = reply.code if isinstance(reply, Failure) else "contribution_invalid"
            if task.domain in self.arrivals:
                raise explain(task.domain, code)
            self.absent[task.domain] = code
        return answers
