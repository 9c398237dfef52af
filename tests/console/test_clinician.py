"""The clinician's journey in Chromium, by keyboard."""

import base64
import json
import re

import numpy as np
import pydicom
import pytest
from PIL import Image
from playwright.sync_api import expect
from python_multipart.multipart import MultipartParser

from tests.console.harness import MARKUP, PAGES, button, check_page, follow, link, listening, press, type_in
from tests.imaging.writers import classic_series, write_nifti, write_series
from tests.operations.databases import database_url
from tests.server.harness import STUDY, Running, study_settings, write_picture
from wardround_server.service import OneModel
from wardround_server.state import StateFolder


@pytest.fixture
def blue(tmp_path):
    return write_picture(tmp_path / "Jane-Roe-1961.png", "blue", seed=99)


def choose(page, target, paths):
    with page.expect_file_chooser() as chooser:
        press(page, target, "Space")
    chooser.value.set_files(paths)


def drop(page, zone, path):
    """As from a file manager, so that a folder is a folder."""
    zone.scroll_into_view_if_needed()
    box, tools = zone.bounding_box(), page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(path)], "dragOperationsMask": 1}
    for step in "dragEnter", "dragOver", "drop":
        tools.send("Input.dispatchDragEvent", {"type": step, "x": box["x"] + 30, "y": box["y"] + 40, "data": data})
    expect(zone).to_contain_class("filled")


def classify(page):
    with page.expect_response("**/predictions?heat_map=true") as answer:
        press(page, button(page, "Classify"))
    expect(page.locator("#verdict")).to_be_focused()
    return answer.value


def download(page, target):
    with page.expect_download() as started:
        press(page, target)
    return started.value.path()


def ball(radius, seed):
    inside = radius > np.linalg.norm(np.indices((16, 16, 12)).T - (8, 8, 6), axis=-1).T
    return (400 * inside + np.random.default_rng(seed).uniform(0, 100, inside.shape)).astype(np.int16)


def test_from_signing_in_to_a_report(hub, visit, blue, tmp_path, monkeypatch):
    page = visit(hub.url, None)
    check_page(page)
    type_in(page, "Token", "wr_mistypéd")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("does not know the token")
    type_in(page, "Token", f" {hub.token('clinician', study='colours')} ")
    page.keyboard.press("Enter")
    page.wait_for_url(f"**{PAGES}/classify")
    assert page.evaluate("document.cookie") == "" and link(page, "Rounds").count() == 0
    expect(page.locator("#case")).to_contain_text("headers that may name the patient")

    press(page, button(page, "Classify"))
    expect(page.get_by_role("alert")).to_contain_text("Image: no file is chosen")
    (tmp_path / "letter.txt").write_text("Dear colleague")
    choose(page, page.get_by_label("Choose a file"), tmp_path / "letter.txt")
    press(page, button(page, "Classify"))
    expect(page.get_by_role("alert")).to_contain_text("letter.txt holds no image. Give a DICOM image")

    received, write = [], MultipartParser.write
    monkeypatch.setattr(MultipartParser, "write", lambda parser, chunk: received.append(chunk) or write(parser, chunk))
    choose(page, page.get_by_label("Choose a file"), blue)
    classify(page)
    assert b'filename="upload"' in b"".join(received) and b"Roe" not in b"".join(received)
    expected = hub.post(f"{STUDY}/predictions?heat_map=true", files={"file": blue.read_bytes()}).json()
    expect(page.locator("#verdict")).to_have_text(MARKUP)
    expect(page.locator("#label-set li")).to_have_text(expected["label_set"])
    expect(page.locator("#classes [data-text=label]")).to_have_text([each["label"] for each in expected["classes"]])
    expect(page.locator("#classes li").first).to_contain_text(
        f"{expected['classes'][0]['patients']} patients at 1 site"
    )
    bars = page.locator("#classes progress").evaluate_all("bars => bars.map(bar => bar.value)")
    assert bars == pytest.approx([each["probability"] for each in expected["classes"]], abs=1e-4)
    heat = page.locator("img.heat")
    assert base64.b64decode(heat.get_attribute("src").partition(",")[2]).startswith(b"\x89PNG") and heat.is_visible()
    check_page(page)
    press(page, page.get_by_role("switch", name="Heat map"), "Space")
    expect(heat).to_be_hidden()

    report = json.loads(download(page, button(page, "FHIR report")).read_bytes())
    assert report["resourceType"] == "DiagnosticReport" and report["conclusionCode"][0]["text"] == MARKUP
    press(page, button(page, "DICOM report"))
    expect(page.get_by_role("alert")).to_contain_text("DICOM")
    assert not list(hub.service.state.uploads.glob("*/*"))

    follow(page, button(page, "Sign out"))
    page.goto(f"{hub.url}{PAGES}/classify")
    expect(page.get_by_role("heading")).to_have_text("Sign in")


def test_an_answer_names_the_labels_that_its_version_has_not_learnt(hub, visit, blue):
    hub.ok("POST", f"{STUDY}/models/1/publish")
    try:
        page = visit(hub.url, hub.token("clinician", study="colours"))
        choose(page, page.get_by_label("Choose a file"), blue)
        assert classify(page).json()["not_learnt"] == [MARKUP]
        expect(page.locator("#warnings")).to_contain_text(f"has not learnt {MARKUP}")
        report = hub.post(f"{STUDY}/predictions?format=fhir", files={"file": blue.read_bytes()})
        notes = [note["text"] for each in report.json()["contained"] for note in each.get("note", ())]
        assert f"has not learnt {MARKUP}" in notes[-1]
    finally:
        hub.ok("POST", f"{STUDY}/models/2/publish")


def test_a_report_never_comes_from_another_version_or_file(hub, visit, blue):
    page, saved = visit(f"{hub.url}{PAGES}/classify", hub.token("clinician")), []
    page.on("download", saved.append)
    drop(page, page.locator(".drop"), blue)
    classify(page)
    try:
        hub.ok("POST", f"{STUDY}/models/1/publish")
        press(page, button(page, "FHIR report"))
        expect(page.get_by_role("alert")).to_contain_text("this answer is from version 2, and now 1 is published")
    finally:
        hub.ok("POST", f"{STUDY}/models/2/publish")
    write_picture(blue, "red", seed=1)
    press(page, button(page, "FHIR report"))
    expect(page.get_by_role("alert")).to_contain_text("choose it again")
    choose(page, page.get_by_label("Choose a file"), blue)
    expect(page.locator("#verdict")).to_have_count(0)
    assert saved == []


def test_a_series_with_named_inputs_and_a_mask_is_shown_in_three_planes(hub, visit, tmp_path, tiny_backbone):
    (site := tmp_path / "east").mkdir()
    mask, rows = site / "mask.nii", ["t1,t2,mask,label,patient,split"]
    write_nifti(mask, (ball(5, 0) > 200).astype(np.uint8), np.eye(4))
    for index in range(16):
        write_nifti(site / f"{index}.nii", ball(2 + 3 * (index % 2), index), np.eye(4))
        rows.append(f"{index}.nii,{index}.nii,mask.nii,{('small', 'large')[index % 2]},p{index},train")
    (site / "labels.csv").write_text("\n".join(rows))
    settings = {"name": "lesions", "kind": "volume", "inputs": ["t1", "t2"], "mask": True, "slices_per_plane": 2}
    settings |= {"labels": ["small", "large"], "recipe": {"epochs": 0}}
    hub.ok("POST", "/v1/studies", study_settings(tiny_backbone, **settings))
    hub.offer("east", hub.enrol("east"), site, "lesions")
    assert hub.ended(hub.start_round("east/main", study="lesions"), "lesions")["error"] is None
    slices = classic_series(ball(5, 1), np.eye(4), StudyInstanceUID="1.2.4", PatientName="Roe^Jane")
    series = write_series(tmp_path / "export" / "t1", slices)
    (series / "notes.txt").write_text("not an image " * 20)
    (series / "LOCKFILE").touch()

    page = visit(hub.url, hub.token("clinician", study="lesions"))
    zone = {name: page.get_by_role("group", name=name, exact=True) for name in ("t1", "t2", "Mask")}
    drop(page, zone["t1"], series.parent)
    expect(zone["t1"]).to_contain_text(re.compile("13 files .* 1 left out"))
    (series.parent / "IM0012").touch()
    choose(page, zone["t2"].get_by_label("Choose a folder"), series.parent)
    press(page, button(page, "Classify"))
    expect(page.get_by_role("alert")).to_contain_text("Mask: no file is chosen")
    choose(page, zone["Mask"].get_by_label("Choose files"), mask)
    press(page, button(page, "Classify"))
    expect(page.get_by_role("alert")).to_contain_text("IM0012 is damaged or cut off")
    choose(page, zone["t2"].get_by_label("Choose files"), sorted(series.glob("IM*")))
    classify(page)
    expect(page.locator("#verdict")).to_have_text("large")
    titles = [f"{name}, {plane}" for name in ("t1", "t2") for plane in ("axial", "coronal", "sagittal")]
    expect(page.locator("figcaption strong")).to_have_text(titles)
    expect(page.locator("figcaption", has_text="hottest")).to_have_count(1)
    expect(page.locator("#notes li")).to_have_count(1)
    # With no held-out patients, the site calibrates by leaving out its own in turn.
    expect(page.get_by_role("list", name="Warnings")).to_have_count(0)
    check_page(page)

    picture, shown = page.locator("figure img").first, []
    for key in "Home", "End":
        press(page, page.get_by_label("Slice of t1, axial"), key)
        shown.append((picture.get_attribute("src"), picture.get_attribute("alt")))
    assert shown[0][0] != shown[1][0] and "slice 1." in shown[0][1] and "slice 2." in shown[1][1]
    report = pydicom.dcmread(download(page, button(page, "DICOM report")))
    assert (report.Modality, report.StudyInstanceUID) == ("SR", "1.2.4")


def test_one_model_alone_has_the_clinicians_pages_and_counts_an_unfamiliar_image(hub, visit, tmp_path):
    Image.fromarray(255 * (np.indices((40, 40)).sum(axis=0) // 5 % 2).astype(np.uint8)).save(tmp_path / "stripes.png")
    (root := tmp_path / "state").mkdir()
    service = OneModel(state := StateFolder(root, database_url(root)), hub.service.study("colours")[1])
    with service.running(), Running(service) as client, listening(client.app, state) as url:
        page = visit(url, client.token("admin"))
        expect(page.get_by_role("navigation").get_by_role("link")).to_have_text(
            ["Studies", "Classify", "Model card", "Unfamiliar inputs"]
        )
        assert client.get(f"{PAGES}/rounds").status_code == client.get(f"{STUDY}/models/1/card").status_code == 404
        drop(page, page.locator(".drop"), tmp_path / "stripes.png")
        classify(page)
        expect(page.locator("#verdict")).to_have_text("Unfamiliar image")
        for misleading in "#classes", "#label-set", "img.heat":
            expect(page.locator(misleading)).to_be_hidden()
        check_page(page)

        follow(page, link(page, "Unfamiliar inputs"))
        expect(page.get_by_role("heading", level=2)).to_have_text("1 of 1 input unfamiliar in 30 days")
        check_page(page)
        follow(page, link(page, "Model card"))
        check_page(page)
        card = tmp_path / "card.html"
        card.write_bytes(download(page, link(page, "Download model card")).read_bytes())

    page.goto(card.as_uri())
    sections = ["Limits", "Results", "Labels", "Sites", "Privacy", "Preprocessing", "Model"]
    expect(page.get_by_role("heading", level=2)).to_have_text(sections)
    expect(page.get_by_role("table", name="Labels")).to_contain_text(MARKUP)
    expect(page.locator(".panel").first).to_have_css("border-top-style", "solid")
    check_page(page)
