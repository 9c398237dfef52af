"""Which of a study's versions are old enough to go, and purging them."""

from datetime import timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from wardround.protocol.views import PruningRule
from wardround_server.store import evaluations, publication, rounds, versions
from wardround_server.store.tables import AuditRow, RoundRow, StudyRow, VersionRow, now


def prunable(session: Session, study: StudyRow, rule: PruningRule) -> list[VersionRow]:
    idle = {row.version: row for row in versions.kept(session, study)}
    for version in _in_use(session, study):
        idle.pop(version, None)
    for_rollback = [version for version in _last_published_first(session, study) if version in idle][: rule.keep]
    made_before = now() - timedelta(days=rule.days)
    old = [row for row in idle.values() if row.version not in for_rollback and row.created_at <= made_before]
    # An evaluation has cost the sites budget, may be cited, and would go with its version.
    return [row for row in old if not row.evaluations]


def prune(session: Session, actor: str, study: StudyRow, rule: PruningRule) -> list[VersionRow]:
    rows = prunable(session, study, rule)
    for row in rows:
        publication.purge(session, actor, study, row, "It was pruned for its age.")
    return rows


def _in_use(session: Session, study: StudyRow) -> set[int]:
    """A withdrawal and a rebuild need only the version that the study builds on, which holds every contribution."""
    plans = session.scalars(select(RoundRow.plan).filter_by(study=study.name, ended_at=None))
    parents = [plan["parent"] for plan in plans if plan]
    to_evaluate = map(evaluations.version_of, rounds.open_in(session, study, "evaluation"))
    needed = study.published_version, study.base_version, *parents, *to_evaluate
    return {version for version in needed if version is not None}


def _last_published_first(session: Session, study: StudyRow) -> list[int]:
    """After a rollback, that is not the order of their numbers."""
    is_publication = AuditRow.action.in_(("model.publish", "model.rollback"))
    query = select(AuditRow.detail).filter_by(subject=study.name).where(is_publication).order_by(AuditRow.id.desc())
    return list(dict.fromkeys(detail["version"] for detail in session.scalars(query)))
