"""Where the service listens, and the addresses by which others reach it."""

import ipaddress
import re
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

from wardround.errors import InputError, WardroundError

DEFAULT_PORT = 8443


@dataclass(frozen=True)
class Origin:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Origin":
        try:
            parts = urlsplit(text.strip() if "://" in text else f"https://{text.strip()}")
            host = (parts.hostname or "").encode("idna").decode()
            is_bare = not (parts.path.strip("/") or parts.query or parts.fragment or parts.username)
            if parts.scheme == "https" and is_bare and re.fullmatch(r"[\w.:-]+", host) and not _is_any(host):
                return cls(host, parts.port or 443)
        except ValueError:
            pass
        raise InputError(
            "public_url_invalid",
            f"{text} cannot be the public address.",
            "Write the address that sites will use as https://host:port, with no path.",
        )

    @property
    def is_address(self) -> bool:
        return bool(re.fullmatch(r"[\d.]+|.*:.*", self.host))

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"https://{host}" if self.port == 443 else f"https://{host}:{self.port}"


def _is_any(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return False


def listen(host: str | None, port: int | None, public: Origin | None) -> socket.socket:
    """Only this machine can connect, unless a host or a public address says otherwise."""
    if host is None:
        host = _default_host(public)
    if port is None:
        port = public.port if public else DEFAULT_PORT
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        reason = re.sub(r"^\[Errno -?\d+\] | \(while .*", "", str(error))
        raise WardroundError(
            "port_unavailable",
            f"Cannot listen on {host} port {port}: {reason}.",
            "Stop the program that uses the port, or choose another with --port or --host.",
        ) from None


def _default_host(public: Origin | None) -> str:
    if public is None or public.host in ("localhost", "127.0.0.1"):
        return "127.0.0.1"
    return "::" if ":" in public.host else "0.0.0.0"


def local_origin(listener: socket.socket) -> Origin:
    host, port = listener.getsockname()[:2]
    return Origin({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)
