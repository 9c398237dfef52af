"""A study's backbone, so that sites and offline machines need no address but the coordinator's."""

import logging
from pathlib import Path

from fastapi.responses import FileResponse

from wardround.errors import WardroundError
from wardround.protocol.study import NO_BACKBONE
from wardround.protocol.views import BackboneFile
from wardround_server.api.access import NameInPath, TheService, allow, guarded_router
from wardround_server.refusals import NotFound, Unavailable
from wardround_server.service import Service

router = guarded_router("studies")

log = logging.getLogger(__name__)


@router.get("/v1/studies/{study}/backbone", response_model=list[BackboneFile])
@allow("admin", "coordinator", "clinician", "site")
def list_backbone_files(study: NameInPath, service: TheService) -> list[str]:
    """The files that the study's `backbone_sha256` pins. A DRDN study has none."""
    return list(_files_by_name(service, study))


@router.get("/v1/studies/{study}/backbone/{file}", response_class=FileResponse)
@allow("admin", "coordinator", "clinician", "site")
def download_backbone_file(study: NameInPath, file: BackboneFile, service: TheService) -> FileResponse:
    files = _files_by_name(service, study)
    if file not in files:
        cause = f"The study {study} has no backbone with a file {file}."
        raise NotFound("file_not_found", cause, f"GET /v1/studies/{study}/backbone lists its files.")
    return FileResponse(files[file], filename=file)


def _files_by_name(service: Service, study: str) -> dict[str, Path]:
    view, _ = service.study(study)
    if view.settings.backbone == NO_BACKBONE:
        return {}
    from wardround_server.computing import files_in, pinned_folder

    try:
        folder = pinned_folder(view.settings.backbone, view.backbone_sha256)
    except WardroundError as error:
        # Its words name folders on this machine, which are for the operator alone.
        log.error("The backbone of %s cannot be served. %s", study, error)
        cause = f"The coordinator no longer has the backbone of {study}."
        raise Unavailable("backbone_missing", cause, "Ask its operator, whose log says how to put it back.") from None
    return {file.name: file for file in files_in(folder)}
