"""Studies and their labels."""

from pydantic import Field, StrictBool

from wardround.protocol.base import Frozen
from wardround.protocol.labels import MAX_LABELS, Label, NewLabel
from wardround.protocol.study import Study, require_no_slip
from wardround.protocol.views import StudyView
from wardround_server.api.access import (
    Actor,
    Caller,
    NameInPath,
    NumberInPath,
    TheCoordinator,
    TheService,
    allow,
    guarded_router,
)
from wardround_server.service import view_of
from wardround_server.store import labels, studies

reading = guarded_router("studies")
changing = guarded_router("studies")


class Archiving(Frozen):
    archived: StrictBool


class NewLabels(Frozen):
    labels: tuple[NewLabel, ...] = Field(max_length=MAX_LABELS)


@reading.get("/v1/studies")
@allow("admin", "coordinator", "clinician", any_study=True)
def list_studies(service: TheService, caller: Caller, archived: bool = False) -> list[StudyView]:
    """With `archived`, those too."""
    return [study for study in service.studies() if caller.sees(study.name) and (archived or not study.archived)]


@reading.get("/v1/studies/{study}")
@allow("admin", "coordinator", "clinician", "site")
def show_study(study: NameInPath, service: TheService) -> StudyView:
    return service.study(study)[0]


@reading.get("/v1/studies/{study}/labels")
@allow("admin", "coordinator", "clinician", "site")
def list_labels(study: NameInPath, service: TheService) -> tuple[Label, ...]:
    return service.study(study)[0].labels


@changing.post("/v1/studies", status_code=201)
@allow("admin", "coordinator")
def create_study(settings: Study, coordinator: TheCoordinator, actor: Actor) -> StudyView:
    """Pins the backbone by its hash, downloading it first if need be. One that cannot be used is refused."""
    require_no_slip(settings)
    from wardround_server.computing import pin_backbone

    settings, backbone_sha256 = pin_backbone(settings)
    with coordinator.database.writing() as session:
        return view_of(studies.create(session, actor, settings, backbone_sha256))


@changing.put("/v1/studies/{study}/archive")
@allow("admin", "coordinator")
def archive_study(study: NameInPath, body: Archiving, coordinator: TheCoordinator, actor: Actor) -> StudyView:
    """An archived study is left out of lists, and takes no offers and no arrivals. Nothing is deleted."""
    with coordinator.database.writing() as session:
        row = studies.get(session, study)
        studies.set_archived(session, actor, row, body.archived)
        return view_of(row)


@changing.post("/v1/studies/{study}/labels")
@allow("admin", "coordinator")
def add_labels(study: NameInPath, body: NewLabels, coordinator: TheCoordinator, actor: Actor) -> tuple[Label, ...]:
    """A name that is already there gains the new aliases and code. Answers the whole list."""
    with coordinator.database.writing() as session:
        row = studies.get(session, study)
        labels.add(session, actor, row, body.labels)
        return studies.state_of(row).labels


@changing.put("/v1/studies/{study}/labels/{label_id}")
@allow("admin", "coordinator")
def correct_label(
    study: NameInPath, label_id: NumberInPath, body: NewLabel, coordinator: TheCoordinator, actor: Actor
) -> tuple[Label, ...]:
    """Replaces the label's name, aliases and code. A new name needs every site's approval again."""
    with coordinator.database.writing() as session:
        row = studies.get(session, study)
        labels.correct(session, actor, row, label_id, body)
        return studies.state_of(row).labels
