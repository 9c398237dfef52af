"""A site may download the published version if it has taught it, and no other."""

from tests.server.harness import STUDY, bearer, problem


def test_a_site_gets_only_the_published_version_and_only_if_it_taught_it(taught, history):
    def download(site, version):
        return taught.get(f"{STUDY}/models/{version}/files/model.safetensors", headers=bearer(history.tokens[site]))

    assert download("north", 1).content == taught.get(f"{STUDY}/models/1/files/model.safetensors").content
    assert problem(download("south", 1), 403)["code"] == "site_not_in_model"
    taught.ended(taught.start_round("south/main"))
    assert problem(download("north", 1), 403)["code"] == "version_unpublished"
    assert download("south", 2).is_success
    taught.ok("DELETE", f"{STUDY}/domains/main", token=history.tokens["south"])
    assert download("south", 2).is_client_error
