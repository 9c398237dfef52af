"""For a supervisor, a load balancer, and a site that looks for what is wrong."""

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from sqlalchemy import select

from wardround.protocol.views import Alive
from wardround_server.api.access import TheService, allow, guarded_router
from wardround_server.refusals import Unavailable
from wardround_server.service import Service

router = guarded_router("health")


@router.get("/healthz")
@allow(work=None)
async def is_alive() -> Alive:
    return Alive()


@router.get("/readyz")
@allow(work=None)
async def is_ready(request: Request, service: TheService) -> dict[str, str]:
    """This process has started, its database answers, and it has room for a caller with a token."""
    request.app.state.places.require_room_for_a_token()
    await run_in_threadpool(_require_started, service)
    return {"status": "ready"}


def _require_started(service: Service) -> None:
    with service.database.reading() as session:
        session.execute(select(1))
    awaited = service.still_starting()
    if awaited:
        remedy = "Try again in a few seconds. If this lasts, read the coordinator's log."
        raise Unavailable("not_ready", f"The coordinator is still waiting for {awaited}.", remedy)
