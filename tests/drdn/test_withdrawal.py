"""The real service, with sites in this process. North taught version 1 and south version 2."""

import pytest

from tests.drdn.tiny import TINY
from tests.server.harness import STUDY, InProcessLink, coordinator, write_domain, write_picture

SETTINGS = {"kind": "image", "size_px": 32, "method": "drdn", "drdn": TINY, "labels": ["red", "green", "blue"]}


@pytest.fixture
def client(tmp_path):
    with coordinator(tmp_path / "state", InProcessLink(tmp_path / "sites")) as client:
        client.ok("POST", "/v1/studies", SETTINGS | {"name": "colours"})
        client.tokens = {site: client.enrol(site) for site in ("north", "south")}
        for seed, (site, colours) in enumerate({"north": ["red", "green"], "south": ["green", "blue"]}.items()):
            client.offer(site, client.tokens[site], write_domain(tmp_path / site, colours, seed))
            assert client.ended(client.start_round(f"{site}/main"))["state"] == "succeeded"
        yield client


def test_a_withdrawal_gives_the_network_of_a_study_that_the_site_never_joined(client, tmp_path):
    client.link.offline.add("north")
    version = client.version(client.ended(client.withdraw("north")["number"])["version"])
    assert (client.kept(), version["traces"], version["published"]) == ([3], [], True)
    assert client.predict(write_picture(tmp_path / "case.png", "blue", seed=9)).json()["label"] == "blue"

    client.ok("POST", "/v1/studies", SETTINGS | {"name": "never"})
    client.offer("south", client.tokens["south"], tmp_path / "south", study="never")
    client.ended(client.start_round("south/main", study="never"), study="never")
    assert client.ok("GET", "/v1/studies/never/models/1")["weights_sha256"] == version["weights_sha256"]


def test_a_withdrawal_that_cannot_train_again_takes_the_network_out_of_use(client):
    client.link.offline.add("south")
    assert client.ended(client.withdraw("north")["number"])["error"]["code"] == "site_offline"
    assert client.published() is None
    client.link.offline.clear()
    assert client.ended(client.withdraw("north")["number"])["version"] == client.published() == 4


def test_a_domain_that_is_sent_again_with_other_cases_starts_the_network_anew(client, tmp_path):
    client.offer("north", client.tokens["north"], write_domain(tmp_path / "corrected", ["red", "green"], seed=7))
    client.link.tasks.clear()
    assert client.ended(client.start_round("north/main"))["state"] == "succeeded"
    lessons = [
        (task.domain.site, bool(task.request.weights)) for task in client.link.tasks if task.request.step == "teach"
    ]
    assert lessons == [("south", False), ("north", True)]
    listed = client.ok("GET", f"{STUDY}/models")
    assert [bool(version["superseded"]) for version in listed] == [True, True, False] and listed[2]["traces"] == []
