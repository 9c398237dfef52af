"""Puts a round's questions to its domains, checks the answers, and notes who has dropped out."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from wardround.protocol import replies
from wardround.protocol.domains import DomainRef
from wardround.protocol.tasks import Embed, Request, StudyState, Task
from wardround_server.rounds.checks import Checks
from wardround_server.rounds.failures import explain
from wardround_server.rounds.sites import Sites

R = TypeVar("R", bound=replies.Reply)


class Roster:
    """An arriving domain that fails stops the round. An earlier one is marked `absent` and asked no more.

    Nor is a domain that has made its one `private` release.
    """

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
        self.absent: dict[DomainRef, replies.FailureCode] = {}
        self.private: set[DomainRef] = set()
        self._sites = sites
        self._number = number
        self._checks = Checks(study)

    @property
    def parts(self) -> int:
        return self._checks.parts

    def answers(self, domain: DomainRef) -> bool:
        return domain not in self.absent and domain not in self.private

    def ask(self, request: Request, expected: type[R], only: Iterable[DomainRef] | None = None) -> dict[DomainRef, R]:
        if isinstance(request, Embed):
            self._checks.expect(request.weights)
        asked = [*self.earlier, *self.arrivals] if only is None else only
        domains = [domain for domain in asked if self.answers(domain)]
        tasks = [Task(study=self.study, round=self._number, domain=each, request=request) for each in domains]
        answers: dict[DomainRef, R] = {}
        for domain, reply in zip(domains, self._sites.ask(tasks) if tasks else [], strict=True):
            if isinstance(reply, expected) and self._checks.passes(request, reply):
                answers[domain] = reply
                if isinstance(reply, replies.Means) and reply.noise:
                    self.private.add(domain)
                continue
            code = reply.code if isinstance(reply, replies.Failure) else "contribution_invalid"
            if domain in self.arrivals:
                raise explain(domain, code)
            self.absent[domain] = code
        return answers
