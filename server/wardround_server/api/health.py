"""For a supervisor or a load balancer."""

from sqlalchemy import select

from wardround_server.api.access import TheService, allow, guarded_router
from wardround_server.refusals import Unavailable

router = guarded_router("health")


@router.get("/healthz")
@allow()
async def is_alive() -> dict[str, str]:
    return {"status": "alive"}


@router.get("/readyz")
@allow()
def is_ready(service: TheService) -> dict[str, str]:
    """The database answers, and sites can connect."""
    with service.database.reading() as session:
        session.execute(select(1))
    if not service.is_ready():
        raise Unavailable(
            "not_ready",
            "The coordinator's Flower SuperLink has not started yet.",
            "Try again in a few seconds. If this lasts, read the coordinator's log.",
        )
    return {"status": "ready"}
