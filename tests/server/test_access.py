import asyncio
import re
from datetime import timedelta

import pytest

from tests.server.harness import STUDY, bearer, every_row, problem
from wardround_server.api.access import ACCESS, MAX_BYTES_WITHOUT_TOKEN, MAX_JSON_BYTES
from wardround_server.api.uploads import MAX_UPLOAD_BYTES
from wardround_server.console.card import download_card
from wardround_server.store.tables import TokenRow, now

MANAGERS = {"admin", "coordinator"}
READERS = MANAGERS | {"clinician"}
OPEN = {"POST /v1/sites", "GET /healthz", "GET /readyz"}
ROLES = {
    "GET /v1/studies": READERS,
    "POST /v1/studies": MANAGERS,
    "GET /v1/studies/{study}": READERS | {"site"},
    "GET /v1/studies/{study}/backbone": READERS | {"site"},
    "GET /v1/studies/{study}/backbone/{file}": READERS | {"site"},
    "GET /v1/studies/{study}/labels": READERS | {"site"},
    "PUT /v1/studies/{study}/archive": MANAGERS,
    "POST /v1/studies/{study}/labels": MANAGERS,
    "PUT /v1/studies/{study}/labels/{label_id}": MANAGERS,
    "GET /v1/studies/{study}/domains": MANAGERS,
    "PUT /v1/studies/{study}/domains/{name}": {"site"},
    "DELETE /v1/studies/{study}/domains/{name}": {"site"},
    "POST /v1/studies/{study}/withdrawals": MANAGERS,
    "POST /v1/studies/{study}/rebuilds": MANAGERS,
    "POST /v1/studies/{study}/thresholds": MANAGERS,
    "POST /v1/studies/{study}/models/{version}/evaluation": MANAGERS,
    "GET /v1/studies/{study}/models/{version}/evaluation": READERS,
    "POST /v1/studies/{study}/models/{version}/purge": MANAGERS,
    "POST /v1/studies/{study}/prunings": MANAGERS,
    "DELETE /v1/sites/{name}": MANAGERS,
    "POST /v1/sites/{name}/confirm": MANAGERS | {"site"},
    "GET /v1/studies/{study}/rounds": MANAGERS,
    "POST /v1/studies/{study}/rounds": MANAGERS,
    "GET /v1/studies/{study}/rounds/{number}": MANAGERS,
    "POST /v1/studies/{study}/rounds/{number}/cancel": MANAGERS,
    "GET /v1/studies/{study}/models": READERS,
    "GET /v1/studies/{study}/models/{version}": READERS,
    "GET /v1/studies/{study}/models/{version}/files/{name}": READERS | {"site"},
    "GET /v1/studies/{study}/models/{version}/card": READERS,
    "GET /v1/studies/{study}/unfamiliar": READERS,
    "POST /v1/studies/{study}/models/{version}/publish": MANAGERS,
    "POST /v1/studies/{study}/predictions": {"admin", "clinician"},
    "POST /v1/invitations": MANAGERS,
    "GET /v1/invitations": MANAGERS,
    "DELETE /v1/invitations/{name}": MANAGERS,
    "GET /v1/sites": MANAGERS,
    "GET /v1/tokens": {"admin"},
    "POST /v1/tokens": {"admin"},
    "DELETE /v1/tokens/{token_id}": {"admin"},
    "GET /v1/audit": {"admin"},
}


def filled(route):
    values = {"study": "colours", "name": "manifest.json", "number": 1, "version": 1, "token_id": 999}
    return route.format(file="config.json", label_id=9, **values).split()


def send_endlessly(client, path, headers, pause_s=0):
    """Offers a body that never ends. Returns the status, and how many bytes the app took."""
    taken, sent = 0, []

    async def receive():
        nonlocal taken
        await asyncio.sleep(pause_s)
        taken += 1 << 16
        return {"type": "http.request", "body": b" " * (1 << 16), "more_body": True}

    async def send(message):
        sent.append(message)

    pairs = [(name.lower().encode(), str(value).encode()) for name, value in headers.items()]
    scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": pairs}
    asyncio.run(client.app(scope, receive, send))
    return sent[0]["status"], taken


def test_the_table_of_roles_covers_every_route(empty):
    paths = empty.get("/openapi.json").json()["paths"]
    assert {f"{method.upper()} {path}" for path in paths for method in paths[path]} == OPEN | set(ROLES)
    routes = [endpoint for endpoint in ACCESS if ".console." not in endpoint.__module__ or endpoint is download_card]
    assert len(routes) == len(OPEN | set(ROLES) | {"GET /metrics"}), "a route is hidden from the schema"


def test_every_route_admits_its_roles_and_no_other(taught, history):
    tokens = {role: taught.token(role) for role in READERS} | {"site": history.tokens["north"]}
    del taught.headers["Authorization"]
    taught.link.go.clear()
    for route, allowed in ROLES.items():
        assert problem(taught.request(*filled(route)), 401)["code"] == "token_missing"
        assert problem(taught.request(*filled(route), headers=bearer("wr_x")), 401)["code"] == "token_invalid"
        for role, token in tokens.items():
            response = taught.request(*filled(route), headers=bearer(token))
            if role in allowed:
                assert response.status_code in (200, 202, 404, 409, 422), (route, role)
            else:
                assert problem(response, 403)["code"] == "role_forbidden", (route, role)


@pytest.mark.parametrize("role", ["coordinator", "clinician"])
def test_a_token_for_one_study_reaches_no_other(taught, role):
    settings = taught.ok("GET", STUDY)["settings"] | {"name": "other"}
    taught.ok("POST", "/v1/studies", settings)
    token = taught.token(role, study="other")
    for route in ROLES.keys() - {"GET /v1/studies", "GET /v1/sites"}:
        problem(taught.request(*filled(route), headers=bearer(token)), 403)
    assert [study["name"] for study in taught.ok("GET", "/v1/studies", token=token)] == ["other"]
    assert taught.ok("GET", "/v1/studies/other/models", token=token) == []


def test_a_revoked_or_expired_token_is_told_so(empty):
    revoked, expired = (empty.ok("POST", "/v1/tokens", {"name": "n", "role": "clinician"}) for _ in range(2))
    assert empty.ok("GET", "/v1/studies", token=revoked["token"]) == []
    assert empty.ok("DELETE", f"/v1/tokens/{revoked['id']}")["revoked_at"]
    with empty.service.database.writing() as session:
        session.get(TokenRow, expired["id"]).expires_at = now() - timedelta(seconds=1)
    for token, code in (revoked, "token_revoked"), (expired, "token_expired"):
        assert problem(empty.get("/v1/studies", headers=bearer(token["token"])), 401)["code"] == code


def test_no_secret_is_stored_or_listed(empty):
    secrets = [empty.token("clinician"), empty.enrolment("east")["secret"], empty.enrol("west")]
    stored = every_row(empty).encode()
    shown = empty.get("/v1/tokens").content + empty.get("/v1/audit").content
    assert b"west" in stored and b"west" in shown
    assert not [secret for secret in secrets if secret.encode() in stored + shown]


@pytest.mark.parametrize(
    ("body", "status"),
    [({"role": "site"}, 422), ({"role": "admin", "study": "s"}, 422), ({"role": "clinician", "study": "s"}, 404)],
)
def test_tokens_that_would_mislead_are_refused(empty, body, status):
    problem(empty.post("/v1/tokens", json={"name": "n", **body}), status)


def test_a_restart_replaces_a_revoked_admin_token(restart):
    with restart() as client:
        client.ok("DELETE", "/v1/tokens/1")
        problem(client.get("/v1/tokens"), 401)
    with restart() as client:
        assert client.ok("GET", "/v1/tokens")[0]["revoked_at"]


def test_a_wrong_caller_is_refused_before_the_body_is_read(taught):
    assert send_endlessly(taught, "/v1/studies", {}) == (401, 0)
    assert send_endlessly(taught, "/v1/studies", bearer(taught.token("clinician"))) == (403, 0)
    assert send_endlessly(taught, f"{STUDY}/predictions", bearer(taught.token("coordinator"))) == (403, 0)


def test_a_body_over_the_limit_is_refused_at_once(taught):
    admin = {"Authorization": taught.headers["Authorization"]}
    assert send_endlessly(taught, "/v1/sites", {"Content-Length": MAX_BYTES_WITHOUT_TOKEN + 1}) == (413, 0)
    assert send_endlessly(taught, "/v1/sites", {}) == (413, 1 << 16)
    assert send_endlessly(taught, "/v1/studies", admin) == (413, MAX_JSON_BYTES + (1 << 16))
    too_long = admin | {"Content-Length": MAX_UPLOAD_BYTES + 1}
    assert send_endlessly(taught, f"{STUDY}/predictions", too_long) == (413, 0)
    assert "1 MiB" in problem(taught.post("/v1/studies", content=iter([b" " * MAX_JSON_BYTES] * 2)), 413)["cause"]


def test_a_stalled_upload_gives_up_its_place(taught, monkeypatch):
    monkeypatch.setattr("wardround_server.api.load.MAX_SILENCE_S", 0.01)
    headers = {"Authorization": taught.headers["Authorization"], "Content-Type": "multipart/form-data; boundary=b"}
    assert send_endlessly(taught, f"{STUDY}/predictions", headers, pause_s=60) == (408, 0)
    assert not list(taught.service.state.uploads.iterdir())


def test_mistakes_in_a_request_are_problems_too(empty):
    as_json = {"Content-Type": "application/json"}
    assert problem(empty.get("/v1/nothing"), 404)["code"] == "route_not_found"
    assert problem(empty.delete("/v1/studies"), 405)["code"] == "method_not_allowed"
    assert problem(empty.get("/v1/studies/absent"), 404)["code"] == "study_not_found"
    assert "kind" in problem(empty.post("/v1/studies", json={"name": "s", "kind": "film"}), 422)["cause"]
    assert "Content-Type" in problem(empty.post("/v1/studies", data={"name": "s"}), 422)["remedy"]
    for content in b"{", b'{"site": NaN}', b'{"\\ud800": "\\ud800"}':
        problem(empty.post("/v1/invitations", content=content, headers=as_json), 422)
    for content in b"[" * 100_000, b"\xff\xfe\xfa", b"9" * 5000:
        problem(empty.post("/v1/invitations", content=content, headers=as_json), 400)
    for path in "/v1/studies/a%00b", f"{STUDY}/rounds/{10**30}", f"/v1/audit?after={10**30}":
        problem(empty.get(path), 422)


def test_the_docs_page_loads_everything_from_the_coordinator(empty):
    page = empty.get("/docs").text
    assets = re.findall(r'(?:src|href)="([^"]+)"', page)
    assert len(assets) == 3 and "://" not in page and '"validatorUrl": null' in page
    assert all(asset.startswith("/") and empty.get(asset).is_success for asset in assets)
