"""Puts the routes together."""

from collections.abc import Mapping
from datetime import datetime
from importlib.metadata import version
from typing import TYPE_CHECKING

import anyio
from fastapi import FastAPI
from fastapi_offline import FastAPIOffline

from wardround_server.api import (
    admin,
    backbones,
    domains,
    models,
    monitoring,
    predictions,
    pruning,
    rounds,
    sites,
    studies,
)
from wardround_server.api.access import LOOKUP_THREADS
from wardround_server.api.examples import add_examples
from wardround_server.api.limits import RateLimits
from wardround_server.api.load import Places
from wardround_server.api.problems import answer_failures_as_problems
from wardround_server.console.mounting import add_console
from wardround_server.service import Coordinator, Service
from wardround_server.state import DEFAULT_RATE_PER_S

if TYPE_CHECKING:
    from wardround_server.sign_on.provider import Provider


def create_app(
    service: Service,
    rate_per_s: int = DEFAULT_RATE_PER_S,
    certificate_expiry: Mapping[str, datetime] | None = None,
    provider: "Provider | None" = None,
) -> FastAPI:
    app = FastAPIOffline(
        title="wardround",
        version=version("wardround"),
        description="Research software; no medical device.",
        redoc_url=None,
        # Swagger UI would otherwise show a badge that it fetches from swagger.io.
        swagger_ui_parameters={"validatorUrl": None},
    )
    app.state.service = service
    app.state.places = Places()
    app.state.lookups = anyio.CapacityLimiter(LOOKUP_THREADS)
    app.state.provider = provider
    app.state.provider_calls = anyio.CapacityLimiter(LOOKUP_THREADS)
    app.state.workload = workload = predictions.Workload(service.uploads)
    app.state.metrics = measured = monitoring.Metrics(service, certificate_expiry or {})
    measured.predicting.set_function(lambda: len(workload.uploads))
    app.add_middleware(RateLimits, rate_per_s)
    app.add_middleware(monitoring.Measuring, measured)
    answer_failures_as_problems(app)
    routers = [predictions.router, studies.reading]
    if isinstance(service, Coordinator):
        routers += [studies.changing, backbones.router, sites.router, domains.router, rounds.router, models.router]
        routers += [pruning.router]
    for router in (*routers, admin.router, monitoring.router):
        app.include_router(router)
    add_console(app, service)
    add_examples(app)
    return app
