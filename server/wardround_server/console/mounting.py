"""Adds the console to the service."""

from pathlib import Path

from fastapi import FastAPI, Response
from fastapi.staticfiles import StaticFiles
from starlette.types import Scope

from wardround_server.console import admin, card, clinician, coordinator, pulse, sign_in, sign_on
from wardround_server.console.pages import STATIC, failure_in_console
from wardround_server.service import Coordinator, Service


def add_console(app: FastAPI, service: Service) -> None:
    app.state.failure_in_console = failure_in_console
    for router in sign_in.router, pulse.router, clinician.router, admin.router, card.pages, card.downloads:
        app.include_router(router)
    if isinstance(service, Coordinator):
        app.include_router(coordinator.router)
    if app.state.provider:
        app.include_router(sign_on.router)
    app.mount("/console/static", _FreshFiles(STATIC))


class _FreshFiles(StaticFiles):
    """A browser would otherwise run an earlier release's script on this one's pages."""

    def __init__(self, folder: Path) -> None:
        super().__init__(directory=folder)

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update({"Cache-Control": "no-cache", "X-Content-Type-Options": "nosniff"})
        return response
