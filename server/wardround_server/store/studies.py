"""Studies, whose settings never change."""

import secrets
from collections.abc import Sequence

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from wardround.protocol.labels import Label
from wardround.protocol.study import Study
from wardround.protocol.tasks import StudyState
from wardround_server.refusals import Conflict, NotFound
from wardround_server.store import audit, labels
from wardround_server.store.tables import StudyRow


def every(session: Session) -> Sequence[StudyRow]:
    return session.scalars(select(StudyRow).order_by(StudyRow.name)).all()


def get(session: Session, name: str) -> StudyRow:
    study = session.get(StudyRow, name)
    if study:
        return study
    raise unknown(name)


def unknown(name: str) -> NotFound:
    return NotFound(
        "study_not_found",
        f"There is no study named {name}.",
        "Check the name with the coordinator, or with `wardround study list`.",
    )


def state_of(study: StudyRow) -> StudyState:
    return StudyState(
        settings=Study.model_validate(study.settings),
        labels=tuple(Label.model_validate(row, from_attributes=True) for row in study.labels),
        backbone_sha256=study.backbone_sha256,
    )


def create(session: Session, actor: str, settings: Study, backbone_sha256: str) -> StudyRow:
    taken = session.scalar(select(StudyRow.name).where(func.lower(StudyRow.name) == settings.name.lower()))
    if taken:
        raise Conflict(
            "study_exists",
            f"There is already a study named {taken}, and its settings cannot change.",
            "Choose another name, or add labels to it with `wardround study add-labels`.",
        )
    study = StudyRow(
        name=settings.name,
        settings=settings.model_dump(mode="json"),
        backbone_sha256=backbone_sha256,
        # Never the folder of a study from an earlier database.
        folder=f"{settings.name}-{secrets.token_hex(4)}",
    )
    session.add(study)
    audit.record(session, actor, "study.create", study.name)
    labels.add(session, actor, study, settings.labels)
    return study


def set_archived(session: Session, actor: str, study: StudyRow, archived: bool) -> None:
    if study.archived != archived:
        study.archived = archived
        audit.record(session, actor, "study.archive" if archived else "study.unarchive", study.name)
