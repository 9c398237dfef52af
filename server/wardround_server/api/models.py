"""Model versions: reading, publishing, downloading and purging."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import IO, Literal

from fastapi.responses import StreamingResponse
from pydantic import Field
from sqlalchemy.orm import Session

from wardround.evaluation.pooling import evaluation_of
from wardround.protocol.base import Frozen, Text
from wardround.protocol.evaluations import DomainEvaluation, EvaluationView
from wardround.protocol.views import Score, Tombstone, VersionView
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
from wardround_server.service import Coordinator
from wardround_server.store import evaluations, leftovers, publication, studies, versions
from wardround_server.store.tables import StudyRow, VersionRow

router = guarded_router("models")

# The other files of a version hold what single sites sent.
PublicFile = Literal["manifest.json", "model.safetensors"]
_MEDIA_TYPES = {"manifest.json": "application/json", "model.safetensors": "application/octet-stream"}
_CHUNK_BYTES = 1 << 20


class Publication(Frozen):
    override_reason: Text | None = Field(default=None, description="Needed for a version that was rejected")


@router.get("/v1/studies/{study}/models")
@allow("admin", "coordinator", "clinician")
def list_versions(study: NameInPath, coordinator: TheCoordinator, page: Page) -> list[VersionView | Tombstone]:
    with coordinator.database.snapshot() as session:
        row = studies.get(session, study)
        found = listed(session, row, versions.page(session, row, page.after, page.limit))
    page.link_next([version.version for version in found])
    return found


@router.get("/v1/studies/{study}/models/{version}")
@allow("admin", "coordinator", "clinician")
def show_version(study: NameInPath, version: NumberInPath, coordinator: TheCoordinator) -> VersionView:
    with coordinator.database.snapshot() as session:
        row = studies.get(session, study)
        return _view(row, versions.get(session, row, version), versions.superseded(session, row))


@router.get("/v1/studies/{study}/models/{version}/evaluation")
@allow("admin", "coordinator", "clinician")
def show_evaluation(study: NameInPath, version: NumberInPath, coordinator: TheCoordinator) -> EvaluationView:
    """ROC curves, AUCs, operating points and subgroups. Empty until a round has evaluated the version."""
    return evaluation_of(*evaluated(coordinator, study, version))


def evaluated(coordinator: Coordinator, study: str, version: int) -> tuple[VersionView, list[DomainEvaluation]]:
    with coordinator.database.snapshot() as session:
        row = studies.get(session, study)
        found = versions.get(session, row, version)
        return _view(row, found, versions.superseded(session, row)), evaluations.of(found)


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
        view = _view(row, versions.get(session, row, version), versions.superseded(session, row))
    leftovers.delete_purged(coordinator.database, coordinator.state.models)
    return view


@router.post("/v1/studies/{study}/models/{version}/purge")
@allow("admin", "coordinator")
def purge_version(study: NameInPath, version: NumberInPath, coordinator: TheCoordinator, actor: Actor) -> Tombstone:
    """Deletes a version that is not published, for good. Only its scores stay. Safe to repeat."""
    with coordinator.database.writing() as session:
        row = studies.get(session, study)
        found = versions.find(session, row, version)
        publication.purge_on_request(session, actor, row, found)
    leftovers.delete_purged(coordinator.database, coordinator.state.models)
    return _tombstone(found)


@router.get("/v1/studies/{study}/models/{version}/files/{name}", response_class=StreamingResponse)
@allow("admin", "coordinator", "clinician", "site")
def download_file(
    study: NameInPath, version: NumberInPath, name: PublicFile, coordinator: TheCoordinator, caller: Caller
) -> StreamingResponse:
    """A folder with both files predicts offline. Clinicians get only the published version.

    So does a site, if it has taught that version.
    """
    with coordinator.database.snapshot() as session:
        row = studies.get(session, study)
        found = versions.get(session, row, version)
        if caller.role == "site":
            versions.require_taught_by(found, caller.name)
        publication.require_not_leaving(row, version)
        if caller.role in ("clinician", "site") and version != row.published_version:
            cause = f"Version {version} is not the published one."
            raise Forbidden("version_unpublished", cause, "Download the published version, or ask a coordinator.")
        publication.require_not_superseded(session, row, version)
    try:
        # Once it is open, a purge cannot cut the answer short.
        file = (versions.folder_of(coordinator.state.models, row, version) / name).open("rb")
    except OSError:
        # A purge may have come first, and is then the better explanation.
        show_version(study, version, coordinator)
        cause = f"{name} of version {version} is missing from the coordinator's state folder."
        raise Unavailable("model_unavailable", cause, "Ask its operator to restore the file from a backup.") from None
    size = os.fstat(file.fileno()).st_size
    headers = {"Content-Length": str(size), "Content-Disposition": f'attachment; filename="{name}"'}
    return StreamingResponse(_chunks(file), headers=headers, media_type=_MEDIA_TYPES[name])


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        yield from iter(partial(file.read, _CHUNK_BYTES), b"")


def listed(session: Session, study: StudyRow, rows: Sequence[VersionRow]) -> list[VersionView | Tombstone]:
    superseded = versions.superseded(session, study)
    return [_tombstone(row) if row.purged_at else _view(study, row, superseded) for row in rows]


def _view(study: StudyRow, row: VersionRow, superseded: Mapping[int, list[str]]) -> VersionView:
    more = {
        "published": row.version == study.published_version,
        "traces": row.traces,
        "superseded": superseded.get(row.version, []),
    }
    view = VersionView.model_validate((row.manifest or {}) | more)
    score = Score.pooled(map(Score.of, view.domains))
    return view.model_copy(update={"accuracy": score.rate if score else None})


def _tombstone(row: VersionRow) -> Tombstone:
    return Tombstone.model_validate(row, from_attributes=True)
