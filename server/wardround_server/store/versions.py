"""Model versions, which never change, and which one of them is published."""

from collections.abc import Sequence
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from wardround.protocol.results import Manifest
from wardround_server.refusals import Conflict, NotFound
from wardround_server.store import audit
from wardround_server.store.tables import StudyRow, VersionRow


def every(session: Session, study: StudyRow) -> Sequence[Manifest]:
    query = select(VersionRow.manifest).filter_by(study=study.name).order_by(VersionRow.version)
    return [Manifest.model_validate(manifest) for manifest in session.scalars(query)]


def get(session: Session, study: StudyRow, version: int) -> Manifest:
    if row := session.get(VersionRow, (study.name, version)):
        return Manifest.model_validate(row.manifest)
    raise NotFound(
        "version_not_found",
        f"The study {study.name} has no model version {version}.",
        f"`wardround model list {study.name}` shows its versions.",
    )


def folder_of(models: Path, study: StudyRow, version: int) -> Path:
    return models / study.folder / str(version)


def add(session: Session, study: StudyRow, manifest: Manifest) -> None:
    session.add(VersionRow(study=study.name, version=manifest.version, manifest=manifest.model_dump(mode="json")))


def publish(session: Session, actor: str, study: StudyRow, version: int, override_reason: str | None = None) -> None:
    """Later rounds build on the published version, so publishing an older one is a rollback."""
    verdict, previous = get(session, study, version).verdict, study.published_version
    if version == previous:
        return
    if not verdict.accepted and override_reason is None:
        raise Conflict(
            "version_rejected",
            f"Version {version} of {study.name} was rejected: {verdict.reason}",
            "To publish it all the same, give a reason with --override (`override_reason` in the API).",
        )
    study.published_version = version
    action = "model.rollback" if previous is not None and version < previous else "model.publish"
    audit.record(
        session,
        actor,
        action,
        study.name,
        version=version,
        previous=previous,
        override_reason=override_reason,
    )
