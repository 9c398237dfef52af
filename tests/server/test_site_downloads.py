"""A site may download the published version of a study that it offers a domain to, and no other."""

from tests.server.harness import STUDY, bearer, problem


def test_a_site_gets_only_the_published_version_and_only_while_it_offers(taught, history):
    def download(token, version=1):
        return taught.get(f"{STUDY}/models/{version}/files/model.safetensors", headers=bearer(token))

    south = history.tokens["south"]
    assert download(south).content == taught.get(f"{STUDY}/models/1/files/model.safetensors").content
    assert problem(download(taught.enrol("east")), 403)["code"] == "domain_not_offered"
    taught.ended(taught.start_round("south/main"))
    assert problem(download(south), 403)["code"] == "version_unpublished"
    assert download(south, 2).is_success
    taught.ok("DELETE", f"{STUDY}/domains/main", token=south)
    assert problem(download(south, 2), 403)["code"] == "domain_not_offered"
