import threading
from concurrent.futures import ThreadPoolExecutor

from tests.server.harness import STUDY, bearer, problem, study_settings, write_domain
from wardround.protocol.labels import MAX_LABELS


def test_a_study_is_created_once(empty, tiny_backbone):
    created = empty.post("/v1/studies", json=study_settings(tiny_backbone))
    assert created.status_code == 201
    assert [(label["id"], label["name"]) for label in created.json()["labels"]] == [(0, "red"), (1, "green")]
    assert empty.ok("GET", "/v1/studies") == [created.json()]
    assert problem(empty.post("/v1/studies", json=study_settings(tiny_backbone)), 409)["code"] == "study_exists"


def test_a_study_needs_its_backbone(empty, tmp_path):
    refused = empty.post("/v1/studies", json=study_settings(tmp_path / "absent"))
    assert problem(refused, 422)["code"] == "backbone_missing"


def test_a_known_label_gains_aliases_and_a_code(taught):
    new = [{"name": " RED ", "aliases": ["crimson"], "code": "371240000"}, "Crimson", "<b>grey</b>"]
    labels = taught.ok("POST", f"{STUDY}/labels", {"labels": new})
    assert labels[0] == {"id": 0, "name": "red", "aliases": ["crimson"], "code": "371240000"}
    assert [label["name"] for label in labels] == ["red", "green", "blue", "<b>grey</b>"]


def test_a_refused_list_of_labels_adds_none(taught):
    taught.ok("POST", f"{STUDY}/labels", {"labels": [{"name": "red", "code": "1"}]})
    for labels, code in [
        (["grey", {"name": "lime", "aliases": ["Green"]}], "label_conflict"),
        (["grey", {"name": "red", "code": "2"}], "label_conflict"),
        ([{"name": "grey", "aliases": [str(n) for n in range(33)]}], "too_many_aliases"),
        ([str(n) for n in range(MAX_LABELS)], "too_many_labels"),
    ]:
        assert problem(taught.post(f"{STUDY}/labels", json={"labels": labels}), 409)["code"] == code
    assert len(taught.ok("GET", f"{STUDY}/labels")) == 3


def test_an_invitation_works_once_even_in_a_race(empty, monkeypatch):
    enrolment, register, together = empty.enrolment("east"), empty.link.register_node, threading.Barrier(6)
    monkeypatch.setattr(empty.link, "register_node", lambda key: (together.wait(60), register(key))[1])
    with ThreadPoolExecutor(6) as pool:
        responses = list(pool.map(lambda _: empty.post("/v1/sites", json=enrolment), range(6)))
    assert sorted(response.status_code for response in responses) == [201] + [403] * 5
    assert len(empty.link.nodes) == 1
    assert [(site["name"], site["online"]) for site in empty.ok("GET", "/v1/sites")] == [("east", True)]
    assert problem(empty.post("/v1/sites", json=enrolment), 403)["code"] == "invitation_used"


def test_an_expired_or_replaced_invitation_is_refused(empty):
    replaced, expired = empty.enrolment("east"), empty.enrolment("east", expires_in_days=1e-12)
    assert problem(empty.post("/v1/sites", json=replaced), 403)["code"] == "invitation_unknown"
    assert problem(empty.post("/v1/sites", json=expired), 403)["code"] == "invitation_expired"
    assert not empty.link.nodes


def test_another_release_is_refused_by_name_and_keeps_its_invitation(empty):
    enrolment = empty.enrolment("east")
    newer = enrolment | {"versions": enrolment["versions"] | {"preprocessing": 99}}
    assert problem(empty.post("/v1/sites", json=newer), 409)["code"] == "preprocessing_mismatch"
    assert empty.ok("POST", "/v1/sites", enrolment)["site"] == "east"


def test_a_site_that_rejoins_keeps_its_domains_and_loses_its_old_key(taught, history):
    token = taught.enrol("north")
    assert len(taught.link.nodes) == 2 and len(taught.link.nodes & history.link.nodes) == 1
    assert problem(taught.get(STUDY, headers=bearer(history.tokens["north"])), 401)["code"] == "token_revoked"
    assert taught.ok("GET", STUDY, token=token)["name"] == "colours"
    assert taught.ok("GET", f"{STUDY}/domains")[0]["id"] == "north/main"


def test_revoking_a_sites_token_shuts_it_out_of_rounds(taught):
    (token,) = [token for token in taught.ok("GET", "/v1/tokens") if token["name"] == "south"]
    taught.ok("DELETE", f"/v1/tokens/{token['id']}")
    assert len(taught.link.nodes) == 1
    assert taught.ended(taught.start_round("south/main"))["error"]["code"] == "site_revoked"

    taught.enrol("south")
    taught.ok("DELETE", f"/v1/tokens/{token['id']}")
    assert [site["revoked"] for site in taught.ok("GET", "/v1/sites")] == [False, False]


def test_offering_again_replaces_the_digest(taught, history, tmp_path):
    north, south = taught.ok("GET", f"{STUDY}/domains")
    assert (north["state"], south["state"]) == ("learned", "offered")
    again = taught.offer("north", history.tokens["north"], write_domain(tmp_path / "new", ["red", "green"], 3))
    assert again["state"] == "changed" and again["digest"] != north["digest"]
    assert taught.ok("GET", f"{STUDY}/domains") == [south, again]


def test_an_offer_must_fit_the_study_and_its_path(taught, history):
    offer, site = {"name": "x", "digest": "0" * 64, "classes": {3: 9}, "left_out": 0}, bearer(history.tokens["north"])
    assert problem(taught.put(f"{STUDY}/domains/x", json=offer, headers=site), 422)["code"] == "label_unknown"
    assert problem(taught.put(f"{STUDY}/domains/y", json=offer, headers=site), 422)["code"] == "request_invalid"


def test_the_audit_log_tells_the_story_in_pages(taught):
    entries = taught.ok("GET", "/v1/audit")
    story = [(entry["actor"], entry["action"]) for entry in entries if entry["action"].startswith(("round", "model"))]
    assert story == [("admin (token 1)", "round.queue"), ("wardround", "model.publish"), ("wardround", "round.end")]
    assert taught.ok("GET", f"/v1/audit?after={entries[2]['id']}&limit=2") == entries[3:5]
