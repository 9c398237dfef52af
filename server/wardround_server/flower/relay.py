"""Passes a fleet call on to the process that runs the SuperLink."""

import socket
import ssl
from collections.abc import Mapping
from functools import cached_property

import httpx

from wardround.processes import LOOPBACK
from wardround_server.flower.link import Link, LinkLost

# A process that gets this while it runs no SuperLink must not pass the call on again.
_RELAYED = "wardround-relayed"
_TIMEOUT = httpx.Timeout(60, connect=3)


class Relay:
    def __init__(self, link: Link) -> None:
        self._link = link

    @cached_property
    def _http(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            verify=ssl.create_default_context(cafile=self._link.state.ca_file),
            trust_env=False,
            timeout=_TIMEOUT,
            limits=httpx.Limits(max_connections=None, keepalive_expiry=2),
        )

    async def forward(self, call: str, headers: Mapping[str, str], body: bytes) -> httpx.Response:
        notice = self._link.notice()
        if _RELAYED in headers or not notice.local_url:
            raise LinkLost("No process runs the SuperLink.")
        url = httpx.URL(f"{notice.local_url}/v1/fleet/{call}")
        if notice.machine != socket.gethostname() and url.host in (LOOPBACK, "::1"):
            url = url.copy_with(host=notice.machine)
        try:
            # Every process has a certificate for loopback from this folder's authority, whatever its machine.
            return await self._http.post(
                url, content=body, headers={**headers, _RELAYED: "1"}, extensions={"sni_hostname": LOOPBACK}
            )
        except httpx.HTTPError as error:
            raise LinkLost(f"The process that runs the SuperLink does not answer at {url.netloc.decode()}.") from error
