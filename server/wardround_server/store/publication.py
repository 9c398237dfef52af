"""Which version is published, and which may not be kept: what a round's end, or a request, does to its study.

`leftovers` then deletes what was purged here.
"""

from collections.abc import Collection

from sqlalchemy import select
from sqlalchemy.orm import Session

from wardround.errors import RoundError, WardroundError
from wardround.protocol.results import Manifest
from wardround.protocol.views import RoundState
from wardround_server.refusals import Conflict
from wardround_server.store import audit, domains, rounds, scores, studies, versions
from wardround_server.store.plans import Plan
from wardround_server.store.tables import AuditRow, RoundRow, StudyRow, VersionRow, now

_PUBLICATIONS = ("model.publish", "model.rollback")


def end_with_version(session: Session, round_: RoundRow, plan: Plan, manifest: Manifest) -> None:
    study = studies.get(session, round_.study)
    versions.add(session, study, manifest, plan.traces)
    round_.version = manifest.version
    before = None if plan.parent is None else versions.manifest_of(versions.get(session, study, plan.parent))
    if round_.kind != "thresholds":
        round_.changes = [change.model_dump() for change in scores.changes(before, manifest, study.leaving)]
    left = {each.domain: 0 if each.absent == "budget_spent" else each.answers_left for each in manifest.domains}
    domains.record_budgets(session, study.name, left)
    objection = _objection(study, plan, manifest)
    if objection:
        _end_unsuccessfully(session, round_, "rejected", objection, _budget_note(manifest))
    else:
        rounds.end(session, round_, "succeeded", None, _budget_note(manifest))
        publish(session, audit.SYSTEM, study, manifest.version)


def _budget_note(manifest: Manifest) -> str | None:
    spent = [result.domain.id for result in manifest.domains if result.absent == "budget_spent"]
    if not spent:
        return None
    return (
        f"The budget of {', '.join(spent)} has run out, so this version has no score there, and no later one will be "
        "judged on those patients. The site can allow more answers with `wardround site approve --budget N`."
    )


def _objection(study: StudyRow, plan: Plan, manifest: Manifest) -> RoundError | None:
    publish = f"wardround model publish {study.name} {manifest.version}"
    if not manifest.verdict.accepted:
        return RoundError(
            "version_rejected",
            manifest.verdict.reason,
            f"Version {manifest.version} is kept but not published. Have the site check its data, "
            f"or publish it all the same with `{publish} --override REASON`.",
        )
    if study.base_version != plan.parent:
        # Publishing now would silently undo a rollback.
        return RoundError(
            "published_version_changed",
            f"Version {study.base_version} was published while this round was building on another.",
            f"Start the round again to build on it, or publish this round's version with `{publish}`.",
        )
    return None


def end_with_error(session: Session, round_: RoundRow, error: WardroundError) -> None:
    if round_.cancelled_by:
        rounds.end_cancelled(session, round_)
    elif round_.kind == "withdrawal" and error.code == "too_few_classes":
        note = "The domains that remain have fewer than two classes, so the study has no model until they arrive again."
        rounds.end(session, round_, "succeeded", None, note)
        abandon(session, studies.get(session, round_.study))
    else:
        _end_unsuccessfully(session, round_, "failed", error)


def _end_unsuccessfully(
    session: Session, round_: RoundRow, state: RoundState, error: WardroundError, note: str | None = None
) -> None:
    """A withdrawal that cannot make a new version still takes the old one out of use."""
    study = studies.get(session, round_.study)
    if round_.kind == "withdrawal" and study.leaving:
        suspend(session, study)
        again = f"wardround study withdraw {study.name} {study.leaving[0]}"
        remedy = f"{error.remedy} The study has no published model until `{again}`, or any other round, succeeds."
        error = RoundError(error.code, error.cause, remedy)
    rounds.end(session, round_, state, error, note)


def publish(session: Session, actor: str, study: StudyRow, version: int, override_reason: str | None = None) -> None:
    """Later rounds build on the published version, so publishing an older one is a rollback."""
    verdict = versions.manifest_of(versions.get(session, study, version)).verdict
    previous = study.published_version
    require_not_leaving(study, version)
    if version == previous:
        return
    if not verdict.accepted and override_reason is None:
        raise Conflict(
            "version_rejected",
            f"Version {version} of {study.name} was rejected: {verdict.reason}",
            "To publish it all the same, give a reason with --override (`override_reason` in the API).",
        )
    is_rollback = actor != audit.SYSTEM and version < (previous or 0)
    detail = {"version": version, "previous": previous, "override_reason": override_reason}
    audit.record(session, actor, "model.rollback" if is_rollback else "model.publish", study.name, **detail)
    _move_on(session, study, version)


def publishers(session: Session, study: StudyRow) -> dict[int, str]:
    """Who first published each version that ever was. The audit log knows, also after a purge."""
    query = select(AuditRow).filter_by(subject=study.name).where(AuditRow.action.in_(_PUBLICATIONS))
    return {entry.detail["version"]: entry.actor for entry in session.scalars(query.order_by(AuditRow.id.desc()))}


def require_not_leaving(study: StudyRow, version: int) -> None:
    if study.leaving and version == study.base_version:
        raise Conflict(
            "version_withdrawn",
            f"Version {version} of {study.name} holds {', '.join(study.leaving)}, which has been withdrawn.",
            f"Use the version that the withdrawal makes: `wardround round list {study.name}` shows its round.",
        )


def require_not_superseded(session: Session, study: StudyRow, version: int) -> None:
    sent_again = versions.superseded(session, study).get(version)
    if sent_again:
        raise Conflict(
            "version_superseded",
            f"Version {version} of {study.name} holds an earlier release of {', '.join(sent_again)}. "
            "Beside the later one, it would show the patients by whom the two differ.",
            f"Use the published version, or roll back with `wardround model publish {study.name} {version}`.",
        )


def suspend(session: Session, study: StudyRow) -> None:
    """Predictions stop. The next round still builds on the version."""
    if study.published_version is not None:
        audit.record(session, audit.SYSTEM, "model.unpublish", study.name, version=study.published_version)
        study.published_version = None


def abandon(session: Session, study: StudyRow) -> None:
    """No model can be made without the leaving domains, so the next round starts from nothing."""
    suspend(session, study)
    _move_on(session, study, None)


def _move_on(session: Session, study: StudyRow, version: int | None) -> None:
    before = study.base_version
    leaving = study.leaving
    study.published_version = study.base_version = version
    study.leaving = []
    if leaving and before is not None:
        purge(session, audit.SYSTEM, study, versions.find(session, study, before), _withdrawn(leaving), leaving)


def purge_withdrawn(session: Session, study: StudyRow, ids: Collection[str]) -> None:
    """All that hold one of `ids`, but for the version from which a new one has yet to be made."""
    for row in versions.kept(session, study):
        gone = row.releases.keys() & ids
        if gone and row.version != study.base_version:
            purge(session, audit.SYSTEM, study, row, _withdrawn(gone))
    scores.forget(session, study, ids)


def _withdrawn(ids: Collection[str]) -> str:
    return f"It held {', '.join(sorted(ids))}, which was withdrawn."


def purge_on_request(session: Session, actor: str, study: StudyRow, row: VersionRow) -> None:
    sent_again = versions.superseded(session, study).get(row.version)
    because = f"It held an earlier release of {', '.join(sent_again)}." if sent_again else "A coordinator asked for it."
    purge(session, actor, study, row, because)


def purge(
    session: Session, actor: str, study: StudyRow, row: VersionRow, because: str, withdrawn: Collection[str] = ()
) -> None:
    """Leaves a tombstone: the hashes of the weights and the releases, and the scores of all but the `withdrawn`."""
    if row.version == study.base_version:
        raise Conflict(
            "version_in_use",
            f"Version {row.version} is the one that {study.name} builds on.",
            "Publish another version first, or withdraw its domains.",
        )
    if row.purged_at:
        return
    scored = scores.by_domain(versions.manifest_of(row))
    row.scores = {domain: score.model_dump() for domain, score in scored.items() if domain not in withdrawn}
    row.manifest = None
    row.evaluations = {}
    row.purged_at = now()
    row.purged_because = because
    made_by = rounds.get(session, study, row.version)
    if made_by.error:
        # The gate's reasons quote sites' figures.
        cause = f"The round did not publish version {row.version}, which has been purged since."
        gone = {"cause": cause, "remedy": "Start a new round for whatever is still wanted."}
        made_by.error = made_by.error | gone
    rounds.start_over(session, study, row.version)
    audit.record(session, actor, "model.purge", study.name, version=row.version, because=because)
