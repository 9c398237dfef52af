"""What cannot be undone is checked first, and a label can be corrected."""

import pytest

from tests.server.harness import STUDY, problem, study_settings
from wardround.protocol.replies import Failure


def obstacles(client):
    return {domain["site"]: domain["obstacle"] for domain in client.ok("GET", f"{STUDY}/domains")}


def test_slips_are_refused_wherever_they_are_typed(taught, tiny_backbone):
    def create(**settings):
        return taught.post("/v1/studies", json=study_settings(tiny_backbone, **{"name": "new"} | settings))

    coded = {"name": "grey", "code": "371253002"}
    slips = {
        "several labels": ["melanoma, nevus"],
        "reads as several": ["melanoma; nevus"],
        "no SNOMED CT": [{"name": "grey", "code": "not a code"}],
        "is no SNOMED": [{"name": "grey", "code": "SCT:12"}],
        "could not tell the two apart": [coded, {"name": "pink", "code": "sct: 371253002"}],
    }
    for said, labels in slips.items():
        assert said in create(labels=labels).json()["cause"]
        assert said in taught.post(f"{STUDY}/labels", json={"labels": labels}).json()["cause"]
    assert "DX for an X-ray" in problem(create(modality="xray"), 422)["remedy"]
    assert "^" not in problem(create(modality="x-ray"), 422)["cause"]
    assert problem(create(name="Colours"), 409)["code"] == "study_exists"
    taught.enrolment("east")
    for twin in "North", "EAST":
        assert problem(taught.post("/v1/invitations", json={"site": twin}), 409)["code"] == "site_exists"
    assert [len(study["labels"]) for study in taught.ok("GET", "/v1/studies")] == [3]


def test_open_invitations_are_listed_and_cancelled_without_ending_a_key(taught, command_at):
    wardround = command_at(taught)
    again = taught.enrolment("north")
    taught.enrolment("east")
    taught.enrolment("late", expires_in_days=1e-12)
    assert [each["site"] for each in taught.ok("GET", "/v1/invitations")] == ["east", "north"]
    listed = wardround("study", "invitations", "--cancel", "north").out
    assert "east" in listed and "north" not in listed
    assert problem(taught.post("/v1/sites", json=again), 403)["code"] == "invitation_unknown"
    assert not any(site["revoked"] for site in taught.ok("GET", "/v1/sites"))


def test_a_corrected_label_keeps_its_id_and_its_versions_reports(taught, command_at, red_picture):
    wardround = command_at(taught)
    wardround("study", "correct-label", "colours", "RED", "--code", "371240000", "--alias", "rot")
    assert obstacles(taught) == {"north": None, "south": None}
    said = wardround("study", "correct-label", "colours", "red", "--name", "crimson", "--alias", "")
    assert "north/main, south/main" in said.err
    assert taught.ok("GET", f"{STUDY}/labels")[0] == {
        "id": 0,
        "name": "crimson",
        "aliases": ["red"],
        "code": "371240000",
    }
    report = taught.post(f"{STUDY}/predictions?format=fhir", files={"file": red_picture.read_bytes()}).json()
    assert report["conclusionCode"][0]["coding"][0]["code"] == "371240000"
    for name in "red", "Blue":
        assert problem(taught.put(f"{STUDY}/labels/1", json={"name": name}), 409)["code"] == "label_conflict"
    assert problem(taught.put(f"{STUDY}/labels/3", json={"name": "grey"}), 404)["code"] == "label_not_found"


@pytest.mark.parametrize("refusal", ["domain_changed", "not_approved"])
def test_a_domain_that_would_not_answer_says_why_until_it_is_offered_again(
    taught, history, monkeypatch, tmp_path, refusal
):
    monkeypatch.setattr(taught.link, "_perform", lambda *_: Failure(code=refusal))
    assert taught.ended(taught.start_round("south/main"))["error"]["code"] == refusal
    assert obstacles(taught)["south"] == refusal
    offer = {"name": "main", "approved": True, "digest": "5f" * 32, "max_labels": 3}
    assert taught.ok("PUT", f"{STUDY}/domains/main", offer, history.tokens["south"])["obstacle"] is None
    taught.ok("POST", f"{STUDY}/labels", {"labels": ["grey"]})
    taught.ok("DELETE", "/v1/sites/north")
    assert obstacles(taught) == {"north": "site_revoked", "south": "not_approved"}
