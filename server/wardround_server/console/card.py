"""A version's model card, as a page and as one file that needs nothing else."""

import base64
import hashlib
from typing import Any, cast

from fastapi import Response
from fastapi.responses import HTMLResponse
from markupsafe import Markup

from wardround.protocol.study import MIN_PATIENTS_PER_CLASS
from wardround_server.api import models, studies
from wardround_server.api.access import NameInPath, NumberInPath, TheService, allow_like, guarded_router
from wardround_server.console.figures import Results
from wardround_server.console.pages import HEADERS, STATIC, Viewer, page_router, templates
from wardround_server.console.ranks import read_ranks
from wardround_server.service import Coordinator, OneModel, Service

pages = page_router()
downloads = guarded_router("models")


@pages.get("/console/studies/{study}/versions/{version}")
@allow_like(models.show_version)
def show_card(study: NameInPath, version: NumberInPath, viewer: Viewer, service: TheService) -> Response:
    contents = _contents(service, study, version)
    ranks = read_ranks(cast(Coordinator, service), study, version) if viewer.manages(study) else None
    return viewer.page("card.html", study=studies.show_study(study, service), ranks=ranks, **contents)


@downloads.get("/v1/studies/{study}/models/{version}/card", response_class=HTMLResponse)
@allow_like(models.show_version)
def download_card(study: NameInPath, version: NumberInPath, service: TheService) -> HTMLResponse:
    """The model card as one HTML file: labels, sites, preprocessing, results, privacy settings and limits."""
    style = (STATIC / "console.css").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'"
    contents = _contents(service, study, version)
    text = templates.get_template("card_file.html").render(style=Markup(style), policy=policy, **contents)
    disposition = f'attachment; filename="{study}-version-{version}-model-card.html"'
    return HTMLResponse(text, headers=HEADERS | {"Content-Security-Policy": policy, "Content-Disposition": disposition})


def _contents(service: Service, study: str, version: int) -> dict[str, Any]:
    if isinstance(service, OneModel):
        manifest, traces = service.manifest(study, version), []
    else:
        manifest = view = models.show_version(study, version, cast(Coordinator, service))
        traces = view.traces
    return {"model": manifest, "results": Results(manifest), "traces": traces, "min_patients": MIN_PATIENTS_PER_CLASS}
