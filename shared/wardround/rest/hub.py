"""Takes the backbone's download through the same proxy, and the same TLS rules, as every other call."""

import httpx2
import huggingface_hub
import huggingface_hub.constants
from huggingface_hub.utils._http import hf_request_event_hook

from wardround.rest.proxies import proxy_for, through_proxies, trust_in_proxy


def route_hub_downloads() -> None:
    # Xet is a second HTTP client, in Rust, that would follow none of those rules.
    huggingface_hub.constants.HF_HUB_DISABLE_XET = True
    huggingface_hub.set_client_factory(_client)


def _client() -> httpx2.Client:
    """As the Hub's own, whose hook is what keeps HF_HUB_OFFLINE."""
    hooks = {"request": [hf_request_event_hook]}
    return httpx2.Client(transport=_ByHost(), event_hooks=hooks, follow_redirects=True, timeout=None)


class _ByHost(httpx2.BaseTransport):
    """Chooses the proxy for each request, since the Hub hands a download on to another host."""

    def __init__(self) -> None:
        self._transports: dict[str | None, httpx2.HTTPTransport] = {}

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        proxy = proxy_for(str(request.url))
        if proxy not in self._transports:
            through = httpx2.Proxy(proxy, ssl_context=trust_in_proxy(proxy)) if proxy else None
            trust = through_proxies(httpx2.create_ssl_context())
            self._transports[proxy] = httpx2.HTTPTransport(verify=trust, proxy=through)
        return self._transports[proxy].handle_request(request)

    def close(self) -> None:
        for transport in self._transports.values():
            transport.close()
