"""schemathesis against the app in this process. WARDROUND_TEST_FUZZ sets the requests per route, for a longer run."""

import os

import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from tests.server.harness import bearer
from tests.server.test_access import OPEN, ROLES

EXAMPLES = int(os.environ.get("WARDROUND_TEST_FUZZ", 8))
# Most made-up names would end in a 404, before the route has done anything.
REAL = {"study": "colours", "name": "main", "number": 1, "version": 1}


def test_no_request_causes_a_server_error(taught, history, tiny_backbone, monkeypatch):
    # A made-up backbone's name must not be looked up anywhere.
    monkeypatch.setenv("WARDROUND_BACKBONE", str(tiny_backbone))
    taught.link.go.clear()
    schema = schemathesis.openapi.from_dict(taught.ok("GET", "/openapi.json"))
    tokens, statuses = {"admin": taught.token("admin")} | history.tokens, []

    def fuzz(operation, token):
        @settings(max_examples=EXAMPLES, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
        @given(
            case=st.one_of([operation.as_strategy(generation_mode=mode) for mode in GenerationMode]),
            made_up=st.sets(st.sampled_from(list(REAL)), max_size=1),
        )
        def send(case, made_up):
            case.path_parameters |= {name: REAL[name] for name in case.path_parameters.keys() & REAL.keys() - made_up}
            sent = case.as_transport_kwargs(base_url=str(taught.base_url), headers=bearer(token))
            statuses.append(status := taught.send(taught.build_request(**for_httpx(sent))).status_code)
            assert status < 500, sent

        send()

    # Revocations come last, since they may end the tokens in use.
    for route in sorted([*ROLES, *OPEN], key=lambda route: (route.startswith("DELETE"), route)):
        method, path = route.split()
        fuzz(schema[path][method], tokens["north" if ROLES.get(route) == {"site"} else "admin"])
    assert sum(status in (401, 403, 429) for status in statuses) < len(statuses) / 5


def for_httpx(sent):
    """schemathesis describes a request as the `requests` library takes it."""
    prepared = requests.Request(**sent).prepare()
    headers = {name: value.encode("latin-1") for name, value in prepared.headers.items()}
    return {"method": prepared.method, "url": prepared.url, "headers": headers, "content": prepared.body}
