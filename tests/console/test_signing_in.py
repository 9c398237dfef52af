"""A cookie can do what its token can, from the console's own pages, and nothing else."""

import ast
import re
from datetime import timedelta
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from sqlalchemy import update

import wardround_server
from tests.console.harness import OWN_PAGE, PAGES, check_words, with_cookie
from tests.server.harness import STUDY, bearer, every_row, problem
from tests.server.test_access import MANAGERS, READERS, ROLES, filled
from wardround_server.api import limits
from wardround_server.api.app import create_app
from wardround_server.console.wording import remedy_in_console, with_commands
from wardround_server.store.tables import SignInRow, now

PAGE_ROLES = {
    "/": READERS,
    "/console/new-study": MANAGERS,
    "/console/sites": MANAGERS,
    "/console/tokens": {"admin"},
    "/console/audit?check=true": {"admin"},
    f"{PAGES}/classify": {"admin", "clinician"},
    f"{PAGES}/rounds": MANAGERS,
    f"{PAGES}/labels": MANAGERS,
    f"{PAGES}/versions": READERS,
    f"{PAGES}/versions/1": READERS,
    f"{PAGES}/compare?first=1&second=2": READERS,
    f"{PAGES}/unfamiliar": READERS,
}


def test_the_cookie_is_kept_from_scripts_and_other_sites_and_is_not_stored(hub):
    token = hub.token("clinician")
    header = TestClient(hub.app).post("/console/sign-in", headers=bearer(token)).headers["set-cookie"]
    pair, *attributes = header.split("; ")
    assert pair.startswith("__Host-") and set(attributes) == {"HttpOnly", "Secure", "SameSite=strict", "Path=/"}
    assert token not in header and pair.partition("=")[2] not in every_row(hub)


def test_two_services_on_one_machine_keep_their_own_cookies(hub):
    client = TestClient(hub.app)
    for port, role in (8443, "clinician"), (9443, "admin"):
        client.post(f"https://testserver:{port}/console/sign-in", headers=bearer(hub.token(role)))
    assert [client.get(f"https://testserver:{port}/v1/tokens").status_code for port in (8443, 9443)] == [403, 200]


@pytest.mark.parametrize("role", sorted(READERS))
def test_each_page_admits_the_roles_of_its_route(hub, role):
    client = with_cookie(hub.app, hub.token(role))
    for path, roles in PAGE_ROLES.items():
        page = client.get(path)
        assert page.status_code == (200 if role in roles else 403), path
        policy = page.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy and page.headers["cache-control"] == "no-store"
        assert not re.search(r"<script(?![^>]* src=)|<style| style=", page.text)
    for route in (route for route, roles in ROLES.items() if role not in roles):
        assert problem(client.request(*filled(route), headers=OWN_PAGE), 403)["code"] == "role_forbidden"


def test_a_stranger_sees_only_the_sign_in_page(hub):
    for path in PAGE_ROLES:
        page = TestClient(hub.app).get(path)
        assert page.status_code == (200 if path == "/" else 401)
        assert "<h1>Sign in</h1>" in page.text and "colours" not in page.text


def test_a_cookie_for_one_study_reaches_no_other(hub, tiny_backbone):
    hub.ok("POST", "/v1/studies", {"name": "other", "kind": "image", "backbone": str(tiny_backbone)})
    client = with_cookie(hub.app, hub.token("coordinator", study="other"))
    assert {path for path in PAGE_ROLES if client.get(path).status_code != 403} == {"/", "/console/sites"}
    assert "colours" not in client.get("/").text and "Make invitation" not in client.get("/console/sites").text
    for page in "rounds", "labels", "versions", "unfamiliar":
        assert client.get(f"/console/studies/other/{page}").status_code == 200
    assert "no published model" in hub.get("/console/studies/other/classify").text


def test_a_site_cannot_sign_in_and_a_cookie_cannot_renew_itself(hub):
    assert problem(hub.post("/console/sign-in", headers=bearer(hub.enrol("west"))), 403)["code"] == "role_forbidden"
    problem(with_cookie(hub.app, hub.token("clinician")).post("/console/sign-in", headers=OWN_PAGE), 401)


@pytest.mark.parametrize(
    "headers", [{}, OWN_PAGE | {"Sec-Fetch-Site": "cross-site"}, OWN_PAGE | {"Sec-Fetch-Site": "same-site"}]
)
def test_no_change_is_made_for_another_site(hub, headers):
    client = with_cookie(hub.app, hub.token("admin"))
    for route in [*(route for route in ROLES if not route.startswith("GET")), "POST /console/sign-out"]:
        assert problem(client.request(*filled(route), headers=headers), 403)["code"] == "cross_site_request"


def test_signing_out_revoking_and_time_each_end_a_cookie(hub):
    issued = hub.ok("POST", "/v1/tokens", {"name": "Ward 4", "role": "clinician"})
    leaving, staying = (with_cookie(hub.app, issued["token"]) for _ in range(2))
    copied = {"Cookie": "=".join(*leaving.cookies.items())}
    leaving.post("/console/sign-out", headers=OWN_PAGE)
    assert not leaving.cookies and problem(leaving.get(STUDY, headers=copied), 401)["code"] == "signed_out"

    assert staying.get(STUDY).headers["cache-control"] == "no-store"
    hub.ok("DELETE", f"/v1/tokens/{issued['id']}")
    assert problem(staying.get(STUDY), 401)["code"] == "token_revoked"
    assert "revoked the token" in staying.get("/").text and not staying.cookies

    late = with_cookie(hub.app, hub.token("clinician"))
    with hub.service.database.writing() as session:
        session.execute(update(SignInRow).values(expires_at=now() - timedelta(seconds=1)))
    assert problem(late.get(STUDY), 401)["code"] == "signed_out"


def test_a_token_keeps_only_its_newest_sign_ins(hub, monkeypatch):
    monkeypatch.setattr("wardround_server.store.sign_ins.MAX_PER_TOKEN", 2)
    token = hub.token("clinician")
    clients = [with_cookie(hub.app, token) for _ in range(3)]
    assert [client.get(STUDY).status_code for client in clients] == [401, 200, 200]


def test_cookies_share_their_tokens_rate_and_failures_are_limited(hub, monkeypatch):
    monkeypatch.setattr(limits, "RATE_PERIOD_S", 600)
    monkeypatch.setattr(limits, "MAX_FAILURES", 2)
    app, token = create_app(hub.service, rate_per_s=4 / 600), hub.token("clinician")
    one, other = with_cookie(app, token), with_cookie(app, token)
    assert [client.get(STUDY).status_code for client in (one, other, one, other)] == [200, 200, 429, 429]

    name, guesser = next(iter(one.cookies)), TestClient(app)
    guesses = [guesser.get(STUDY, headers={"Cookie": f"{name}=guess{number}"}) for number in range(3)]
    assert [guess.json()["code"] for guess in guesses] == ["signed_out", "signed_out", "too_many_failures"]
    assert problem(guesser.post("/console/sign-in", headers=bearer("wr_x")), 429)["code"] == "too_many_failures"


def test_a_wrong_address_gets_a_page_that_says_why(hub):
    assert "no model version 9" in hub.get(f"{PAGES}/versions/9").text
    page = hub.get(f"{PAGES}/compare?first=<b>")
    assert page.status_code == 422 and "no page at this address" in page.text and "<b>" not in page.text
    browser = {"Sec-Fetch-Mode": "navigate"}
    assert "no page at this address" in hub.get("/nowhere", headers=browser).text
    assert "<h1>Sign in</h1>" in TestClient(hub.app).get(f"{STUDY}/models/1/card", headers=browser).text
    assert problem(hub.get("/nowhere", headers={"Accept": "text/html,*/*"}), 404)["code"] == "route_not_found"


def test_no_remedy_of_the_coordinator_sends_a_page_to_a_terminal():
    """Every text in its source, as the remedy of a code that the console has no words for."""
    for source in Path(wardround_server.__file__).parent.glob("*/*.py"):
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.Constant) and re.fullmatch(r"[A-Z].*`wardround [^`]*`.*\.", str(node.value)):
                check_words(with_commands(remedy_in_console("new", node.value)))
