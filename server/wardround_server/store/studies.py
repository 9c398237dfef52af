"""Studies, and their label lists, which only grow."""

import secrets
from collections.abc import Iterable, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from wardround.protocol.labels import MAX_LABELS, Label, NewLabel, label_key
from wardround.protocol.study import Study
from wardround.protocol.tasks import StudyState
from wardround_server.refusals import Conflict, NotFound
from wardround_server.store import audit
from wardround_server.store.tables import LabelRow, StudyRow

MAX_ALIASES = 32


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
    if session.get(StudyRow, settings.name):
        raise Conflict(
            "study_exists",
            f"There is already a study named {settings.name}, and its settings cannot change.",
            "Choose another name, or add labels to it with `wardround study add-labels`.",
        )
    study = StudyRow(
        name=settings.name,
        settings=settings.model_dump(mode="json"),
        backbone_sha256=backbone_sha256,
        # Never the folder of a study from an earlier database, or of one whose name differs only in case.
        folder=f"{settings.name}-{secrets.token_hex(4)}",
    )
    session.add(study)
    audit.record(session, actor, "study.create", study.name)
    add_labels(session, actor, study, settings.labels)
    return study


def add_labels(session: Session, actor: str, study: StudyRow, labels: Iterable[NewLabel]) -> None:
    """A name that is already there, as a name or an alias, gains the new aliases and code."""
    owners = {label_key(name): row for row in study.labels for name in (row.name, *row.aliases)}
    for label in labels:
        before = len(owners)
        row = owners.get(label_key(label.name)) or _append(study, label.name)
        owners[label_key(label.name)] = row
        for alias in label.aliases:
            _add_alias(row, alias, owners)
        if _set_code(row, label.code) or len(owners) > before:
            detail = {"id": row.id, "name": row.name, "aliases": row.aliases, "code": row.code}
            audit.record(session, actor, "label.set", study.name, **detail)


def _append(study: StudyRow, name: str) -> LabelRow:
    if len(study.labels) == MAX_LABELS:
        cause = f"The study {study.name} cannot have more than {MAX_LABELS} labels."
        raise Conflict("too_many_labels", cause, "Make finer names aliases of a label that it has.")
    row = LabelRow(id=len(study.labels), name=name, aliases=[])
    study.labels.append(row)
    return row


def _add_alias(row: LabelRow, alias: str, owners: dict[str, LabelRow]) -> None:
    owner = owners.get(label_key(alias))
    if owner is row:
        return
    if owner is not None:
        cause = f'"{alias}" already means the label "{owner.name}", so it cannot also mean "{row.name}".'
        raise Conflict("label_conflict", cause, "Leave that alias out.")
    if len(row.aliases) == MAX_ALIASES:
        cause = f'The label "{row.name}" cannot have more than {MAX_ALIASES} aliases.'
        raise Conflict("too_many_aliases", cause, "Let sites map their own names to it instead.")
    row.aliases = [*row.aliases, alias]
    owners[label_key(alias)] = row


def _set_code(row: LabelRow, code: str | None) -> bool:
    if code is None or code == row.code:
        return False
    if row.code is not None:
        cause = f'The label "{row.name}" already has the code {row.code}.'
        raise Conflict("label_conflict", cause, "Leave the code out, or add a label with another name.")
    row.code = code
    return True
