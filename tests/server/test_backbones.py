"""The coordinator serves each study's backbone."""

import shutil

from tests.drdn.tiny import TINY
from tests.server.harness import STUDY, bearer, problem, study_settings


def test_a_site_gets_the_files_that_the_study_pins_and_no_other(taught, history, tiny_backbone):
    as_site = bearer(history.tokens["south"])
    names = taught.get(f"{STUDY}/backbone", headers=as_site).json()
    assert names == ["config.json", "model.safetensors"]
    for name in names:
        assert taught.get(f"{STUDY}/backbone/{name}", headers=as_site).content == (tiny_backbone / name).read_bytes()
    assert problem(taught.get(f"{STUDY}/backbone/preprocessor_config.json"), 404)["code"] == "file_not_found"
    assert problem(taught.get(f"{STUDY}/backbone/admin.token"), 422)["code"] == "request_invalid"
    taught.ok("POST", "/v1/studies", {"name": "new", "kind": "image", "size_px": 32, "method": "drdn", "drdn": TINY})
    assert taught.ok("GET", "/v1/studies/new/backbone") == []


def test_files_that_have_changed_are_not_served_and_only_the_log_names_their_folder(
    empty, tiny_backbone, tmp_path, caplog
):
    folder = shutil.copytree(tiny_backbone, tmp_path / "private-folder")
    with (folder / "config.json").open("a") as config:
        config.write(" ")
        config.flush()
        empty.ok("POST", "/v1/studies", study_settings(folder))
        config.write(" ")
    refusal = empty.get(f"{STUDY}/backbone/config.json")
    assert problem(refusal, 503)["code"] == "backbone_missing"
    assert "private-folder" not in refusal.text
    assert "private-folder" in caplog.text
