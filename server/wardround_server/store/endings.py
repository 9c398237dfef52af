"""What a round's outcome does to its study."""

from sqlalchemy.orm import Session

from wardround.errors import RoundError, WardroundError
from wardround.protocol.results import Manifest
from wardround.protocol.views import RoundState
from wardround_server.store import audit, publication, rounds, scores, studies, versions
from wardround_server.store.plans import Plan
from wardround_server.store.tables import RoundRow, StudyRow


def with_version(session: Session, round_: RoundRow, plan: Plan, manifest: Manifest) -> None:
    study = studies.get(session, round_.study)
    versions.add(session, study, manifest, plan.traces)
    round_.version = manifest.version
    before = None if plan.parent is None else versions.manifest_of(versions.get(session, study, plan.parent))
    round_.changes = [change.model_dump() for change in scores.changes(before, manifest, study.leaving)]
    objection = _objection(study, plan, manifest)
    if objection:
        _unsuccessfully(session, round_, "rejected", objection)
    else:
        rounds.end(session, round_, "succeeded", None)
        publication.publish(session, audit.SYSTEM, study, manifest.version)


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


def with_error(session: Session, round_: RoundRow, error: WardroundError) -> None:
    if round_.cancelled_by:
        rounds.end_cancelled(session, round_)
    elif round_.kind == "withdrawal" and error.code == "too_few_classes":
        note = "The domains that remain have fewer than two classes, so the study has no model until they arrive again."
        rounds.end(session, round_, "succeeded", None, note)
        publication.abandon(session, studies.get(session, round_.study))
    else:
        _unsuccessfully(session, round_, "failed", error)


def _unsuccessfully(session: Session, round_: RoundRow, state: RoundState, error: WardroundError) -> None:
    """A withdrawal that cannot make a new version still takes the old one out of use."""
    study = studies.get(session, round_.study)
    if round_.kind == "withdrawal" and study.leaving:
        publication.suspend(session, study)
        again = f"wardround study withdraw {study.name} {study.leaving[0]}"
        remedy = f"{error.remedy} The study has no published model until `{again}`, or any other round, succeeds."
        error = RoundError(error.code, error.cause, remedy)
    rounds.end(session, round_, state, error)
