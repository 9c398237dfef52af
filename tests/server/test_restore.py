"""A coordinator that is restored from a backup in which north has taught version 1."""

import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from tests.operations.databases import database_url
from tests.server.harness import STUDY, bearer, coordinator, problem, wait_for
from wardround.protocol.enrolment import Enrolled, Invitation
from wardround.rest.client import Client
from wardround_client import running
from wardround_client.state import NodeKey, Offered, SiteState
from wardround_client.work.jobs import Jobs
from wardround_server.state import StateFolder
from wardround_server.store import backup


@pytest.fixture
def restored(taught, history, tmp_path):
    backup.back_up(taught.service.state, tmp_path / "backup.zip")

    @contextmanager
    def restore(name="restored"):
        backup.restore(tmp_path / "backup.zip", StateFolder(tmp_path / name, database_url(tmp_path / name)))
        with coordinator(tmp_path / name, history.new_link()) as client:
            client.ok("POST", "/v1/sites/south/confirm", {}, history.tokens["south"])
            yield client

    return restore


def confirm(client, token, hours_ago=0, offered_again=False):
    at = (datetime.now(UTC) - timedelta(hours=hours_ago)).isoformat()
    withdrawals = [
        {"study": study, "name": "main", "at": at, "offered_again": offered_again} for study in ("colours", "unknown")
    ]
    return client.ok("POST", "/v1/sites/north/confirm", {"withdrawals": withdrawals}, token)["missed"]


def test_a_round_waits_for_the_sites_word_and_then_goes_on_without_what_it_withdrew(restored, history):
    with restored() as client:
        number = client.start_round("south/main")
        waiting = client.round_when(number, lambda round_: round_["note"])
        assert waiting["progress"][0]["waiting"]["site"] == "north" and not client.link.tasks
        assert confirm(client, history.tokens["north"]) == ["colours/north/main"]
        version = client.version(client.ended(number)["version"])
        assert [result["domain"]["site"] for result in version["domains"]] == ["south"]
        assert client.kept() == [number] and confirm(client, history.tokens["north"]) == []


def test_a_running_site_repeats_its_withdrawal_to_each_coordinator_that_it_meets(
    restored, taught, history, tmp_path, monkeypatch
):
    site, token, hubs = SiteState(tmp_path / "site"), history.tokens["north"], [taught]
    invitation = Invitation(url="https://hub", site="north", secret="", ca_pem="")
    site.prepare_to_join(invitation)
    site.join(invitation, NodeKey(), Enrolled(site="north", token=token))
    site.record(offered := Offered(study="colours", name="main", folder=tmp_path / "scans", pixels="none"))

    def request(method, path, headers=None, **options):
        return hubs[-1].request(method, path, headers=(headers or {}) | bearer(token), **options).json()

    connection = SimpleNamespace(url="https://hub", request=request, close=lambda: None)
    monkeypatch.setattr("wardround_client.coordinator._client", lambda _: Client(connection))
    node, stopping = SimpleNamespace(connected_since=None), threading.Event()
    threading.Thread(target=running._keep_in_step, args=[site, node, Jobs(None), stopping], daemon=True).start()
    try:
        site.withdraw(offered)
        wait_for(lambda: taught.states()["north/main"] == "withdrawn" and not site.untold_withdrawals(), "the news")
        with restored() as client:
            hubs.append(client)
            node.connected_since = 1
            wait_for(lambda: client.states()["north/main"] == "withdrawn", "the news to be repeated")
            assert client.kept() == [] and client.audited("site.confirm")[-1]["subject"] == "north"
    finally:
        stopping.set()
    with site.ledger() as ledger:
        assert [sent.step for sent in ledger.departures()] == ["withdrawal", "confirmation"]


def test_nothing_is_built_on_a_silent_site_until_a_coordinator_vouches_for_it(restored, history, monkeypatch):
    monkeypatch.setattr("wardround_server.sequencer.attempt.WORD_WAIT_S", 0)
    with restored() as client:
        problem(client.post("/v1/sites/north/confirm", json={}, headers=bearer(history.tokens["south"])), 403)
        error = client.ended(client.start_round("south/main"))["error"]
        assert error["code"] == "site_unconfirmed" and "study confirm-site north" in error["remedy"]
        client.ok("POST", "/v1/sites/north/confirm", {})
        assert client.ended(client.start_round("south/main"))["state"] == "succeeded"
        assert client.audited("site.confirm")[-1]["actor"].startswith("admin")
        assert confirm(client, history.tokens["north"]) == ["colours/north/main"], "the site's word still wins"


@pytest.mark.parametrize(("hours_ago", "state"), [(0, "withdrawn"), (9, "in_model")])
def test_a_domain_that_was_offered_again_loses_only_a_release_from_before_its_withdrawal(
    restored, taught, history, hours_ago, state
):
    with restored() as client:
        for each in client, taught:
            confirm(each, history.tokens["north"], hours_ago, offered_again=True)
        assert (client.states()["north/main"], taught.states()["north/main"]) == (state, "in_model")


def test_no_number_is_used_twice_however_often_a_backup_is_restored(restored, taught, monkeypatch):
    def queued(client):
        client.link.go.clear()
        return [client.start_round("south/main") for _ in range(3)]

    used = [1, *queued(taught)]
    for seconds in 1, 5, 86400:
        later = datetime.now(UTC) + timedelta(seconds=seconds)
        clock = SimpleNamespace(now=lambda _, later=later: later, fromisoformat=datetime.fromisoformat)
        monkeypatch.setattr(backup, "datetime", clock)
        with restored(f"after-{seconds}") as client:
            used += queued(client)
            assert [each["number"] for each in client.ok("GET", f"{STUDY}/rounds")] == [1, *used[-3:]]
    assert used == sorted(set(used))
