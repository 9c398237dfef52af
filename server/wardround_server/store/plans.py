"""What a round pins when it first starts, so that every attempt computes the same model."""

from sqlalchemy.orm import Session

from wardround.protocol.base import Frozen
from wardround.protocol.domains import ANSWERS_A_ROUND, DomainRef
from wardround.protocol.methods import method_of
from wardround.protocol.results import Aims
from wardround.protocol.tasks import StudyState
from wardround_server.refusals import Conflict
from wardround_server.store import domains, evaluations, rounds, studies, thresholds, versions
from wardround_server.store.tables import RoundRow, StudyRow

History = tuple[tuple[DomainRef, ...], ...]


class Plan(Frozen):
    """`history` is the arrivals, round by round, that would make the new version from nothing.

    `traces` names domains with a release that the version no longer holds, and that others trained against.
    A DRDN network cannot give a release back, so there the round repeats the `history`, `from_nothing`.
    The new version's thresholds are fitted for `aims`. An evaluation only asks the `evaluated` about `parent`.
    """

    study: StudyState
    parent: int | None
    history: History
    arrivals: tuple[DomainRef, ...] = ()
    leaving: tuple[str, ...] = ()
    traces: tuple[str, ...] = ()
    from_nothing: bool = False
    aims: Aims = Aims()
    evaluated: tuple[DomainRef, ...] = ()

    @property
    def domains(self) -> list[DomainRef]:
        return [*(domain for arrivals in self.history for domain in arrivals), *self.evaluated]

    @property
    def sites(self) -> set[str]:
        return {domain.site for domain in self.domains}


def make(session: Session, study: StudyRow, round_: RoundRow) -> Plan:
    """Refuses a round whose domains can no longer take part."""
    state = studies.state_of(study)
    if round_.kind == "evaluation":
        version = evaluations.version_of(round_)
        evaluated = evaluations.to_ask(session, study, version, round_.domains)
        return Plan(study=state, parent=version, history=(), evaluated=evaluated)
    parent = study.base_version
    aims = thresholds.aims_for(session, study, round_)
    if round_.kind == "rebuild":
        return Plan(study=state, parent=parent, history=_history_to_repeat(session, study), aims=aims)
    arrivals = domains.ready(session, study.name, round_.domains) if round_.kind == "arrival" else ()
    held = versions.held(session, study)
    arriving = {domain.id: domain.digest for domain in arrivals}
    gone = {*study.leaving, *(name for name in held.keys() & arriving if held[name] != arriving[name])}
    traces = [] if parent is None else versions.find(session, study, parent).traces
    from_nothing = bool(gone) and not method_of(state.settings).can_unlearn
    history = _history(session, study, without=gone) + ((arrivals,) if arrivals else ())
    if from_nothing:
        _require_budgets(session, study, history)
    return Plan(
        study=state,
        parent=parent,
        history=history,
        arrivals=arrivals,
        leaving=tuple(name for name in study.leaving if name not in arriving),
        traces=() if from_nothing else tuple(sorted(gone.union(traces))),
        from_nothing=from_nothing,
        aims=aims,
    )


def enqueue_rebuild(session: Session, actor: str, study: StudyRow) -> RoundRow:
    """One that has not ended is given again."""
    for earlier in rounds.open_in(session, study, "rebuild"):
        return earlier
    return rounds.enqueue(session, actor, study, "rebuild", ids_in(_history_to_repeat(session, study)))


def ids_in(history: History) -> list[str]:
    return list(dict.fromkeys(domain.id for arrivals in history for domain in arrivals))


def _history(session: Session, study: StudyRow, without: set[str]) -> History:
    if study.base_version is None:
        return ()
    staying = versions.held(session, study).keys() - without
    history = Plan.model_validate(rounds.get(session, study, study.base_version).plan).history
    return tuple(filter(None, (tuple(each for each in arrivals if each.id in staying) for arrivals in history)))


def _history_to_repeat(session: Session, study: StudyRow) -> History:
    history = _history(session, study, without=set(study.leaving))
    if not history:
        cause = f"The study {study.name} has no model to rebuild."
        raise Conflict("no_published_model", cause, "Start a round with `wardround round start`.")
    held = versions.held(session, study)
    for domain in domains.ready(session, study.name, ids_in(history)):
        if domain.digest != held[domain.id]:
            raise Conflict(
                "domain_changed",
                f"The site {domain.site} has changed the domain {domain.name} since the model learnt from it.",
                f"Run `wardround round start {study.name} {domain.id}` first, then rebuild.",
            )
    _require_budgets(session, study, history)
    return history


def _require_budgets(session: Session, study: StudyRow, history: History) -> None:
    """A repeat of the `history` that failed halfway would have cost every site answers, for nothing."""
    offered = domains.offered(session, study.name)
    shortfalls = []
    for domain_id in ids_in(history):
        first = min(index for index, arrivals in enumerate(history) if domain_id in ids_in((arrivals,)))
        needed = ANSWERS_A_ROUND * (len(history) - first)
        left = offered[domain_id].offer.get("answers_left")
        if left is not None and left < needed:
            shortfalls.append(f"{domain_id} may need {needed} answers, and has {left} left in its budget.")
    if shortfalls:
        raise Conflict(
            "budget_spent",
            f"The rounds cannot be repeated, and no site was asked anything. {' '.join(shortfalls)}",
            "Ask each of those sites to allow more answers with `wardround site approve --budget N`, and try again.",
        )
