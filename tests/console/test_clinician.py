"""The clinician's journey in Chromium, by keyboard."""

import base64
import hashlib
import json
import re

import nrrd
import numpy as np
import pydicom
import pytest
from fhir.resources.R4B.diagnosticreport import DiagnosticReport
from PIL import Image
from playwright.sync_api import expect
from python_multipart.multipart import MultipartParser

from tests.console.harness import (
    MARKUP,
    PAGES,
    ball,
    button,
    check_page,
    come_back_to,
    follow,
    link,
    listening,
    press,
    sign_in,
    type_in,
)
from tests.imaging.writers import classic_series, write_nifti, write_series, write_zip
from tests.operations.databases import database_url
from tests.reports.orthanc import started
from tests.reports.programs import complaints
from tests.server.harness import STUDY, Running, bearer, write_picture
from wardround_server.service import OneModel
from wardround_server.state import StateFolder
from wardround_server.store import sign_ins
from wardround_server.store.tables import now


@pytest.fixture
def blue(tmp_path):
    return write_picture(tmp_path / "Jane-Roe-1961.png", "blue", seed=99)


def choose(page, target, paths):
    with page.expect_file_chooser() as chooser:
        press(page, target, "Space")
    chooser.value.set_files(paths)


def drop(page, target, *paths):
    """As from a file manager, so that a folder is a folder."""
    target.scroll_into_view_if_needed()
    box, tools = target.bounding_box(), page.context.new_cdp_session(page)
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for step in "dragEnter", "dragOver", "drop":
        tools.send("Input.dispatchDragEvent", {"type": step, "x": box["x"] + 30, "y": box["y"] + 40, "data": data})


def classify(page):
    with page.expect_response(re.compile("predictions.heat_map=true")) as answer:
        press(page, button(page, "Classify"))
    expect(page.locator("#verdict")).to_be_focused()
    return answer.value


def download(page, target):
    with page.expect_download() as started:
        press(page, target)
    path = started.value.path()
    return path.rename(path.with_name(started.value.suggested_filename))


@pytest.fixture
def received(monkeypatch):
    """Every byte of an upload that the coordinator gets."""
    content, write = bytearray(), MultipartParser.write
    monkeypatch.setattr(MultipartParser, "write", lambda parser, chunk: content.extend(chunk) or write(parser, chunk))
    return content


def test_from_signing_in_to_a_report(hub, visit, blue, tmp_path, received):
    page = visit(hub.url, None)
    check_page(page)
    type_in(page, "Token", "wr_mistypéd")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("does not know the token")
    type_in(page, "Token", f" {hub.token('clinician', study='colours')} ")
    page.keyboard.press("Enter")
    page.wait_for_url(f"**{PAGES}/classify")
    assert page.evaluate("document.cookie") == "" and link(page, "Rounds").count() == 0
    expect(page.locator("#case")).to_contain_text("Only pixels and geometry are sent")

    press(page, button(page, "Classify"))
    expect(page.get_by_role("alert")).to_contain_text("Image: no file is chosen")
    (tmp_path / "letter.txt").write_text("Dear colleague")
    choose(page, page.get_by_label("Choose a file"), tmp_path / "letter.txt")
    expect(page.get_by_role("alert")).to_contain_text("letter.txt holds no image. Choose a DICOM image")
    expect(page.get_by_role("alert")).not_to_contain_text("NIfTI")

    choose(page, page.get_by_label("Choose a file"), blue)
    classify(page)
    assert b'filename="upload"' in received and b"Roe" not in received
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

    saved, sha1 = download(page, button(page, "FHIR report")), hashlib.sha1(blue.read_bytes()).digest()
    assert saved.name == f"Jane-Roe-1961-{sha1.hex()[:8]}-colours-v2.fhir.json"
    report = json.loads(saved.read_bytes())
    scan = {"title": blue.name, "size": blue.stat().st_size, "hash": base64.b64encode(sha1).decode()}
    assert report["contained"][-1]["content"] == scan and DiagnosticReport.model_validate(report).media
    assert report["resourceType"] == "DiagnosticReport" and report["conclusionCode"][0]["text"] == MARKUP
    expect(button(page, "DICOM report")).to_be_hidden()
    assert not list(hub.service.state.uploads.glob("*/*"))

    press(page, button(page, "Sign out"))
    expect(page.get_by_label("Token")).to_be_visible()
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
        come_back_to(page)
        expect(page.locator("#outdated")).to_contain_text("version 2, which is no longer", use_inner_text=True)
        expect(page.locator("#outdated")).to_be_visible()
        press(page, button(page, "FHIR report"))
        expect(page.get_by_role("alert")).to_contain_text("this answer is from version 2, and now 1 is published")
    finally:
        hub.ok("POST", f"{STUDY}/models/2/publish")
    assert saved == []
    write_picture(blue, "red", seed=1)
    assert json.loads(download(page, button(page, "FHIR report")).read_bytes())["conclusionCode"][0]["text"] == MARKUP
    drop(page, page.locator("figure"), write_picture(blue.with_name("next.png"), "red", seed=1))
    expect(page.locator("#verdict")).to_have_count(0)
    classify(page)
    expect(page.locator("#verdict")).to_have_text("red")
    expect(page.get_by_role("group", name="The case")).to_contain_text("next.png")


def test_every_tab_clears_when_its_sign_in_ends_even_with_no_network(hub, visit, blue):
    def answered():
        page.goto(f"{hub.url}{PAGES}/classify")
        drop(page, page.locator(".drop"), blue)
        classify(page)

    def expect_cleared(heading):
        expect(page.get_by_role("heading", level=1)).to_have_text(heading)
        assert "Roe" not in page.content() and not page.locator("#verdict, figure").count()

    page = visit(hub.url, hub.token("clinician"))
    answered()
    other = page.context.new_page()
    other.goto(hub.url)
    page.context.set_offline(True)
    press(other, button(other, "Sign out"))
    expect_cleared("Signed out")
    # The sign-out has not reached the server, and whoever opens the console next must not inherit the sign-in.
    other.close()
    page.close()
    page.context.set_offline(False)
    page = page.context.new_page()
    page.goto(hub.url, wait_until="commit")
    expect_cleared("Sign in")
    page.wait_for_load_state()

    sign_in(page, hub.token("clinician"))
    answered()
    other = page.context.new_page()
    other.request.post(f"{hub.url}/console/sign-in", headers=bearer(hub.token("admin")))
    other.goto(hub.url)
    expect(page.get_by_role("banner")).to_contain_text("admin")
    expect_cleared("Classify a case")
    other.close()

    with page.expect_response("**/pulse"):
        answered()
    page.context.set_offline(True)
    page.clock.set_fixed_time(now() + sign_ins.LASTS)
    page.evaluate("dispatchEvent(new Event('focus'))")
    expect_cleared("Signed out")


def zones_of(page):
    return {name: page.get_by_role("group", name=name, exact=True) for name in ("t1", "t2", "Mask")}


def examination(folder, patient, radius, **attributes):
    identity = {"PatientID": patient, "StudyInstanceUID": "1.2.4", "StudyDate": "20240131", "SeriesNumber": 3}
    return write_series(folder, classic_series(ball(radius, 1), np.eye(4), **identity | attributes))


def test_a_series_with_named_inputs_and_a_mask_is_shown_in_three_planes(hub, visit, lesions, tmp_path):
    series = examination(tmp_path / "export" / "t1", "P-1", 5)
    (series / "notes.txt").write_text("not an image " * 20)
    (series / "LOCKFILE").touch()

    page = visit(hub.url, hub.token("clinician", study="lesions"))
    zone = zones_of(page)
    drop(page, zone["t1"], series.parent)
    expect(zone["t1"]).to_contain_text("export/t1 · Patient P-1 · 2024-01-31 · Series 3 (MR, 12 images)")
    (series / "IM0012").touch()
    choose(page, zone["t2"].get_by_label("Choose a folder"), series.parent)
    expect(page.get_by_role("alert")).to_contain_text("IM0012 is damaged or cut off")
    (series / "IM0012").unlink()
    choose(page, zone["t2"].get_by_label("Choose files"), sorted(series.glob("IM*")))
    press(page, button(page, "Classify"))
    expect(page.get_by_role("alert")).to_contain_text("Mask: no file is chosen")
    choose(page, zone["Mask"].get_by_label("Choose files"), lesions / "mask.nii")
    classify(page)
    expect(page.locator("#verdict")).to_have_text("large")
    titles = [f"{name}, {plane}" for name in ("t1", "t2") for plane in ("axial", "coronal", "sagittal")]
    expect(page.locator("figcaption strong")).to_have_text(titles)
    expect(page.locator("figcaption", has_text="hottest")).to_have_count(1)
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

    # The next patient's first scan, dropped on the pictures, is not joined to this one's others.
    drop(page, page.locator("figure").last, examination(tmp_path / "next", "P-2", 2))
    expect(zone["t1"]).to_contain_text("Patient P-2")
    expect(page.locator(".filled, #verdict")).to_have_count(1)
    drop(page, page.locator("footer"), series)
    drop(page, page.locator("footer"), lesions / "mask.nii")
    expect(page.locator(".filled")).to_have_count(3)
    press(page, button(page, "Classify"))
    expect(page.get_by_role("alert")).to_contain_text("next and t1 have different patient ids")
    drop(page, zone["t1"], write_zip(tmp_path / "one.zip", series), lesions / "0.nii")
    expect(page.get_by_role("alert")).to_contain_text("one.zip/t1/IM0000 and 0.nii are separate scans")
    drop(page, zone["t1"], series, tmp_path / "next")
    expect(page.get_by_role("alert")).to_contain_text("images of 2 patients")


def test_a_picked_series_is_sent_with_no_identity_and_its_report_joins_its_examination(
    hub, visit, lesions, tmp_path, received
):
    identity = {
        "SpecificCharacterSet": "ISO_IR 100",
        "PatientName": "Müller^Jörg",
        "PatientBirthDate": "19610203",
        "AccessionNumber": "ACC-77",
        "IssuerOfPatientID": "St Mary",
        "StudyInstanceUID": "1.2.826.0.1.3680043.8.498.4",
    }
    for number, radius in (3, 2), (4, 5):
        series = {"SeriesNumber": number, "SeriesInstanceUID": f"1.2.826.0.1.3680043.8.498.4.{number}"}
        examination(tmp_path / "exam" / str(number), "P-4711", radius, SeriesDescription="t1 vibe", **identity | series)
    write_nifti(tmp_path / "phases.nii.gz", np.stack([ball(2, 1), ball(5, 1)], axis=-1), np.eye(4))
    mask, drawn = tmp_path / "drawn.seg.nrrd", (ball(5, 0) > 200).astype(np.uint8)
    drawn[0, 0, 0] = 2
    segments = {"Segment0_Name": "Tumour", "Segment1_Name": "Marker", "Segment1_Layer": 0, "Segment1_LabelValue": 2}
    nrrd.write(str(mask), drawn, {"space": "right-anterior-superior", "space directions": np.eye(3)} | segments)
    page = visit(hub.url, hub.token("clinician", study="lesions"))
    zone = zones_of(page)
    for name, path in {"t1": tmp_path / "exam", "t2": tmp_path / "phases.nii.gz", "Mask": mask}.items():
        drop(page, zone[name], path)
    press(page, button(page, "Classify"))
    expect(page.get_by_role("alert")).to_contain_text("t1: there are 2 scans. Pick one under Series.")
    press(page, page.get_by_label("Series"), "End")
    press(page, button(page, "Classify"))
    expect(page.get_by_role("alert")).to_contain_text("phases.nii.gz is 4D")
    check_page(page)
    press(page, zone["t2"].get_by_label("Volume or phase"), "End")
    press(page, button(page, "Classify"))
    expect(page.get_by_role("alert")).to_contain_text("drawn.seg.nrrd has 2 segments. Pick one above")
    press(page, page.get_by_label("Segment"), "ArrowDown")
    classify(page)
    notes = ["phases.nii.gz: Took volume 2 of 2.", 'drawn.seg.nrrd: Took the segment(s) 1 "Tumour".']
    expect(page.locator("#notes li")).to_have_text(notes)

    press(page, link(page, "Model card"))
    expect(page.get_by_role("heading", level=1)).to_contain_text("Model card: version 1")
    page.go_back()
    expect(page.locator("#verdict")).to_have_text("large")
    expect(page.get_by_role("group", name="The case")).to_contain_text(
        re.compile(r"P-4711.*2024-01-31.*Series 4: t1 vibe \(MR, 12 images\).*exam/4.*phases.nii.gz", re.DOTALL)
    )
    fhir = json.loads(download(page, button(page, "FHIR report")).read_bytes())
    assert fhir["subject"]["identifier"] == {"value": "P-4711", "assigner": {"display": "St Mary"}}
    assert fhir["imagingStudy"][0]["identifier"]["value"] == f"urn:oid:{identity['StudyInstanceUID']}"
    saved = download(page, button(page, "DICOM report"))
    assert re.fullmatch(r"P-4711-2024-01-31-\w{8}-lesions-v1.sr.dcm", saved.name)
    assert b"DICM" in received
    for secret in b"ller^J", b"P-4711", b"19610203", b"ACC-77", b"St Mary", b"3680043", b"20240131", b"vibe", b"Tumour":
        assert secret not in received

    assert complaints(saved) == []
    images = [pydicom.dcmread(path) for path in sorted((tmp_path / "exam" / "4").iterdir())]
    report = pydicom.dcmread(saved)
    evidence = report.CurrentRequestedProcedureEvidenceSequence[0].ReferencedSeriesSequence[0]
    assert evidence.SeriesInstanceUID == images[0].SeriesInstanceUID
    referenced = {each.ReferencedSOPInstanceUID for each in evidence.ReferencedSOPSequence}
    assert referenced == {image.SOPInstanceUID for image in images}
    assert all(report.get(keyword) == identity[keyword] for keyword in list(identity)[1:])
    with started(tmp_path) as orthanc:
        stored = [
            orthanc.rest.post("/instances", content=path.read_bytes()) for path in (tmp_path / "exam/4/IM0000", saved)
        ]
    scan, answer = (each.raise_for_status().json() for each in stored)
    assert answer["ParentStudy"] == scan["ParentStudy"] and answer["ParentSeries"] != scan["ParentSeries"]


def test_one_model_alone_has_the_clinicians_pages_and_counts_an_unfamiliar_image(hub, visit, tmp_path):
    Image.fromarray(255 * (np.indices((40, 40)).sum(axis=0) // 5 % 2).astype(np.uint8)).save(tmp_path / "stripes.png")
    (root := tmp_path / "state").mkdir()
    service = OneModel(state := StateFolder(root, database_url(root)), hub.service.study("colours")[1])
    with service.running(), Running(service) as client, listening(client.app, state) as url:
        page = visit(url, client.token("admin"))
        expect(page.get_by_role("navigation").get_by_role("link")).to_have_text(
            ["Studies", "Tokens", "Audit log", "Classify", "Model card", "Unfamiliar inputs"]
        )
        assert client.get(f"{PAGES}/rounds").status_code == client.get(f"{STUDY}/models/1/card").status_code == 404
        drop(page, page.locator(".drop"), tmp_path / "stripes.png")
        classify(page)
        expect(page.locator("#verdict")).to_have_text("Unfamiliar image")
        for misleading in "#classes", "#label-set", "img.heat":
            expect(page.locator(misleading)).to_be_hidden()
        check_page(page)

        follow(page, link(page, "Unfamiliar inputs"))
        expect(page.get_by_role("heading", level=2)).to_have_text(["1 of 1 input unfamiliar in 30 days"])
        check_page(page)
        follow(page, link(page, "Model card"))
        expect(page.get_by_role("heading", level=1)).to_contain_text("Model card")
        check_page(page)
        card = tmp_path / "card.html"
        card.write_bytes(download(page, link(page, "Download the report")).read_bytes())

    page.goto(card.as_uri())
    sections = ["The study", "Limits", "Results", "Labels", "Sites", "Privacy", "Method", "Preprocessing", "Model"]
    expect(page.get_by_role("heading", level=2)).to_have_text([*sections, "Reporting checklists"])
    expect(page.get_by_role("table", name="Labels")).to_contain_text(MARKUP)
    expect(page.locator(".panel").first).to_have_css("border-top-style", "solid")
    check_page(page)
