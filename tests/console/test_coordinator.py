"""The coordinator's journey in Chromium, by keyboard."""

import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub.constants
from fastapi.responses import HTMLResponse
from playwright.sync_api import expect
from sqlalchemy import update

from tests.console.harness import (
    LABELS,
    MARKUP,
    PAGES,
    button,
    check_page,
    check_words,
    come_back_to,
    follow,
    link,
    listening,
    press,
    type_in,
    write_site,
)
from tests.server.harness import STUDY, study_settings
from wardround.protocol.enrolment import Invitation
from wardround.protocol.results import Verdict
from wardround.protocol.versions import Versions
from wardround_client.state import NodeKey
from wardround_server import computing
from wardround_server.store.tables import SiteRow

TRIAL = "/v1/studies/trial"


def create_study(page, hub, backbone):
    follow(page, link(page, "New study"))
    type_in(page, "Name", "my trial")
    type_in(page, "Labels", "red\n\ngreen\n")
    type_in(page, "Subgroups", "sex = F, M\nage < 50, 70")
    press(page, page.get_by_text("Inputs and preprocessing"))
    type_in(page, "Size in pixels", "32")
    press(page, page.get_by_label("Training may swap left and right"), "Space")
    press(page, page.get_by_text("Model and training"))
    for label, text in {"Backbone": str(backbone), "Epochs": "one", "Max rank": "4"}.items():
        type_in(page, label, text)
    press(page, button(page, "Create study"))
    expect(page.get_by_role("alert")).to_contain_text("Name: Use 1 to 64")
    expect(page.get_by_role("alert")).to_contain_text("Epochs: Give a whole number")
    assert page.locator("[aria-invalid]").evaluate_all("all => all.map(each => each.value)") == ["my trial", "one"]
    check_page(page)
    type_in(page, "Name", "trial")
    type_in(page, "Epochs", "1")
    follow(page, button(page, "Create study"))
    settings = hub.ok("GET", TRIAL)["settings"]
    assert (settings["size_px"], settings["may_mirror"], settings["recipe"]["epochs"]) == (32, True, 1)
    assert [(each["values"], each["cuts"]) for each in settings["subgroups"]] == [(["F", "M"], []), ([], [50, 70])]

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
    expect(shown := page.get_by_label("Invitation for st-marys", exact=True)).to_be_focused()
    secret = Invitation.from_text(shown.input_value()).secret
    enrolment = {"secret": secret, "public_key_pem": NodeKey().public_pem, "versions": Versions().model_dump()}
    monkeypatch.setattr(hub.link, "online_nodes", hub.service.enrolled_nodes)
    token = hub.ok("POST", "/v1/sites", enrolment)["token"]
    come_back_to(page)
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

    fit_again, verdict = computing.fit_again, Verdict(accepted=False, candidate="merged", reason="It lost 30 points.")
    monkeypatch.setattr(
        computing, "fit_again", lambda *given: fit_again(*given).model_copy(update={"verdict": verdict})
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
    come_back_to(page)
    expect(page.get_by_role("article", name="Version 3")).to_contain_text("Purged")
    expect(page.get_by_role("button", name=re.compile("version 3|Compare"))).to_have_count(0)
    expect(page.get_by_role("columnheader")).to_have_text(["Site/domain", "Version 2", "Version 3"])

    hub.ended(hub.start_round("st-marys/main", study="trial"), "trial")
    hub.offer("st-marys", st_marys, write_site(tmp_path / "c", LABELS, 5), "trial")
    follow(page, link(page, "Rounds"))
    third = page.get_by_role("article", name="Round 3")
    expect(third).to_contain_text(re.compile("published version 3 all the same.*Version 3 is purged", re.DOTALL))
    assert not third.get_by_role("link").count() and "not publish" not in third.inner_text()
    expect(start_round(page, "st-marys/main", 5)).to_contain_text("Rejected")
    hub.ok("POST", f"{TRIAL}/models/5/publish", {"override_reason": "Its new cases are better"})
    come_back_to(page)
    expect(button(page, "Purge versions 2, 4")).to_be_visible()
    check_page(page)
    assert not any("purged_at" in hub.ok("GET", f"{TRIAL}/models/{number}") for number in (2, 4))
    press(page, button(page, "Purge versions 2, 4"))
    expect(page.get_by_text("You purged versions 2, 4.")).to_be_visible()
    assert ["purged_at" in each for each in hub.ok("GET", f"{TRIAL}/models")] == [True, True, True, False]

    follow(page, link(page, "Labels"))
    press(page, page.get_by_text("Correct red"))
    press(page, page.get_by_label("Corrected name").first, "Control+a")
    page.keyboard.insert_text("crimson")
    page.keyboard.press("Enter")
    expect(page.locator("#lapsed")).to_contain_text("must approve the study again: bay/main, st-marys/main")
    expect(page.get_by_role("row", name="crimson").get_by_role("cell").first).to_have_text("red")
    check_page(page)
    follow(page, link(page, "Sites"))
    press(page, button(page, "Revoke bay"))
    expect(page.get_by_role("row", name="bay")).to_contain_text("Revoked")
    page.goto(f"{hub.url}/console/studies/trial/rounds")
    expect(offered.get_by_role("row", name="bay/main")).to_contain_text("Its site is revoked")
    expect(offered.get_by_role("row", name="st-marys/main")).to_contain_text("Needs a new approval")
    expect(offered).not_to_contain_text("Ready for a round")
    press(page, page.get_by_text("Withdraw a domain, or rebuild"))
    check_page(page)
    press(page, button(page, "Withdraw bay/main"))
    expect(offered.get_by_role("row", name="bay/main")).to_contain_text("Withdrawn")


def test_operating_points_an_evaluation_and_archiving(hub, visit, tiny_backbone, tmp_path):
    study = "/v1/studies/flags"
    hub.ok("POST", "/v1/studies", study_settings(tiny_backbone, name="flags", recipe={"epochs": 0}))
    hub.offer("cove", hub.enrol("cove"), write_site(tmp_path / "cove", ["red", "green"], 6), "flags")
    hub.ended(hub.start_round("cove/main", study="flags"), "flags")
    page = visit(f"{hub.url}/console/studies/flags/versions", hub.token("admin"))
    press(page, page.get_by_text("Operating points: none"))
    type_in(page, "Sensitivity for red, in percent", "70.1")
    page.keyboard.press("Enter")
    expect(page.get_by_text("The fitting is queued")).to_be_visible()
    assert hub.ended(2, "flags")["version"] == 2
    come_back_to(page)
    expect(page.get_by_text("Operating points: 1")).to_be_visible()
    points = hub.ok("GET", f"{study}/models/2")["trust"]["operating_points"]
    assert [(point["label_id"], point["sensitivity"]) for point in points] == [(0, 0.701)]
    check_page(page)

    follow(page, link(page, "Model card"))
    press(page, button(page, "Evaluate at the sites"))
    expect(page.get_by_text("The evaluation is queued")).to_be_visible()
    hub.ended(3, "flags")
    come_back_to(page)
    expect(page.get_by_role("heading", name="Discrimination")).to_be_visible()
    follow(page, link(page, "Classify"))
    page.get_by_label("Choose a file").set_input_files(tmp_path / "cove" / "1.png")
    press(page, button(page, "Classify"))
    expect(page.get_by_role("list", name="Operating points")).to_contain_text("for red")

    follow(page, link(page, "Studies"))
    press(page, button(page, "Archive flags"))
    expect(page.get_by_role("table", name="Archived studies")).to_contain_text("flags")
    check_page(page)
    press(page, button(page, "Reopen flags"))
    expect(button(page, "Archive flags")).to_be_visible()
    assert hub.ok("GET", study)["archived"] is False


def test_vouching_a_rebuild_and_a_purge(hub, visit, tiny_backbone, tmp_path):
    study = "/v1/studies/again"
    hub.ok("POST", "/v1/studies", study_settings(tiny_backbone, name="again", recipe={"epochs": 0}))
    hub.offer("dale", hub.enrol("dale"), write_site(tmp_path / "dale", ["red", "green"], 7), "again")
    hub.ended(hub.start_round("dale/main", study="again"), "again")
    with hub.service.database.writing() as session:
        session.execute(update(SiteRow).filter_by(name="dale").values(unconfirmed=True))
    page = visit(f"{hub.url}/console/sites", hub.token("admin"))
    expect(page.get_by_role("row", name="dale")).to_contain_text("Since the restore")
    press(page, button(page, "Vouch for dale"))
    expect(page.get_by_role("row", name="dale")).not_to_contain_text("Since the restore")
    assert hub.audited("site.confirm")[-1]["subject"] == "dale"

    page.goto(f"{hub.url}/console/studies/again/rounds")
    press(page, page.get_by_text("Withdraw a domain, or rebuild"))
    press(page, button(page, "Rebuild the model"))
    expect(page.get_by_text("The rebuild was added")).to_be_visible()
    assert hub.ended(2, "again")["version"] == 2

    follow(page, link(page, "Versions"))
    press(page, button(page, "Purge version 1"))
    expect(page.get_by_role("article", name="Version 1")).to_contain_text("Purged")
    assert ["purged_at" in each for each in hub.ok("GET", f"{study}/models")] == [True, False]


def test_the_admin_hands_out_access_and_reads_the_audit_log(hub, visit):
    hub.enrolment("tardy")
    page = visit(f"{hub.url}/console/sites", hub.token("admin"))
    press(page, button(page, "Cancel the invitation for tardy"))
    expect(page.get_by_role("row", name="tardy")).to_have_count(0)
    follow(page, link(page, "Tokens"))
    type_in(page, "Whose it is", MARKUP)
    press(page, page.get_by_label("Study", exact=True), "c")
    press(page, button(page, "Make token"))
    shown = page.get_by_label(f"Token for {MARKUP}")
    expect(shown).to_be_focused()
    token, issued = shown.input_value(), hub.ok("GET", "/v1/tokens")[-1]
    assert (issued["role"], issued["study"]) == ("clinician", "colours") and hub.ok("GET", STUDY, token=token)
    check_page(page)
    press(page, button(page, f"Revoke token {issued['id']}"))
    expect(page.get_by_role("row", name=f"Token {issued['id']} ")).to_contain_text("Revoked")
    follow(page, link(page, "Audit log"))
    expect(page.get_by_role("row").nth(1)).to_contain_text(f"token: revoke {MARKUP}", use_inner_text=True)
    follow(page, link(page, "Check that it is unbroken"))
    expect(page.locator(".success")).to_contain_text(hub.ok("GET", "/v1/audit?limit=1000")[-1]["hash"])
    check_page(page)


def test_a_study_that_cannot_be_made_says_why_in_the_words_of_its_form(hub, visit, tiny_backbone, monkeypatch):
    def refusal(**fields):
        for label, text in fields.items():
            type_in(page, label, text)
        with page.expect_response("**/v1/studies"):
            page.keyboard.press("Enter")
        check_words(page.get_by_role("alert").inner_text())
        return page.get_by_role("alert").inner_text()

    page = visit(f"{hub.url}/console/new-study", hub.token("coordinator"))
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert "DX for an X-ray" in refusal(Name="doomed", Modality="x-ray")
    window = "Window in Hounsfield units"
    assert f"{window}: A value is missing" in refusal(Modality="", **{window: "40"})
    assert "“Size in pixels” is 36" in refusal(Backbone=str(tiny_backbone), **{window: "", "Size in pixels": "36"})
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as broken_hub:
        threading.Thread(target=broken_hub.serve_forever, args=[0.01]).start()
        address = f"http://127.0.0.1:{broken_hub.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", address)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        try:
            said = refusal(Backbone="nobody/nothing")
        finally:
            broken_hub.shutdown()
    assert "cannot be downloaded. Check the backbone's name" in said and "WARDROUND" not in said
    expect(page.get_by_label("Name", exact=True)).to_have_value("doomed")


def test_a_form_on_another_origin_changes_nothing_and_a_revoked_token_is_signed_out(hub, visit):
    issued = hub.ok("POST", "/v1/tokens", {"name": "leaver", "role": "coordinator"})
    page = visit(f"{hub.url}{PAGES}/labels", issued["token"])
    # Another port is the same site, so the browser does send the cookie.
    form = f'<form method="post" action="{hub.url}{STUDY}/models/1/publish"><button>Go</button></form>'
    with listening(HTMLResponse(form), hub.service.state) as elsewhere, page.context.new_page() as other:
        other.goto(elsewhere)
        follow(other, button(other, "Go"))
        expect(other.locator("body")).to_contain_text("does not come from one of its pages")
    assert hub.published() == 2

    hub.ok("DELETE", f"/v1/tokens/{issued['id']}")
    type_in(page, "Name", "violet")
    page.keyboard.press("Enter")
    expect(page.get_by_text("revoked the token")).to_be_visible()
    expect(page.get_by_role("heading")).to_have_text("Sign in")
    check_page(page)
