"""Single sign-on, against a provider in a process of its own."""

import socket
import time
from datetime import timedelta
from types import SimpleNamespace

import httpx
import pytest
from fastapi.testclient import TestClient
from joserfc import jwt
from joserfc.jwk import OctKey, RSAKey
from playwright.sync_api import expect

from tests.console import provider as provider_process
from tests.console.harness import OWN_PAGE, PAGES, button, check_page, link, listening
from tests.server.harness import STUDY, bearer, problem
from wardround.errors import InputError
from wardround_server.api.app import create_app
from wardround_server.sign_on.provider import Provider
from wardround_server.sign_on.settings import SignOnSettings, read_sign_on
from wardround_server.store.tables import now

DONE = "/console/sign-on/done"
GROUPS = [
    {"name": "ward", "role": "clinician", "studies": ["skin", "colours"]},
    {"name": "skin-office", "role": "coordinator", "studies": ["skin"]},
    {"name": "it", "role": "admin"},
]
PEOPLE = {
    "u1": {"preferred_username": "on-call@example.org", "groups": ["canteen", "skin-office", "ward"]},
    "u2": {"email": "helpdesk@example.org", "groups": "it"},
    "u3": {"groups": ["canteen"]},
    "u4": {"realm_access": {"roles": ["ward"]}},
}
FILE = 'issuer = "https://login.example.org"\nclient_id = "hub"\n[[groups]]\nname = "it"\nrole = "admin"\n'


@pytest.fixture(scope="module")
def office(hub):
    """The provider, and the hub's service at a `url` that is registered there."""
    with provider_process.started() as rest:
        for subject, claims in PEOPLE.items():
            rest.put(f"/users/{subject}", json=claims).raise_for_status()
        issuer = str(rest.base_url).rstrip("/")
        app = create_app(
            hub.service, provider=Provider(SignOnSettings(issuer=issuer, client_id="x", groups=GROUPS), "")
        )
        with listening(app, hub.service.state) as url:
            uris = [url + DONE, f"https://testserver{DONE}"]
            client = rest.post("/oauth2/clients", json={"redirect_uris": uris}).json()

            def set_up(secret=client["client_secret"], **changes):
                settings = {"issuer": issuer, "client_id": client["client_id"], "groups": GROUPS} | changes
                app.state.provider = Provider(SignOnSettings(**settings), secret)

            yield SimpleNamespace(rest=rest, issuer=issuer, app=app, url=url, set_up=set_up, id=client["client_id"])


@pytest.fixture
def visitor(office):
    office.set_up()
    return TestClient(office.app, base_url="https://testserver", follow_redirects=False)


def way_back(office, visitor, subject, page="/", **form):
    there = visitor.get("/console/sign-on", params={"page": page}).headers["location"]
    return httpx.URL(office.rest.post(there, data={"sub": subject, **form}).headers["location"])


def sign_on(office, visitor, subject, page="/"):
    return visitor.get(str(way_back(office, visitor, subject, page)))


def assert_refused(visitor, answer, words, status=401):
    assert (answer.status_code, words in answer.text) == (status, True), answer.text
    assert problem(visitor.get("/v1/studies"), 401)["code"] == "token_missing"


def access_claims(office, **changes):
    claims = {"iss": office.issuer, "aud": "api://wardround", "sub": "u1", "exp": time.time() + 300, **PEOPLE["u1"]}
    return {name: value for name, value in (claims | changes).items() if value is not None}


def access_token(office, **changes):
    return bearer(office.rest.post("/test/sign", json=access_claims(office, **changes)).text)


def test_a_browser_comes_back_to_its_page_signed_in_and_after_signing_out_is_asked_anew(office, visitor, browser):
    with browser.new_context(ignore_https_errors=True) as context:
        # The mock's page names a style sheet on the internet.
        context.route(lambda url: httpx.URL(url).host not in ("localhost", "127.0.0.1"), lambda route: route.abort())
        page = context.new_page()
        page.goto(f"{office.url}{PAGES}/classify")
        check_page(page)
        link(page, "Sign in with your work account").click()
        page.wait_for_url(f"{office.issuer}/**")
        assert "prompt" not in httpx.URL(page.url).params
        page.locator("input[name=sub]").first.fill("u1")
        page.keyboard.press("Enter")
        expect(page.get_by_text("on-call@example.org · clinician")).to_be_visible()
        assert page.url == f"{office.url}{PAGES}/classify"
        page.wait_for_load_state()
        button(page, "Sign out").click()
        link(page, "Sign in with your work account").click()
        page.wait_for_url(f"{office.issuer}/**")
        assert httpx.URL(page.url).params["prompt"] == "login"


def test_each_group_gives_its_role_in_its_studies_and_the_roles_do_not_mix(office, visitor):
    assert sign_on(office, visitor, "u1").status_code == 200
    assert [study["name"] for study in visitor.get("/v1/studies").json()] == ["colours"]
    assert visitor.get(f"{STUDY}/models/2/files/manifest.json").status_code == 200
    assert problem(visitor.get(f"{STUDY}/models/1/files/manifest.json"), 403)["code"] == "version_unpublished"
    assert problem(visitor.get(f"{STUDY}/rounds"), 403)["code"] == "study_forbidden"
    assert problem(visitor.get("/v1/studies/skin/rounds"), 404)["code"] == "study_not_found"
    assert problem(visitor.post("/v1/invitations", headers=OWN_PAGE), 403)["code"] == "study_forbidden"
    assert problem(visitor.get("/v1/audit"), 403)["code"] == "role_forbidden"
    office.set_up(groups=GROUPS[1:])
    assert visitor.get("/v1/studies").json() == []
    office.set_up(groups=GROUPS[2:])
    assert problem(visitor.get("/v1/studies"), 401)["code"] == "signed_out"


def test_the_audit_log_names_the_person_and_only_the_groups_that_count(office, visitor, hub):
    sign_on(office, visitor, "u1")
    assert hub.audited("person.sign_in")[-1]["detail"] == {"groups": ["skin-office", "ward"]}
    sign_on(office, visitor, "u2")
    body = {"name": "script", "role": "clinician"}
    assert problem(visitor.post("/v1/tokens", json=body), 403)["code"] == "cross_site_request"
    assert visitor.post("/v1/tokens", json=body, headers=OWN_PAGE).status_code == 201
    assert hub.audited("token.create")[-1]["actor"] == "helpdesk@example.org (sign-on u2)"


def test_a_sign_in_ends_with_its_hours_a_sign_out_or_the_end_of_single_sign_on(office, visitor, hub, monkeypatch):
    sign_on(office, visitor, "u1")
    cookies = dict(visitor.cookies)
    assert problem(TestClient(hub.app, cookies=cookies).get("/v1/studies"), 401)["code"] == "signed_out"
    with monkeypatch.context() as patch:
        patch.setattr("wardround_server.store.sign_ins.now", lambda: now() + timedelta(minutes=61))
        assert problem(visitor.get("/v1/studies"), 401)["code"] == "signed_out"
    assert visitor.post("/console/sign-out", headers=OWN_PAGE).status_code == 204
    assert problem(TestClient(office.app, cookies=cookies).get("/v1/studies"), 401)["code"] == "signed_out"


def test_someone_in_no_group_is_turned_away_and_groups_may_be_nested_or_come_by_user_info(office, visitor):
    assert_refused(visitor, sign_on(office, visitor, "u3"), "in no group", 403)
    office.rest.post("/test/spoil", json={"/oauth2/token": {"groups": None}, "/userinfo": {"sub": "u2"}})
    assert_refused(visitor, sign_on(office, visitor, "u1"), "different people")
    office.rest.post("/test/spoil", json={"/oauth2/token": {"groups": None}})
    assert sign_on(office, visitor, "u1").status_code == 200
    office.set_up(groups_claim="realm_access.roles")
    assert sign_on(office, visitor, "u4").status_code == 200


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"nonce": "other"}, "nonce"),
        ({"nonce": None}, "nonce"),
        ({"iss": "https://other.example.org"}, "iss"),
        ({"aud": "other", "azp": None}, "aud"),
        ({"azp": "other"}, "azp"),
        ({"exp": 1}, "expired"),
        ({"exp": None}, "exp"),
    ],
)
def test_an_id_token_with_one_wrong_claim_signs_nobody_in(office, visitor, changes, words):
    office.rest.post("/test/spoil", json={"/oauth2/token": changes})
    answer = sign_on(office, visitor, "u1")
    assert_refused(visitor, answer, "ID token was refused")
    assert words in answer.text.partition("ID token was refused")[2].partition("Sign in again")[0]


def test_an_answer_works_once_and_only_in_the_attempt_that_asked_for_it(office, visitor):
    earlier = way_back(office, visitor, "u1")
    back = way_back(office, visitor, "u1")
    assert_refused(visitor, visitor.get(str(earlier)), "another tab or browser")
    assert TestClient(office.app, base_url="https://testserver").get(str(back)).status_code == 401
    with_other_verifier = earlier.copy_set_param("state", back.params["state"])
    assert_refused(visitor, visitor.get(str(with_other_verifier)), "invalid_grant")
    assert_refused(visitor, visitor.get(str(back.copy_set_param("iss", "https://other.example.org"))), "was asked")
    assert visitor.get(str(back.copy_set_param("iss", office.issuer))).status_code == 200
    assert visitor.get(str(back)).status_code == 401
    assert visitor.get("/v1/studies").status_code == 200


@pytest.mark.parametrize("page", ["https://other.example.org", "//other.example.org", "/console/..//x", DONE])
def test_the_way_back_leads_only_to_the_console(office, visitor, page):
    assert 'content="0; url=/"' in sign_on(office, visitor, "u1", page).text


def test_a_refusal_a_wrong_secret_and_a_wrong_configuration_are_named(office, visitor):
    assert_refused(visitor, visitor.get(str(way_back(office, visitor, "u1", action="deny"))), "Sign in again")
    office.set_up(secret="mistyped")
    assert_refused(visitor, sign_on(office, visitor, "u1"), "invalid_client")
    office.set_up(issuer=f"{office.issuer}/")
    assert_refused(visitor, visitor.get("/console/sign-on"), f"it calls itself {office.issuer},", 503)
    office.set_up()
    office.rest.post("/test/spoil", json={"/.well-known/openid-configuration": {"token_endpoint": "ftp://localhost"}})
    assert_refused(visitor, visitor.get("/console/sign-on"), "token_endpoint: use an address", 503)


def test_tokens_work_while_the_provider_is_down(office, visitor, hub):
    signed = access_token(office)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        office.set_up(issuer=f"http://127.0.0.1:{deaf.getsockname()[1]}")
        assert problem(visitor.get("/v1/studies", headers=signed), 503)["code"] == "provider_unavailable"
        assert visitor.get("/v1/studies", headers=bearer(hub.token("clinician"))).status_code == 200


def test_the_api_takes_an_access_token_that_is_signed_current_and_meant_for_it(office, visitor):
    def refusal(headers, status=401):
        return problem(visitor.get(STUDY, headers=headers), status)["code"]

    assert visitor.get(STUDY, headers=access_token(office)).status_code == 200
    assert visitor.get(STUDY, headers=access_token(office, aud=["mail", "api://wardround"])).status_code == 200
    assert refusal(access_token(office, exp=time.time() - 120)) == "token_expired"
    assert refusal(access_token(office, groups=None), 403) == "no_role"
    wrong = [{"aud": office.id}, {"iss": office.issuer + "/x"}, {"nbf": time.time() + 600}, {"exp": "soon"}]
    for changes in (*wrong, *({claim: None} for claim in ("aud", "iss", "exp", "sub"))):
        assert refusal(access_token(office, **changes)) == "token_invalid", changes
    (key,) = office.rest.get("/jwks").json()["keys"]
    for algorithm, other in ("RS256", RSAKey.generate_key()), ("HS256", OctKey.import_key(key["n"])):
        token = jwt.encode({"alg": algorithm, "kid": key["kid"]}, access_claims(office), other)
        assert refusal(bearer(token)) == "token_invalid"
    payload = token.split(".")[1]
    for text in f"eyJhbGciOiJub25lIn0.{payload}.", "a.b.c", "W10.W10.W10", "x", "..":
        assert refusal(bearer(text)) == "token_invalid"
    assert problem(visitor.post("/console/sign-in", headers=access_token(office)), 401)["code"] == "token_invalid"


def test_an_opaque_access_token_counts_only_where_the_settings_say_so(office, visitor, monkeypatch):
    issued = []
    id_claims = Provider._id_claims
    monkeypatch.setattr(Provider, "_id_claims", lambda *given: issued.append(given[1]) or id_claims(*given))
    sign_on(office, visitor, "u1")
    opaque = bearer(issued[0]["access_token"])
    assert problem(visitor.get(STUDY, headers=opaque), 401)["code"] == "token_invalid"
    office.set_up(opaque_tokens=True)
    assert visitor.get(STUDY, headers=opaque).status_code == 200
    assert problem(visitor.get(STUDY, headers=bearer(issued[0]["id_token"])), 401)["code"] == "token_invalid"
    office.rest.post("/users/u1/revoke-tokens")
    monkeypatch.setattr("wardround_server.sign_on.provider.OPAQUE_TOKEN_KEPT_S", 1e-6)
    assert problem(visitor.get(STUDY, headers=opaque), 401)["code"] == "token_invalid"


def test_a_new_key_works_without_a_restart_and_a_withdrawn_one_stops(office, visitor, monkeypatch):
    first = access_token(office)
    monkeypatch.setattr("wardround_server.sign_on.provider.MIN_REFRESH_PAUSE_S", 600)
    assert visitor.get(STUDY, headers=first).status_code == 200
    office.rest.post("/test/rotate")
    second = access_token(office)
    assert visitor.get(STUDY, headers=second).status_code == 401, "unknown keys make no flood of requests"
    monkeypatch.setattr("wardround_server.sign_on.provider.MIN_REFRESH_PAUSE_S", 0)
    assert sign_on(office, visitor, "u1").status_code == 200
    assert [visitor.get(STUDY, headers=each).status_code for each in (second, first)] == [200, 401]
    office.rest.post("/test/rotate")
    office.app.state.provider.refresh()
    assert visitor.get(STUDY, headers=second).status_code == 401


def test_it_is_off_by_default(hub):
    stranger = TestClient(hub.app)
    assert stranger.get("/console/sign-on").status_code == 404
    assert "work account" not in stranger.get("/").text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (FILE.replace("https", "http"), "issuer: use an address that begins with https://"),
        (f'audience = "hub"\n{FILE}', "audience must differ"),
        (f'client_secret = "x"\n{FILE}', "client_secret"),
        (FILE + 'studies = ["skin"]', "cannot be limited"),
        (FILE.replace("admin", "clinician") + "studies = []", "studies"),
        (FILE.replace("admin", "site"), "role"),
        (FILE.replace('"hub"', "hub"), "not TOML"),
    ],
)
def test_wrong_settings_are_named(tmp_path, text, words):
    (tmp_path / "sign-on.toml").write_text(text)
    with pytest.raises(InputError, match=words):
        read_sign_on(tmp_path / "sign-on.toml")
