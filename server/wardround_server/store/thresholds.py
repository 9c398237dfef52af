"""What a study's thresholds aim at. Each version hands its aims on to the next, and a round of its own changes them."""

from sqlalchemy.orm import Session

from wardround.errors import InputError
from wardround.protocol.labels import label_key
from wardround.protocol.results import Aims, Manifest
from wardround.protocol.views import NewAims
from wardround_server.refusals import Conflict
from wardround_server.store import rounds, studies, versions
from wardround_server.store.tables import RoundRow, StudyRow


def enqueue(session: Session, actor: str, study: StudyRow, new: NewAims) -> RoundRow:
    manifest = _to_copy(session, study)
    _changed(study, manifest, new)
    ids = [result.domain.id for result in manifest.domains if not result.epsilon]
    return rounds.enqueue(session, actor, study, "thresholds", ids, request=new.model_dump(mode="json"))


def aims_for(session: Session, study: StudyRow, round_: RoundRow) -> Aims:
    if round_.kind == "thresholds":
        return _changed(study, _to_copy(session, study), NewAims.model_validate(round_.request))
    if study.base_version is None:
        return Aims()
    return versions.manifest_of(versions.get(session, study, study.base_version)).trust.aims


def _to_copy(session: Session, study: StudyRow) -> Manifest:
    if study.published_version is None or study.leaving:
        cause = f"The study {study.name} has no published model to fit thresholds for, or a domain is leaving it."
        raise Conflict("no_published_model", cause, "Try again when a round has succeeded.")
    manifest = versions.manifest_of(versions.get(session, study, study.published_version))
    if manifest.format == 1:
        cause = f"Version {manifest.version} was made by wardround 0.1.0, and cannot take thresholds."
        raise Conflict("version_outdated", cause, "Start a round, or a rebuild, and then try again.")
    return manifest


def _changed(study: StudyRow, manifest: Manifest, new: NewAims) -> Aims:
    aims, labels = manifest.trust.aims, studies.state_of(study).labels
    known = {*aims.sensitivities, *(support.label_id for support in manifest.trust.support)}
    ids = {key: label for label in known for key in labels[label].keys}
    sensitivities: dict[int, float | None] = dict(aims.sensitivities)
    for name, sensitivity in new.sensitivities.items():
        if label_key(name) not in ids:
            names = ", ".join(labels[label].name for label in sorted(known))
            cause = f'Version {manifest.version} has not learnt a class "{name}".'
            raise InputError("label_unknown", cause, f"Name one of: {names}.")
        sensitivities[ids[label_key(name)]] = sensitivity
    return Aims(
        sensitivities={label: each for label, each in sensitivities.items() if each is not None},
        sets_by_class=aims.sets_by_class if new.sets_by_class is None else new.sets_by_class,
    )
