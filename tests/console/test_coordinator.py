"""The coordinator's journey in Chromium, by keyboard."""

import re

from fastapi.responses import HTMLResponse
from playwright.sync_api import expect

from tests.console.harness import (
    LABELS,
    MARKUP,
    PAGES,
    button,
    check_page,
    follow,
    link,
    listening,
    press,
    type_in,
    write_site,
)
from tests.server.harness import STUDY
from wardround.protocol.enrolment import Invitation
from wardround.protocol.results import Verdict
from wardround.protocol.versions import Versions
from wardround_client.state import NodeKey
from wardround_server import computing

TRIAL = "/v1/studies/trial"


def create_study(page, hub, backbone):
    follow(page, link(page, "New study"))
    type_in(page, "Name", "my trial")
    type_in(page, "Labels", "red\n\ngreen\n")
    press(page, page.get_by_text("Inputs and preprocessing"))
    type_in(page, "Size in pixels", "32")
    press(page, page.get_by_label("Training may swap left and right"), "Space")
    press(page, page.get_by_text("Model and training"))
    for label, text in {"Backbone": str(backbone), "Epochs": "one", "Max rank": "4"}.items():
        type_in(page, label, text)
    press(page, button(page, "Create study"))
    expect(page.get_by_role("alert")).to_contain_text("Name: Use 1 to 64")
    assert page.locator("[aria-invalid]").evaluate_all("all => all.map(each => each.value)") == ["my trial", "one"]
    check_page(page)
    type_in(page, "Name", "trial")
    type_in(page, "Epochs", "1")
    follow(page, button(page, "Create study"))
    settings = hub.ok("GET", TRIAL)["settings"]
    assert (settings["size_px"], settings["may_mirror"], settings["recipe"]["epochs"]) == (32, True, 1)

    follow(page, link(page, "Labels"))
    for label, text in {"Name": MARKUP, "Code": "405738005", "Aliases": "navy\nRed"}.items():
        type_in(page, label, text)
    press(page, button(page, "Add label"))
    expect(page.get_by_role("alert")).to_contain_text("Red")
    type_in(page, "Aliases", "navy")
    press(page, button(page, "Add label"))
    expect(page.get_by_role("rowheader")).to_have_text(list(LABELS.values()))
    assert hub.ok("GET", f"{TRIAL}/labels")[2] == {"id": 2, "name": MARKUP, "aliases": ["navy"], "code": "405738005"}
    check_page(page)


def invite(page, hub, monkeypatch):
    follow(page, link(page, "Sites"))
    type_in(page, "Site name", MARKUP)
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("Site name: Use 1 to 64")
    expect(page.get_by_label("Site name")).to_have_value(MARKUP)
    check_page(page)
    type_in(page, "Site name", "st-marys")
    page.keyboard.press("Enter")
    expect(shown := page.get_by_label("Invitation for st-marys")).to_be_focused()
    secret = Invitation.from_text(shown.input_value()).secret
    enrolment = {"secret": secret, "public_key_pem": NodeKey().public_pem, "versions": Versions().model_dump()}
    monkeypatch.setattr(hub.link, "online_nodes", hub.service.enrolled_nodes)
    token = hub.ok("POST", "/v1/sites", enrolment)["token"]
    expect(page.get_by_role("row", name="st-marys")).to_contain_text("Online")
    check_page(page)
    return token


def start_round(page, domain, number):
    press(page, page.get_by_role("checkbox", name=domain), "Space")
    press(page, button(page, "Start a round"))
    return page.get_by_role("article", name=f"Round {number}")


def test_from_a_new_study_to_a_rollback(hub, visit, tiny_backbone, tmp_path, monkeypatch):
    issued = hub.ok("POST", "/v1/tokens", {"name": MARKUP, "role": "coordinator"})
    page, audited = visit(hub.url, issued["token"]), hub.ok("GET", "/v1/audit?limit=1000")[-1]["id"]
    check_page(page)
    create_study(page, hub, tiny_backbone)
    st_marys = invite(page, hub, monkeypatch)
    hub.offer("st-marys", st_marys, write_site(tmp_path / "a", LABELS, 3), "trial")
    hub.offer("bay", hub.enrol("bay"), write_site(tmp_path / "b", ["red", "green"], 4), "trial")

    page.goto(f"{hub.url}/console/studies/trial/rounds")
    expect(page.get_by_role("row", name="st-marys/main")).to_contain_text(MARKUP)
    press(page, button(page, "Start a round"))
    expect(page.get_by_role("alert")).to_contain_text("Tick one or more domains")
    hub.link.go.clear()
    try:
        first = start_round(page, "st-marys/main", 1)
        expect(first.get_by_role("progressbar", name="st-marys/main: training, 1 of 4")).to_be_visible()
        check_page(page)
        press(page, button(page, "Cancel round 1"))
        expect(first).to_contain_text(f"{MARKUP} (token {issued['id']}) cancelled the round")
        second = start_round(page, "st-marys/main", 2)
        expect(second).to_contain_text("Running")
        press(page, ticked := page.get_by_role("checkbox", name="bay/main"), "Space")
    finally:
        hub.link.go.set()
    expect(second).to_contain_text("Succeeded")
    offered = page.get_by_role("table", name="Offered domains")
    expect(offered.get_by_role("row", name="st-marys/main")).to_contain_text("In the model")
    expect(ticked).to_be_checked()
    expect(ticked).to_be_focused()

    run_round, verdict = computing.run_round, Verdict(accepted=False, candidate="merged", reason="It lost 30 points.")
    monkeypatch.setattr(
        computing, "run_round", lambda *given: run_round(*given).model_copy(update={"verdict": verdict})
    )
    press(page, button(page, "Start a round"))
    expect(page.get_by_role("article", name="Round 3")).to_contain_text("Rejected")
    changes = page.get_by_role("table", name="Test accuracy before and after round 3")
    expect(changes.get_by_role("row", name="bay/main")).to_contain_text("new in this round")
    expect(changes.get_by_role("row", name="st-marys/main").get_by_role("cell")).to_have_text(
        [re.compile(r"% \d+ of \d+"), re.compile(r"% \d+ of \d+"), re.compile(r"\d\.\d")]
    )
    check_page(page)

    follow(page, link(page, "Versions"))
    check_page(page)
    follow(page, button(page, "Compare versions"))
    expect(page.get_by_role("heading", level=1)).to_have_text("Version 2 and version 3")
    expect(page.get_by_role("row", name="bay/main")).to_contain_text("not in it")
    check_page(page)
    follow(page, link(page, "Version 3"))
    expect(page.get_by_role("table", name="Adapter ranks of bay/main")).to_be_visible()
    check_page(page)

    follow(page, link(page, "Versions"))
    press(page, button(page, "Publish version 3"))
    expect(page.get_by_label("Reason to override the gate")).to_be_focused()
    page.keyboard.insert_text("Agreed with <both> sites")
    page.keyboard.press("Enter")
    expect(page.locator("#study")).to_contain_text("Version 3 is published")
    press(page, button(page, "Roll back to version 2"))
    expect(page.locator("#study")).to_contain_text("Version 2 is published")

    entries = [each for each in hub.ok("GET", f"/v1/audit?after={audited}") if each["actor"].startswith(MARKUP)]
    assert [entry["action"] for entry in entries] == [
        *("study.create", "label.set", "label.set", "label.set", "site.invite"),
        *("round.queue", "round.cancel", "round.queue", "round.queue", "model.publish", "model.rollback"),
    ]
    assert entries[-2]["detail"]["override_reason"] == "Agreed with <both> sites"

    hub.ok("POST", f"{TRIAL}/models/3/purge")
    page.reload()
    expect(page.get_by_role("article", name="Version 3")).to_contain_text("Purged")
    expect(page.get_by_role("columnheader")).to_have_text(["Site/domain", "Version 2", "Version 3"])

    hub.ended(hub.start_round("st-marys/main", study="trial"), "trial")
    hub.offer("st-marys", st_marys, write_site(tmp_path / "c", LABELS, 5), "trial")
    follow(page, link(page, "Rounds"))
    expect(start_round(page, "st-marys/main", 5)).to_contain_text("Rejected")
    hub.ok("POST", f"{TRIAL}/models/5/publish", {"override_reason": "Its new cases are better"})
    expect(button(page, "Purge versions 2, 4")).to_be_visible()
    check_page(page)
    assert not any("purged_at" in hub.ok("GET", f"{TRIAL}/models/{number}") for number in (2, 4))
    press(page, button(page, "Purge versions 2, 4"))
    expect(page.get_by_text("You purged versions 2, 4.")).to_be_visible()
    assert ["purged_at" in each for each in hub.ok("GET", f"{TRIAL}/models")] == [True, True, True, False]


def test_a_form_on_another_origin_changes_nothing_and_a_revoked_token_loses_no_typing(hub, visit):
    issued = hub.ok("POST", "/v1/tokens", {"name": "leaver", "role": "coordinator"})
    page = visit(f"{hub.url}{PAGES}/labels", issued["token"])
    # Another port is the same site, so the browser does send the cookie.
    form = f'<form method="post" action="{hub.url}{STUDY}/models/1/publish"><button>Go</button></form>'
    with listening(HTMLResponse(form), hub.service.state) as elsewhere, page.context.new_page() as other:
        other.goto(elsewhere)
        follow(other, button(other, "Go"))
        expect(other.locator("body")).to_contain_text("cross_site_request")
    assert hub.published() == 2

    hub.ok("DELETE", f"/v1/tokens/{issued['id']}")
    type_in(page, "Name", "violet")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("revoked the token")
    expect(link(page, "Sign in on a new tab")).to_be_visible()
    expect(page.get_by_label("Name")).to_have_value("violet")
