"""For a supervisor, a load balancer, and a site that looks for what is wrong."""

from sqlalchemy import select

from wardround.protocol.views import Alive
from wardround_server.api.access import TheService, allow, guarded_router
from wardround_server.refusals import Unavailable

router = guarded_router("health")


@router.get("/healthz")
@allow()
async def is_alive() -> Alive:
    return Alive()


@router.get("/readyz")
@allow()
def is_ready(service: TheService) -> dict[str, str]:
    """This process has started, and its database answers."""
    with service.database.reading() as session:
        session.execute(select(1))
    if awaited := service.still_starting():
        remedy = "Try again in a few seconds. If this lasts, read the coordinator's log."
        raise Unavailable("not_ready", f"The coordinator is still waiting for {awaited}.", remedy)
    return {"status": "ready"}
