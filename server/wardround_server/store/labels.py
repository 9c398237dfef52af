"""A study's labels. The list only grows, and a label keeps its id when it is corrected."""

from collections.abc import Iterable

from sqlalchemy.orm import Session

from wardround.protocol.labels import MAX_LABELS, NewLabel, code_key, label_key, require_code, require_one_name
from wardround_server.refusals import Conflict, NotFound
from wardround_server.store import audit, domains, versions
from wardround_server.store.tables import LabelRow, StudyRow

MAX_ALIASES = 32

Owners = dict[str, LabelRow]


def add(session: Session, actor: str, study: StudyRow, labels: Iterable[NewLabel]) -> None:
    """A name that is already there, as a name or an alias, gains the new aliases and code."""
    owners = _owners(study.labels)
    for label in labels:
        before = len(owners)
        row = owners.get(label_key(label.name)) or _append(study, label.name)
        owners[label_key(label.name)] = row
        for alias in label.aliases:
            _add_alias(row, alias, owners)
        is_coded = label.code not in (None, row.code)
        if is_coded and row.code is not None:
            cause = f'The label "{row.name}" already has the code {row.code}.'
            raise Conflict("label_conflict", cause, "Leave the code out, or correct that label.")
        if is_coded:
            _set_code(study, row, label.code)
        if is_coded or len(owners) > before:
            _record(session, actor, study, row)


def correct(session: Session, actor: str, study: StudyRow, label_id: int, label: NewLabel) -> None:
    """A name with which a version answers stays as an alias, so that its reports still find the label."""
    if label_id >= len(study.labels):
        cause = f"The study {study.name} has no label with the id {label_id}."
        raise NotFound("label_not_found", cause, "Check it against the study's labels.")
    row = study.labels[label_id]
    owners = _owners(other for other in study.labels if other is not row)
    if label.name != row.name:
        require_one_name(label.name)
        _require_unused(label.name, owners, "Choose another name.")
        domains.note_renaming(session, study.name)
    row.name = label.name
    row.aliases = []
    owners[label_key(row.name)] = row
    for alias in label.aliases:
        _add_alias(row, alias, owners)
    answered = _names_in_versions(session, study, label_id) - {row.name, *row.aliases}
    row.aliases = [*row.aliases, *sorted(answered)]
    if label.code != row.code:
        _set_code(study, row, label.code)
    _record(session, actor, study, row)


def _names_in_versions(session: Session, study: StudyRow, label_id: int) -> set[str]:
    lists = [versions.manifest_of(version).study.labels for version in versions.kept(session, study)]
    return {labels[label_id].name for labels in lists if label_id < len(labels)}


def _owners(rows: Iterable[LabelRow]) -> Owners:
    return {label_key(name): row for row in rows for name in (row.name, *row.aliases)}


def _append(study: StudyRow, name: str) -> LabelRow:
    require_one_name(name)
    if len(study.labels) == MAX_LABELS:
        cause = f"The study {study.name} cannot have more than {MAX_LABELS} labels."
        raise Conflict("too_many_labels", cause, "Make finer names aliases of a label that it has.")
    row = LabelRow(id=len(study.labels), name=name, aliases=[])
    study.labels.append(row)
    return row


def _add_alias(row: LabelRow, alias: str, owners: Owners) -> None:
    if owners.get(label_key(alias)) is row:
        return
    _require_unused(alias, owners, "Leave that alias out.")
    if len(row.aliases) == MAX_ALIASES:
        cause = f'The label "{row.name}" cannot have more than {MAX_ALIASES} aliases.'
        raise Conflict("too_many_aliases", cause, "Let sites map their own names to it instead.")
    row.aliases = [*row.aliases, alias]
    owners[label_key(alias)] = row


def _require_unused(name: str, owners: Owners, remedy: str) -> None:
    owner = owners.get(label_key(name))
    if owner:
        raise Conflict("label_conflict", f'"{name}" already means the label "{owner.name}".', remedy)


def _set_code(study: StudyRow, row: LabelRow, code: str | None) -> None:
    if code:
        require_code(code)
        for other in study.labels:
            if other is not row and other.code and code_key(other.code) == code_key(code):
                cause = f'The label "{other.name}" has the code {other.code}, so reports could not tell the two apart.'
                raise Conflict("label_conflict", cause, "Give another code, or make this name an alias of that label.")
    row.code = code


def _record(session: Session, actor: str, study: StudyRow, row: LabelRow) -> None:
    audit.record(session, actor, "label.set", study.name, id=row.id, name=row.name, aliases=row.aliases, code=row.code)
