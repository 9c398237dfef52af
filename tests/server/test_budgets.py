"""What the coordinator knows of each domain's budget, and what it does when one runs out."""

import pytest

from tests.server.harness import STUDY, problem
from wardround.protocol.replies import Failure, Scores
from wardround_client.consent.policy import DEFAULT_POLICY


def say_left(client, history, site, answers):
    """As the site does when it approves."""
    offer = client.offer(site, history.tokens[site], history.root / site)
    fields = {name: offer[name] for name in ("name", "approved", "refreshes", "digest", "classes", "left_out")}
    client.ok("PUT", f"{STUDY}/domains/main", fields | {"answers_left": answers}, history.tokens[site])


def left(client):
    return {domain["site"]: domain["answers_left"] for domain in client.ok("GET", f"{STUDY}/domains")}


@pytest.fixture
def north_runs_out(taught, monkeypatch):
    """North refuses to compare, and south has 20 answers left once it has scored."""
    perform = taught.link._perform

    def within_budget(nodes, watcher, task):
        if (task.domain.site, task.request.step) == ("north", "compare"):
            return Failure(code="budget_spent")
        reply = perform(nodes, watcher, task)
        return reply.model_copy(update={"answers_left": 20}) if isinstance(reply, Scores) else reply

    monkeypatch.setattr(taught.link, "_perform", within_budget)


def test_a_round_in_which_a_budget_ends_says_so_and_the_next_is_warned(taught, north_runs_out, command_at):
    command = command_at(taught)
    printed = command("round", "start", "colours", "south/main")
    assert "Version 2 is published" in printed.out and "The budget of north/main has run out" in printed.out
    assert left(taught) == {"north": 0, "south": 20}
    page = taught.get("/console/studies/colours/rounds").text
    assert '<p class="notice warning">The budget of north/main' in page and page.count("Running out") == 2
    assert command("study", "domains", "colours").out.splitlines()[-1].split()[-1] == "20"
    warned = " ".join(command("round", "start", "colours", "south/main", "--no-watch").err.split())
    assert "north/main has 0 answer(s) left" in warned and "south/main has 20 answer(s) left" in warned


def test_a_rebuild_that_a_budget_cannot_pay_for_asks_nobody(taught, history):
    assert taught.ended(taught.start_round("south/main"))["note"] is None
    approvals = len(taught.audited("domain.approve"))
    taught.link.tasks.clear()
    say_left(taught, history, "north", 15)
    say_left(taught, history, "south", 8)
    refusal = problem(taught.post(f"{STUDY}/rebuilds"), 409)
    assert refusal["code"] == "budget_spent" and "north/main may need 16 answers, and has 15" in refusal["cause"]
    assert "south" not in refusal["cause"] and not taught.link.tasks
    say_left(taught, history, "north", 16)
    assert taught.ended(taught.ok("POST", f"{STUDY}/rebuilds")["number"])["state"] == "succeeded"
    asked = [task.domain.site for task in taught.link.tasks]
    assert asked.count("north") <= 16 and asked.count("south") <= 8
    assert len(taught.audited("domain.approve")) == approvals, "a budget is no new approval"


def test_a_queued_rebuild_looks_at_the_budgets_again_as_it_starts(taught, north_runs_out):
    taught.held("south/main")
    number = taught.ok("POST", f"{STUDY}/rebuilds")["number"]
    taught.link.go.set()
    assert taught.ended(number)["error"]["code"] == "budget_spent"
    assert number not in {task.round for task in taught.link.tasks}


def test_model_show_gives_each_domains_policy_and_why_nobody_trained(taught, history, tmp_path, command_at):
    taught.link.site_states = tmp_path / "sites"
    taught.link.policies = dict.fromkeys(("north", "south"), DEFAULT_POLICY)
    assert taught.ended(taught.start_round("south/main"))["error"] is None
    printed = " ".join(command_at(taught)("model", "show", "colours").out.split())
    assert "south/main 36 0 standard" in printed and "Nobody trained an adapter, because" in printed
