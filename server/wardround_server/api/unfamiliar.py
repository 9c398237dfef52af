"""How many of a study's inputs were unfamiliar, day by day."""

import datetime
from typing import Annotated

from fastapi import Query

from wardround.protocol.views import DailyCounts
from wardround_server.api.access import NameInPath, TheService, allow, guarded_router
from wardround_server.store import answers
from wardround_server.store.tables import now

router = guarded_router("predictions")

Days = Annotated[int, Query(ge=1, le=3660, description="How far back, today included")]


@router.get("/v1/studies/{study}/unfamiliar")
@allow("admin", "coordinator", "clinician")
def count_unfamiliar(study: NameInPath, service: TheService, days: Days = 90) -> list[DailyCounts]:
    """One entry for each day and version with a prediction, oldest first. Other processes' counts lag by 10 s."""
    service.study(study)
    service.tally.flush()
    with service.database.reading() as session:
        rows = answers.since(session, study, now().date() - datetime.timedelta(days=days - 1))
        return [DailyCounts.model_validate(row, from_attributes=True) for row in rows]
