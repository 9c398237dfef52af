"""Stands between the coordinator and the worker: what the site has not approved is neither computed nor sent."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from pydantic import TypeAdapter

from wardround.errors import InputError, MismatchError, WardroundError
from wardround.protocol import wire
from wardround.protocol.exchange import Answer, Status
from wardround.protocol.replies import Directions, Failure, Means, Progress, Reply, Scores, TrainedNetwork
from wardround.protocol.tasks import Task, TrainNetwork
from wardround_client.consent.ledger import Ledger
from wardround_client.consent.policy import Policy
from wardround_client.consent.sent_messages import departure
from wardround_client.consent.terms import Terms
from wardround_client.failures import failure
from wardround_client.state import SiteState

Work = Callable[[Task, Callable[[Progress], None], Policy], Reply]

_MEANS = TypeAdapter(Means)
_APPROVE = "To allow it, run `wardround site approve`."


@dataclass(frozen=True)
class _Question:
    key: str
    columns: int


class Guard:
    """A task is checked before `work` starts, and again as its answer leaves, since consent may end meanwhile."""

    def __init__(self, state: SiteState, work: Work) -> None:
        self._state, self._work = state, work

    def perform(self, task: Task, on_progress: Callable[[Progress], None]) -> Reply:
        """The one place where a task reaches the data."""
        try:
            parts = _by_domain(task)
            terms = [self._terms(part) for part in parts]
            with self._state.ledger() as ledger:
                for part, its_terms in zip(parts, terms, strict=True):
                    _admit(ledger, part, its_terms)
                if drawn := _drawn(ledger, task, terms[0]):
                    return drawn
        except Exception as error:
            return failure(task.domain.id, error)

        def report(progress: Progress) -> None:
            for study, name in map(_address, parts):
                if not self._state.is_offered(study, name):
                    raise _not_offered(study, name)
            on_progress(progress)

        try:
            return self._work(_with_own_digests(parts, terms), report, terms[0].policy)
        finally:
            if not self._state.is_offered(*_address(task)):
                # The work may have written more since the withdrawal deleted these.
                self._state.delete_unused_copies()

    def release(self, task: Task | None, answer: Answer) -> Answer:
        """The one place where an answer leaves: what it returns is in the log, and paid for.

        If the log cannot be written, all that leaves is the code that says so.
        """
        about = task.domain.id if task else "A message"
        try:
            return self._record(task, answer)
        except Exception as error:
            refusal = failure(about, error)
        try:
            return self._record(task, refusal)
        except Exception as error:
            return failure(about, error)

    def _record(self, task: Task | None, answer: Answer) -> Answer:
        with self._state.ledger(writing=True) as ledger:
            if task and not isinstance(answer, Failure | Status):
                answer = self._allowed(ledger, task, answer)
            _log(ledger, task, answer)
            for part in _by_domain(task)[1:] if task and isinstance(answer, TrainedNetwork) else ():
                _log(ledger, part, self._allowed(ledger, part, answer))
        return answer

    def _allowed(self, ledger: Ledger, task: Task, answer: Answer) -> Answer:
        terms = self._terms(task)
        if isinstance(answer, Progress):
            # A total is an exact count of cases, which differential privacy has to hide.
            return answer.model_copy(update={"done": 0, "total": 0}) if terms.policy.epsilon else answer
        if isinstance(answer, TrainedNetwork) and not (terms.sends_network and isinstance(task.request, TrainNetwork)):
            cause = "An answer held a whole network, which was not approved, so it was not sent."
            raise WardroundError("policy_refused", cause, "Report this as a bug.")
        question = _admit(ledger, task, terms)
        withheld = isinstance(answer, Directions) and answer.directions is None
        ledger.charge(terms.digest, question.key, 1 if withheld else question.columns)
        if isinstance(answer, Scores):
            ledger.finish_round(*_address(task), task.round)
        return _only_draw(ledger, task, terms, answer) if terms.policy.epsilon else answer

    def _terms(self, task: Task) -> Terms:
        task.versions.require_same("The coordinator")
        study, name = _address(task)
        if not (offered := self._state.offered(study, name)):
            raise _not_offered(study, name)
        if not (terms := offered.terms):
            raise WardroundError("not_approved", f"The terms of the study {study} are not approved.", _APPROVE)
        if difference := terms.difference(task.study):
            raise WardroundError("not_approved", f"The study {study} {difference}.", _APPROVE)
        if task.domain.digest != terms.digest:
            cause = f"The study {study} asks about other cases of {name} than were last approved."
            raise MismatchError("domain_changed", cause, "Ask the coordinator for a round with this domain.")
        return terms


def _by_domain(task: Task) -> list[Task]:
    """The task, once for each domain whose cases it reads. One that lends exemplars consents and pays as well."""
    domains = (task.domain, *(task.request.replay if isinstance(task.request, TrainNetwork) else ()))
    if len({domain.name for domain in domains}) < len(domains):
        cause = "The coordinator named one domain twice in a training."
        raise WardroundError("policy_refused", cause, "Nothing was sent. Ask the coordinator why.")
    return [task.model_copy(update={"domain": domain}) for domain in domains]


def _with_own_digests(parts: list[Task], terms: list[Terms]) -> Task:
    """The worker knows cases by their plain hash, and the coordinator only by the keyed one."""
    own, *replay = (
        part.domain.model_copy(update={"digest": each.cases_sha256}) for part, each in zip(parts, terms, strict=True)
    )
    request = parts[0].request.model_copy(update={"replay": tuple(replay)}) if replay else parts[0].request
    return parts[0].model_copy(update={"domain": own, "request": request})


def _admit(ledger: Ledger, task: Task, terms: Terms) -> _Question:
    policy, columns = terms.policy, terms.columns(task.request, len(task.study.labels))
    key = hashlib.sha256(wire.encode(terms.study.settings) + wire.encode(task.request)).hexdigest()
    if policy.epsilon:
        key = "the one private release"
    is_repeat = ledger.has_answered(terms.digest, key)
    finished = ledger.finished_round(*_address(task))
    # The coordinator numbers the rounds, so a finished one may be repeated but not continued.
    if not policy.refreshes and finished is not None and not (is_repeat and task.round == finished):
        cause = f"The domain was approved for one round, which was round {finished}."
        raise WardroundError("refresh_declined", cause, "To allow another, run `wardround site approve`.")
    if not (kin := ledger.kin(terms.digest)):
        raise WardroundError("not_approved", "The site's ledger has no record of this approval.", _APPROVE)
    if not is_repeat and (spent := ledger.spent(kin)) + columns > policy.budget:
        cause = f"The domain has spent {spent} of its budget of {policy.budget} columns, and this needs {columns}."
        raise WardroundError("budget_spent", cause, "To release more, run `wardround site approve --budget N`.")
    return _Question(key, columns)


def _only_draw(ledger: Ledger, task: Task, terms: Terms, answer: Answer) -> Answer:
    """Noise that was drawn twice could be averaged away, so the first draw stands for good."""
    if isinstance(answer, Means) and answer.noise:
        ledger.keep_first_draw(terms.digest, wire.encode(answer))
    if not (drawn := _drawn(ledger, task, terms)):
        raise WardroundError("policy_refused", "An answer had no noise, so it was not sent.", "Report this as a bug.")
    if drawn.counts.any():
        return drawn
    cause = f"At epsilon {terms.policy.epsilon:g} no class is large enough to stand out from the noise."
    return failure(task.domain.id, InputError("data_unusable", cause, "That epsilon is spent. It needs more patients."))


def _drawn(ledger: Ledger, task: Task, terms: Terms) -> Means | None:
    """With rows of zeros for the labels that were added since."""
    if not (stored := ledger.draw(terms.digest)):
        return None
    first = wire.decode(stored, _MEANS)
    added = (0, max(0, len(task.study.labels) - len(first.counts)))
    return first.model_copy(
        update={"counts": np.pad(first.counts, added), "means": np.pad(first.means, (added, (0, 0)))}
    )


def _log(ledger: Ledger, task: Task | None, answer: Answer) -> None:
    address = {"study": task.study.settings.name, "round": task.round, "domain": task.domain.name} if task else {}
    sent = departure(answer.step, answer.model_dump(), wire.encode(answer), **address)
    ledger.log(sent, line=f"{address} {answer.step if isinstance(answer, Progress) else sent.sha256}")


def _address(task: Task) -> tuple[str, str]:
    return task.study.settings.name, task.domain.name


def _not_offered(study: str, name: str) -> InputError:
    cause = f"The domain {name} is not offered to the study {study}, or was withdrawn."
    return InputError("domain_not_offered", cause, "To offer it, run `wardround site add`.")
