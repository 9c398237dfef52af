import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.server.harness import STUDY, bearer, problem, study_settings, write_domain
from wardround.protocol.enrolment import Invitation
from wardround.protocol.labels import MAX_LABELS
from wardround.protocol.versions import Versions
from wardround_server.store import sites


def nodes(client):
    with client.service.database.reading() as session:
        return sites.nodes(session, ["east", "north", "south"])


def test_a_study_is_created_once(empty, tiny_backbone):
    created = empty.post("/v1/studies", json=study_settings(tiny_backbone))
    assert created.status_code == 201
    assert [(label["id"], label["name"]) for label in created.json()["labels"]] == [(0, "red"), (1, "green")]
    assert empty.ok("GET", "/v1/studies") == [created.json()]
    assert problem(empty.post("/v1/studies", json=study_settings(tiny_backbone)), 409)["code"] == "study_exists"


def test_a_study_needs_its_backbone(empty, tmp_path):
    refused = empty.post("/v1/studies", json=study_settings(tmp_path / "absent"))
    assert problem(refused, 422)["code"] == "backbone_missing"


def test_a_backbone_that_cannot_work_is_refused_before_there_is_a_study(empty, tiny_backbone, tmp_path):
    damaged = shutil.copytree(tiny_backbone, tmp_path / "damaged")
    (damaged / "model.safetensors").write_bytes(b"half a download")
    assert "model.safetensors is damaged" in empty.post("/v1/studies", json=study_settings(damaged)).text
    refused = empty.post("/v1/studies", json=study_settings(tiny_backbone, size_px=36))
    assert problem(refused, 422)["code"] == "study_invalid"
    assert empty.ok("GET", "/v1/studies") == []


def test_a_known_label_gains_aliases_and_a_code(taught):
    new = [{"name": " RED ", "aliases": ["crimson"], "code": "371240000"}, "Crimson", "<b>grey</b>"]
    labels = taught.ok("POST", f"{STUDY}/labels", {"labels": new})
    assert labels[0] == {"id": 0, "name": "red", "aliases": ["crimson"], "code": "371240000"}
    assert [label["name"] for label in labels] == ["red", "green", "blue", "<b>grey</b>"]


def test_a_refused_list_of_labels_adds_none(taught):
    taught.ok("POST", f"{STUDY}/labels", {"labels": [{"name": "red", "code": "LOCAL:1"}]})
    for labels, code in [
        (["grey", {"name": "lime", "aliases": ["Green"]}], "label_conflict"),
        (["grey", {"name": "red", "code": "LOCAL:2"}], "label_conflict"),
        ([{"name": "grey", "aliases": [str(n) for n in range(33)]}], "too_many_aliases"),
        ([str(n) for n in range(MAX_LABELS)], "too_many_labels"),
    ]:
        assert problem(taught.post(f"{STUDY}/labels", json={"labels": labels}), 409)["code"] == code
    assert len(taught.ok("GET", f"{STUDY}/labels")) == 3


def test_an_invitation_works_once_even_in_a_race(empty, monkeypatch):
    enrolment, together = empty.enrolment("east"), threading.Barrier(6)
    monkeypatch.setattr(Versions, "require_same", lambda *_: together.wait(60))
    with ThreadPoolExecutor(6) as pool:
        responses = list(pool.map(lambda _: empty.post("/v1/sites", json=enrolment), range(6)))
    assert sorted(response.status_code for response in responses) == [201] + [403] * 5
    assert list(nodes(empty)) == ["east"]
    assert problem(empty.post("/v1/sites", json=enrolment), 403)["code"] == "invitation_used"


def test_an_invitation_pins_the_coordinators_authority(empty):
    invitation = Invitation.from_text(empty.ok("POST", "/v1/invitations", {"site": "east"})["invitation"])
    assert invitation.ca_pem == empty.service.state.ca_file.read_text() and not invitation.public_authorities


def test_a_key_that_is_none_or_another_sites_is_refused_and_keeps_the_invitation(empty):
    empty.ok("POST", "/v1/sites", east := empty.enrolment("east"))
    west = empty.enrolment("west")
    for key in "no key", east["public_key_pem"]:
        assert problem(empty.post("/v1/sites", json=west | {"public_key_pem": key}), 422)["code"] == "key_invalid"
    assert empty.ok("POST", "/v1/sites", west)["site"] == "west"


def test_an_expired_or_replaced_invitation_is_refused(empty):
    replaced, expired = empty.enrolment("east"), empty.enrolment("east", expires_in_days=1e-12)
    assert problem(empty.post("/v1/sites", json=replaced), 403)["code"] == "invitation_unknown"
    assert problem(empty.post("/v1/sites", json=expired), 403)["code"] == "invitation_expired"
    assert not nodes(empty)


def test_another_release_is_refused_by_name_and_keeps_its_invitation(empty):
    enrolment = empty.enrolment("east")
    newer = enrolment | {"versions": enrolment["versions"] | {"preprocessing": 99}}
    assert problem(empty.post("/v1/sites", json=newer), 409)["code"] == "preprocessing_mismatch"
    assert empty.ok("POST", "/v1/sites", enrolment)["site"] == "east"


def test_a_site_that_rejoins_keeps_its_domains_and_loses_its_old_key(taught, history):
    before, token = nodes(taught), taught.enrol("north")
    assert [site for site, node in nodes(taught).items() if node != before[site]] == ["north"]
    assert problem(taught.get(STUDY, headers=bearer(history.tokens["north"])), 401)["code"] == "token_revoked"
    assert taught.ok("GET", STUDY, token=token)["name"] == "colours"
    assert taught.ok("GET", f"{STUDY}/domains")[0]["id"] == "north/main"


def test_revoking_a_sites_token_shuts_it_out_of_rounds(taught):
    (token,) = [token for token in taught.ok("GET", "/v1/tokens") if token["name"] == "south"]
    taught.ok("DELETE", f"/v1/tokens/{token['id']}")
    assert list(nodes(taught)) == ["north"]
    assert problem(taught.post(f"{STUDY}/rounds", json={"domains": ["south/main"]}), 409)["code"] == "site_revoked"

    taught.enrol("south")
    taught.ok("DELETE", f"/v1/tokens/{token['id']}")
    assert [site["revoked"] for site in taught.ok("GET", "/v1/sites")] == [False, False]


def test_a_revoked_site_is_out_of_its_running_round_and_loses_its_invitation(taught, history):
    number, spare = taught.held("south/main"), taught.enrolment("south")
    assert taught.ok("DELETE", "/v1/sites/south")["studies"] == []
    error = taught.ended(number)["error"]
    assert error["code"] == "site_revoked" and "south" in error["cause"]
    assert problem(taught.get(STUDY, headers=bearer(history.tokens["south"])), 401)["code"] == "token_revoked"
    assert problem(taught.post("/v1/sites", json=spare), 403)["code"] == "invitation_unknown"
    assert problem(taught.delete("/v1/sites/nobody"), 404)["code"] == "site_not_found"


def test_a_domain_takes_part_only_while_it_is_approved(taught, history):
    running, queued = taught.held("north/main"), taught.start_round("south/main")
    taught.ok("PUT", f"{STUDY}/domains/main", {"name": "main"}, history.tokens["south"])
    assert taught.states()["south/main"] == "offered"
    refusal = problem(taught.post(f"{STUDY}/rounds", json={"domains": ["south/main"]}), 409)
    assert refusal["code"] == "not_approved" and "wardround site approve" in refusal["remedy"]
    taught.link.go.set()
    assert taught.ended(running)["state"] == "succeeded"
    assert taught.ended(queued)["error"]["code"] == "not_approved"
    assert {task.domain.site for task in taught.link.tasks} == {"north"}


def test_offering_again_replaces_the_digest(taught, history, tmp_path):
    north, south = taught.ok("GET", f"{STUDY}/domains")
    assert (north["state"], south["state"]) == ("in_model", "approved")
    again = taught.offer("north", history.tokens["north"], write_domain(tmp_path / "new", ["red", "green"], 3))
    assert again["state"] == "changed" and again["digest"] != north["digest"]
    assert taught.ok("GET", f"{STUDY}/domains") == [south, again]


def test_an_offer_must_fit_the_study_and_its_path(taught, history):
    offer = {"name": "x", "approved": True, "digest": "0" * 64, "classes": {3: 9}}
    site = bearer(history.tokens["north"])
    assert problem(taught.put(f"{STUDY}/domains/x", json=offer, headers=site), 422)["code"] == "label_unknown"
    assert problem(taught.put(f"{STUDY}/domains/y", json=offer, headers=site), 422)["code"] == "request_invalid"
