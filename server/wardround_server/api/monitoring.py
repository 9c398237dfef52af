"""Health checks and Prometheus metrics, for a supervisor, a load balancer, and a site that looks for what is wrong.

A metric's labels come from fixed lists: none holds a study, a site, a class or a caller's text.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from http import HTTPMethod
from typing import get_args

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import func, select
from sqlalchemy.exc import SQLAlchemyError
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from wardround.protocol.views import Alive, RoundState
from wardround_server.api.access import TheService, allow, guarded_router
from wardround_server.refusals import Unavailable
from wardround_server.service import Coordinator, Service
from wardround_server.store.tables import RoundRow

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)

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


@router.get("/metrics", include_in_schema=False)
@allow(work=None)
def show_metrics(request: Request) -> Response:
    return Response(generate_latest(request.app.state.metrics.registry), media_type=CONTENT_TYPE_LATEST)


class Metrics:
    def __init__(self, service: Service, certificate_expiry: Mapping[str, datetime]) -> None:
        disable_created_metrics()
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("wardround_requests", "Answers", ["method", "route", "status"], registry=registry)
        self.seconds = Histogram(
            "wardround_request_seconds", "Time to answer", ["route"], buckets=_SECONDS, registry=registry
        )
        self.predicting = Gauge("wardround_predictions_in_progress", "Uploading or computing", registry=registry)
        ProcessCollector(registry=registry)
        registry.register(_Condition(service, certificate_expiry))


class Measuring:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = time.monotonic()
        status = 500

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = int(message.get("status", status))
            await send(message)

        try:
            return await self._app(scope, receive, noting_status)
        finally:
            route = getattr(scope.get("route"), "path", "other")
            method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
            self._metrics.requests.labels(method, route, status).inc()
            self._metrics.seconds.labels(route).observe(time.monotonic() - started)


class _Condition(Collector):
    """Looked up at each scrape."""

    def __init__(self, service: Service, certificate_expiry: Mapping[str, datetime]) -> None:
        self._service, self._expiry = service, certificate_expiry

    def collect(self) -> Iterator[GaugeMetricFamily]:
        expiry = {kind: at.timestamp() for kind, at in self._expiry.items()}
        yield _gauges("certificate_expiry_timestamp_seconds", "When the certificate in use expires", "kind", expiry)
        yield GaugeMetricFamily("wardround_free_disk_bytes", "Room for the state folder", self._service.free_bytes())
        coordinator = self._service
        if isinstance(coordinator, Coordinator):
            yield GaugeMetricFamily("wardround_sequencer", "This process runs the rounds", coordinator.is_sequencer)
            yield GaugeMetricFamily("wardround_superlink_up", "Its SuperLink is up", coordinator.link.is_ready())
            # The other figures matter most when the database is down.
            with suppress(SQLAlchemyError):
                yield from _federation(coordinator)


def _federation(coordinator: Coordinator) -> Iterator[GaugeMetricFamily]:
    with coordinator.database.reading() as session:
        found = session.execute(select(RoundRow.state, func.count()).group_by(RoundRow.state)).all()
    counts = dict.fromkeys(get_args(RoundState), 0) | dict(found)
    yield _gauges("rounds", "Rounds of all studies", "state", counts)
    enrolled, online = coordinator.enrolled_nodes(), coordinator.link.online_nodes()
    sites = {"online": len(enrolled & online), "offline": len(enrolled - online)}
    yield _gauges("sites", "Sites that may connect", "state", sites)


def _gauges(name: str, meaning: str, label: str, values: Mapping[str, float]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"wardround_{name}", meaning, labels=[label])
    for value, number in values.items():
        family.add_metric([value], number)
    return family
