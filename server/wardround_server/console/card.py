"""A version's model card: a page of the console, and the report, which is one file that needs nothing else."""

import base64
import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any, cast

from fastapi import Response
from fastapi.responses import HTMLResponse
from markupsafe import Markup

from wardround.errors import WardroundError
from wardround.protocol.evaluations import DomainEvaluation
from wardround.protocol.labels import Label
from wardround.protocol.results import Manifest
from wardround.protocol.study import MIN_PATIENTS_PER_CLASS
from wardround_server.api import models, studies
from wardround_server.api.access import NameInPath, NumberInPath, TheService, allow_like, guarded_router
from wardround_server.api.domains import list_domains
from wardround_server.console.figures import Results
from wardround_server.console.pages import HEADERS, STATIC, Viewer, page_router, templates
from wardround_server.console.report import Report
from wardround_server.service import Coordinator, OneModel, Service
from wardround_server.store import studies as stored_studies
from wardround_server.store import versions

_PARTS = ("Query, key and value", "Projection")
_MIN_PATIENTS_IN_FORMAT_1 = 5

log = logging.getLogger(__name__)
pages = page_router()
downloads = guarded_router("models")


@pages.get("/console/studies/{study}/versions/{version}")
@allow_like(models.show_version)
def show_card(study: NameInPath, version: NumberInPath, viewer: Viewer, service: TheService) -> Response:
    contents = _contents(service, study, version)
    ranks, validators = None, []
    if viewer.manages(study):
        coordinator = cast(Coordinator, service)
        ranks = read_ranks(coordinator, study, version)
        validators = [domain.id for domain in list_domains(study, coordinator) if domain.validates]
    found = studies.show_study(study, service)
    return viewer.page("card.html", study=found, ranks=ranks, validators=validators, **contents)


@downloads.get("/v1/studies/{study}/models/{version}/card", response_class=HTMLResponse)
@allow_like(models.show_version)
def download_card(study: NameInPath, version: NumberInPath, service: TheService) -> HTMLResponse:
    """The version's report, as one HTML file: patients, method, results, privacy, limits and reporting checklists."""
    style = (STATIC / "console.css").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'"
    contents = _contents(service, study, version)
    text = templates.get_template("report.html").render(style=Markup(style), policy=policy, **contents)
    disposition = f'attachment; filename="{study}-version-{version}-report.html"'
    return HTMLResponse(text, headers=HEADERS | {"Content-Security-Policy": policy, "Content-Disposition": disposition})


def _contents(service: Service, study: str, version: int) -> dict[str, Any]:
    if isinstance(service, OneModel):
        return contents_of(service.manifest(study, version))
    view, evaluations = models.evaluated(cast(Coordinator, service), study, version)
    return contents_of(view, view.traces, evaluations, studies.list_labels(study, service))


def contents_of(
    manifest: Manifest,
    traces: Sequence[str] = (),
    evaluations: Sequence[DomainEvaluation] = (),
    labels: Sequence[Label] = (),
) -> dict[str, Any]:
    min_patients = _MIN_PATIENTS_IN_FORMAT_1 if manifest.format == 1 else MIN_PATIENTS_PER_CLASS
    return {
        "model": manifest,
        "results": Results(manifest),
        "report": Report(manifest, evaluations, labels or manifest.study.labels),
        "traces": traces,
        "min_patients": min_patients,
        "release": metadata.version("wardround"),
    }


@dataclass(frozen=True)
class Ranks:
    """The rank that one domain's adapter chose in each layer. `by_part` gives each part's rank in each block."""

    domain: str
    by_part: dict[str, list[int]]
    max_rank: int
    merged: bool


def read_ranks(coordinator: Coordinator, study: str, version: int) -> list[Ranks] | str:
    """Or the reason why there are none. The rest of the card is worth showing all the same."""
    from wardround_server.computing import read_contributions

    with coordinator.database.reading() as session:
        folder = versions.folder_of(coordinator.state.models, stored_studies.get(session, study), version)
    try:
        contributions = read_contributions(folder)
    except (OSError, WardroundError) as error:
        log.error("Cannot read the contributions in %s: %s", folder, error)
        return "The version's contributions are missing or damaged. Ask the operator to restore them from a backup."
    ranks = [
        Ranks(
            domain=each.domain.id,
            by_part=dict(zip(_PARTS, each.factors.mask.sum(axis=-1).T.astype(int).tolist(), strict=True)),
            max_rank=each.factors.mask.shape[-1],
            merged=each.merged,
        )
        for each in contributions
        if each.factors
    ]
    return ranks or "No domain of this version sent an adapter with ranks."
