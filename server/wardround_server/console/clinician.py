"""The pages that `serve --model` has too."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta

from fastapi import Response
from fastapi.responses import RedirectResponse

from wardround.protocol.views import DailyCounts
from wardround_server.api import predictions, studies
from wardround_server.api.access import Caller, NameInPath, TheService, allow_like
from wardround_server.console.pages import Viewer, page_router
from wardround_server.store.tables import now

_TOPS = (0.1, 0.2, 0.5, 1.0)
router = page_router()


@router.get("/")
@allow_like(studies.list_studies)
def home(viewer: Viewer, service: TheService, caller: Caller) -> Response:
    every = studies.list_studies(service, caller, archived=True)
    found = [study for study in every if not study.archived]
    if len(found) == 1 and viewer.classifies(found[0].name) and not viewer.manages(found[0].name):
        return RedirectResponse(f"/console/studies/{found[0].name}/classify", 303)
    archived = [study for study in every if study.archived and viewer.manages(study.name)]
    return viewer.page("studies.html", studies=found, archived=archived)


@router.get("/console/studies/{study}/classify")
@allow_like(predictions.predict)
def classify(study: NameInPath, viewer: Viewer, service: TheService) -> Response:
    # The reader takes a while to import, and the service must listen at once.
    from wardround_server.console.case_rules import case_rules

    view = studies.show_study(study, service)
    return viewer.page("classify.html", study=view, rules=case_rules(view.settings.kind))


@router.get("/console/studies/{study}/unfamiliar")
@allow_like(predictions.count_unfamiliar)
def unfamiliar_inputs(study: NameInPath, viewer: Viewer, service: TheService, days: predictions.Days = 30) -> Response:
    timeline = Timeline(predictions.count_unfamiliar(study, service, days), now().date(), days)
    return viewer.page("unfamiliar.html", study=studies.show_study(study, service), timeline=timeline)


@dataclass(frozen=True)
class Bar:
    day: date
    left: float
    predictions: int
    unfamiliar: int

    @property
    def share(self) -> float:
        return self.unfamiliar / self.predictions


class Timeline:
    """Lays out the share of unfamiliar inputs over time. Places are shares of the picture's width and height."""

    def __init__(self, counts: Sequence[DailyCounts], last_day: date, days: int) -> None:
        self.counts, self.days = counts, days
        self.first_day, self.last_day = last_day - timedelta(days=days - 1), last_day
        by_day = defaultdict(list)
        for each in counts:
            by_day[each.day].append(each)
        self.bars = [self._bar(day, versions) for day, versions in by_day.items()]
        self.top = next(top for top in _TOPS if all(bar.share <= top for bar in self.bars))

    def _bar(self, day: date, versions: Sequence[DailyCounts]) -> Bar:
        return Bar(
            day=day,
            left=(day - self.first_day).days / self.days,
            predictions=sum(each.predictions for each in versions),
            unfamiliar=sum(each.unfamiliar for each in versions),
        )
