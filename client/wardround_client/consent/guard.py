"""Stands between the coordinator and the worker: what the site has not approved is neither computed nor sent."""

import hashlib
from collections.abc import Callable

import numpy as np
from pydantic import TypeAdapter

from wardround.errors import InputError, MismatchError, WardroundError
from wardround.protocol import wire
from wardround.protocol.exchange import Answer, Status
from wardround.protocol.format_1 import Means
from wardround.protocol.replies import (
    Comparison,
    Curve,
    Evaluation,
    Factors,
    Failure,
    Histograms,
    Progress,
    Projection,
    Reply,
    Scores,
    Summary,
    TrainedNetwork,
)
from wardround.protocol.tasks import Summarise, Task, TrainNetwork
from wardround_client.consent.ledger import Ledger
from wardround_client.consent.policy import Policy
from wardround_client.consent.sent_messages import departure
from wardround_client.consent.terms import Terms
from wardround_client.failures import failure
from wardround_client.state import SiteState

Work = Callable[[Task, Callable[[Progress], None], Policy], Reply]

_MEANS = TypeAdapter(Means)
_PARTS_IN_FORMAT_1 = 4
_APPROVE = "To allow it, run `wardround site approve`."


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
                drawn = ledger.draw(terms[0].digest)
            if drawn:
                return _repeated(wire.decode(drawn, _MEANS), task)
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
        if terms.is_protected and _lacks_noise(answer):
            raise WardroundError(
                "policy_refused", "An answer had no noise, so it was not sent.", "Report this as a bug."
            )
        question, overlapping = _admit(ledger, task, terms), ledger.overlapping(terms.digest)
        # To report another site's harm costs nothing, so a bad arrival cannot use up an honest site's budget. But a
        # coordinator could cause harm at will, so the free answers have a budget of their own.
        free_answers = ledger.answered(overlapping) - ledger.spent(overlapping)
        is_free = isinstance(answer, Comparison) and answer.harmed and free_answers < terms.policy.budget
        ledger.charge(terms.digest, question, cost=0 if is_free else 1)
        if not isinstance(answer, Scores | Evaluation):
            return answer
        ledger.finish_round(*_address(task), task.round)
        left = terms.policy.budget - ledger.spent(overlapping)
        return answer.model_copy(update={"answers_left": max(left, 0)})

    def _terms(self, task: Task) -> Terms:
        task.versions.require_same("The coordinator")
        study, name = _address(task)
        offered = self._state.offered(study, name)
        if not offered:
            raise _not_offered(study, name)
        terms = offered.terms
        if not terms:
            raise WardroundError("not_approved", f"The terms of the study {study} are not approved.", _APPROVE)
        difference = terms.difference(task.study)
        if difference:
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


def _admit(ledger: Ledger, task: Task, terms: Terms) -> str:
    """The question's key in the ledger, if the domain may answer it."""
    policy, request = terms.policy, task.request
    terms.require_allowed(request)
    asked = request.weights.digest.encode() if isinstance(request, Summarise) else wire.encode(request)
    question = hashlib.sha256(wire.encode(terms.study.settings) + asked).hexdigest()
    is_repeat = ledger.has_answered(terms.digest, question)
    finished = ledger.finished_round(*_address(task))
    # The coordinator numbers the rounds, so a finished one may be repeated but not continued.
    if not policy.refreshes and finished is not None and not (is_repeat and task.round == finished):
        cause = f"The domain was approved for one round, which was round {finished}."
        raise WardroundError("refresh_declined", cause, "To allow another, run `wardround site approve`.")
    overlapping = ledger.overlapping(terms.digest)
    if not overlapping:
        raise WardroundError("not_approved", "The site's ledger has no record of this approval.", _APPROVE)
    if not is_repeat and ledger.spent(overlapping) >= policy.budget:
        cause = f"The domain has given all of the {policy.budget} answers in its budget."
        raise WardroundError("budget_spent", cause, "To allow more, run `wardround site approve --budget N`.")
    return question


def _lacks_noise(answer: Answer) -> bool:
    match answer:
        case Summary():
            return answer.is_exact or bool(answer.part_spreads) or not answer.deviations[answer.patients > 0].all()
        case Projection():
            return bool(answer.means[answer.deviations == 0].any())
        case Curve():
            return bool(answer.patients and not answer.deviation)
        case Comparison():
            return bool(answer.gain or answer.squared_gain)
        case Histograms():
            return not all(each.is_smoothed for each in answer.classes.values())
        case Evaluation():
            return not all(each.is_smoothed for tally in answer.tallies for each in tally.histograms)
    return isinstance(answer, Factors)


def _repeated(drawn: Means, task: Task) -> Reply:
    """What a domain answers whose private means, in format 1, took all of its epsilon."""
    labels, features = len(task.study.labels), drawn.means.shape[1]
    if not drawn.counts.any():
        raise InputError("data_unusable", "No class stood out from the noise.", "That epsilon is spent.")
    if isinstance(task.request, Summarise):
        return drawn.to_summary(parts=_PARTS_IN_FORMAT_1 * len(task.study.settings.inputs)).with_labels(labels)
    empty = np.zeros((labels, features), np.float32)
    return Projection(
        basis=empty[:0], means=empty[:, :0], deviations=empty[:, 0], scatter=empty[:0, :0], scatter_patients=0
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
