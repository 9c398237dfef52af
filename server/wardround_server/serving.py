"""Runs the service on one TLS port until a signal stops it."""

import asyncio
import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import uvicorn
from fastapi import FastAPI

from wardround.errors import InputError, WardroundError
from wardround.files import write_whole
from wardround_server.address import Origin, listen, local_origin
from wardround_server.api.app import create_app
from wardround_server.certificates import ensure_certificate
from wardround_server.flower.gateway import fleet_router
from wardround_server.flower.link import Link
from wardround_server.service import Coordinator, OneModel, Service
from wardround_server.state import StateFolder, read_line

_RENEWAL_CHECK_S = 24 * 3600
_GRACE_S = 2

log = logging.getLogger(__name__)


def run_service(
    state: StateFolder, host: str | None, port: int | None, public_url: str | None, model: Path | None
) -> None:
    public_url = public_url or read_line(state.public_url_file)
    public = Origin.parse(public_url) if public_url else None
    with _owning(state), listen(host, port, public) as listener:
        local = local_origin(listener)
        url = (public or local).url
        service = OneModel(state, model) if model else Coordinator(state, Link(state.root), url)
        server = _Server(_config(_app(service), state, {local.host, (public or local).host}), service)
        write_whole(state.local_url_file, f"{local.url}\n".encode())
        if public:
            write_whole(state.public_url_file, f"{public.url}\n".encode())
        _stop_on_signals(server)
        with service.running():
            _announce(url, listener, state)
            server.run([listener])
    log.info("Stopped.")


@contextmanager
def _owning(state: StateFolder) -> Iterator[None]:
    # A folder that exists may hold other things, so its mode stays and each new file is private instead.
    os.umask(0o077)
    lock = filelock.FileLock(state.root / "serve.lock", timeout=0, mode=0o600)
    try:
        state.root.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise WardroundError(
            "state_in_use",
            f"Another `wardround serve` is using {state.root}.",
            "Stop it, or give this one its own folder with --state.",
        ) from None
    except OSError as error:
        cause = f"Cannot keep the state in {state.root}: {error.strerror}."
        raise InputError("state_unusable", cause, "Name a folder of your own with --state.") from None
    try:
        yield
    finally:
        lock.release()


def _app(service: Service) -> FastAPI:
    app = create_app(service)
    if isinstance(service, Coordinator):
        app.include_router(fleet_router(service.link))
    return app


def _config(app: FastAPI, state: StateFolder, hosts: set[str]) -> uvicorn.Config:
    async def renew_certificate() -> None:
        try:
            if config.ssl:
                config.ssl.load_cert_chain(ensure_certificate(state, hosts))
        except (WardroundError, OSError) as error:
            log.error("Cannot renew the server certificate: %s", error)

    config = uvicorn.Config(
        app,
        ssl_certfile=ensure_certificate(state, hosts),
        callback_notify=renew_certificate,
        timeout_notify=_RENEWAL_CHECK_S,
        timeout_graceful_shutdown=_GRACE_S,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
    )
    return config


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service) -> None:
        super().__init__(config)
        self._service = service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.to_thread(self._service.interrupt)
        # Closing TLS politely waits for an answer that an idle client never gives.
        for connection in list(self.server_state.connections):
            if connection.cycle is None or connection.cycle.response_complete:  # type: ignore[union-attr]
                connection.transport.abort()
        await super().shutdown(sockets)


def _stop_on_signals(server: uvicorn.Server) -> None:
    """Uvicorn raises a signal again when it has stopped, which by default would skip stopping the Link."""

    def stop(*_: object) -> None:
        server.should_exit = True

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, stop)


def _announce(url: str, listener: socket.socket, state: StateFolder) -> None:
    host, port = listener.getsockname()[:2]
    log.info("Serving at %s (listening on %s port %d). The API is described at %s/docs", url, host, port, url)
    log.info("Clients trust it through %s", state.ca_file)
