"""The pages that `serve --model` has too."""

from fastapi import Response
from fastapi.responses import RedirectResponse

from wardround_server.api import predictions, studies
from wardround_server.api.access import Caller, NameInPath, TheService, allow_like
from wardround_server.console.pages import Viewer, page_router
from wardround_server.console.timeline import Timeline
from wardround_server.store.tables import now

router = page_router()


@router.get("/")
@allow_like(studies.list_studies)
def home(viewer: Viewer, service: TheService, caller: Caller) -> Response:
    found = studies.list_studies(service, caller)
    if len(found) == 1 and viewer.classifies(name := found[0].name) and not viewer.manages(name):
        return RedirectResponse(f"/console/studies/{name}/classify", 303)
    return viewer.page("studies.html", studies=found)


@router.get("/console/studies/{study}/classify")
@allow_like(predictions.predict)
def classify(study: NameInPath, viewer: Viewer, service: TheService) -> Response:
    return viewer.page("classify.html", study=studies.show_study(study, service))


@router.get("/console/studies/{study}/unfamiliar")
@allow_like(predictions.count_unfamiliar)
def unfamiliar_inputs(study: NameInPath, viewer: Viewer, service: TheService, days: predictions.Days = 30) -> Response:
    timeline = Timeline(predictions.count_unfamiliar(study, service, days), now().date(), days)
    return viewer.page("unfamiliar.html", study=studies.show_study(study, service), timeline=timeline)
