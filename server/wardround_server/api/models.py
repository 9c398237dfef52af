"""Model versions: reading, publishing, downloading and purging."""

from typing import Literal

from fastapi.responses import FileResponse
from pydantic import Field

from wardround.protocol.base import Frozen, Text
from wardround.protocol.views import Tombstone, VersionView
from wardround_server.api.access import (
    Actor,
    Caller,
    NameInPath,
    NumberInPath,
    TheCoordinator,
    allow,
    guarded_router,
)
from wardround_server.api.paging import Page
from wardround_server.refusals import Forbidden, Unavailable
from wardround_server.store import leftovers, publication, studies, versions
from wardround_server.store.tables import StudyRow, VersionRow

router = guarded_router("models")

# The other files of a version hold what single sites sent.
PublicFile = Literal["manifest.json", "model.safetensors"]


class Publication(Frozen):
    override_reason: Text | None = Field(default=None, description="Needed for a version that was rejected")


@router.get("/v1/studies/{study}/models")
@allow("admin", "coordinator", "clinician")
def list_versions(study: NameInPath, coordinator: TheCoordinator, page: Page) -> list[VersionView | Tombstone]:
    with coordinator.database.reading() as session:
        found = versions.page(session, row := studies.get(session, study), page.after, page.limit)
    page.link_next([version.version for version in found])
    return [listed(row, version) for version in found]


@router.get("/v1/studies/{study}/models/{version}")
@allow("admin", "coordinator", "clinician")
def show_version(study: NameInPath, version: NumberInPath, coordinator: TheCoordinator) -> VersionView:
    with coordinator.database.reading() as session:
        row = studies.get(session, study)
        return _view(row, versions.get(session, row, version))


@router.post("/v1/studies/{study}/models/{version}/publish")
@allow("admin", "coordinator")
def publish_version(
    study: NameInPath,
    version: NumberInPath,
    coordinator: TheCoordinator,
    actor: Actor,
    body: Publication | None = None,
) -> VersionView:
    """Predictions and later rounds use this version from now on. An older one makes this a rollback."""
    with coordinator.database.writing() as session:
        row = studies.get(session, study)
        publication.publish(session, actor, row, version, body.override_reason if body else None)
        view = _view(row, versions.get(session, row, version))
    leftovers.sweep(coordinator.database, coordinator.state.models)
    return view


@router.post("/v1/studies/{study}/models/{version}/purge")
@allow("admin", "coordinator")
def purge_version(study: NameInPath, version: NumberInPath, coordinator: TheCoordinator, actor: Actor) -> Tombstone:
    """Deletes the files and figures of a version that is not published, for good. Safe to repeat."""
    with coordinator.database.writing() as session:
        found = versions.find(session, row := studies.get(session, study), version)
        publication.purge(session, actor, row, found, "A coordinator asked for it.")
    leftovers.sweep(coordinator.database, coordinator.state.models)
    return _tombstone(found)


@router.get("/v1/studies/{study}/models/{version}/files/{name}", response_class=FileResponse)
@allow("admin", "coordinator", "clinician")
def download_file(
    study: NameInPath, version: NumberInPath, name: PublicFile, coordinator: TheCoordinator, caller: Caller
) -> FileResponse:
    """A folder with both files predicts offline. Clinicians get only the published version."""
    with coordinator.database.reading() as session:
        row = studies.get(session, study)
        versions.get(session, row, version)
    publication.require_not_leaving(row, version)
    if caller.role == "clinician" and version != row.published_version:
        cause = f"Version {version} is not the published one."
        raise Forbidden("version_unpublished", cause, "Download the published version, or ask a coordinator.")
    path = versions.folder_of(coordinator.state.models, row, version) / name
    if not path.is_file():
        cause = f"{name} of version {version} is missing from the coordinator's state folder."
        raise Unavailable("model_unavailable", cause, "Ask its operator to restore the file from a backup.")
    return FileResponse(path, filename=name)


def listed(study: StudyRow, row: VersionRow) -> VersionView | Tombstone:
    return _tombstone(row) if row.purged_at else _view(study, row)


def _view(study: StudyRow, row: VersionRow) -> VersionView:
    more = {"published": row.version == study.published_version, "traces": row.traces}
    return VersionView.model_validate((row.manifest or {}) | more)


def _tombstone(row: VersionRow) -> Tombstone:
    return Tombstone.model_validate(row, from_attributes=True)
