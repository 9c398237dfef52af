"""Cloning and archiving."""

from tests.server.harness import STUDY, bearer, problem


def test_a_study_is_cloned_from_what_is_shown(taught, command_at, tmp_path):
    wardround = command_at(taught)
    wardround("study", "add-labels", "colours", 'gr"ün\\', "--alias", "y\x9b2J")
    (tmp_path / "clone.toml").write_text(wardround("study", "show", "colours").out)
    wardround("study", "create", tmp_path / "clone.toml", "--name", "again")
    original, clone = taught.ok("GET", STUDY), taught.ok("GET", "/v1/studies/again")
    assert (clone["labels"], clone["backbone_sha256"]) == (original["labels"], original["backbone_sha256"])
    assert clone["settings"] | {"name": "colours", "labels": []} == original["settings"] | {"labels": []}


def test_an_archived_study_takes_no_domain_and_loses_nothing(taught, history, command_at, red_picture):
    wardround = command_at(taught)
    wardround("study", "archive", "colours")
    assert taught.ok("GET", "/v1/studies") == []
    assert "colours (archived)" in wardround("study", "list", "--all").out
    offer = taught.put(f"{STUDY}/domains/more", json={"name": "more"}, headers=bearer(history.tokens["south"]))
    for refused in offer, taught.post(f"{STUDY}/rounds", json={"domains": ["south/main"]}):
        assert problem(refused, 409)["code"] == "study_archived"
    assert taught.predict(red_picture).json()["label"] == "red"
    taught.withdraw("south")
    wardround("study", "archive", "colours", "--undo")
    taught.ok("PUT", f"{STUDY}/domains/more", {"name": "more"}, history.tokens["south"])
    assert len(taught.ok("GET", "/v1/studies")) == len(taught.audited("study.archive")) == 1
