"""Puts the routes together."""

from importlib.metadata import version

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline

from wardround_server.api import audit, health, models, predictions, rounds, sites, studies, tokens
from wardround_server.api.problems import answer_failures_as_problems
from wardround_server.service import Coordinator, Service


def create_app(service: Service) -> FastAPI:
    app = FastAPIOffline(
        title="wardround",
        version=version("wardround"),
        description="Research software; no medical device.",
        redoc_url=None,
        # Swagger UI would otherwise show a badge that it fetches from swagger.io.
        swagger_ui_parameters={"validatorUrl": None},
    )
    app.state.service = service
    app.state.workload = predictions.Workload()
    answer_failures_as_problems(app)
    routers = [predictions.router, studies.reading]
    if isinstance(service, Coordinator):
        routers += [studies.changing, sites.router, rounds.router, models.router]
    for router in (*routers, tokens.router, audit.router, health.router):
        app.include_router(router)
    return app
