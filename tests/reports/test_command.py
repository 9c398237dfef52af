"""`wardround predict` on many cases: its CSV, its files, and what it does when it is stopped."""

import csv
import hashlib
import itertools
import json
import os
import signal
import threading
from pathlib import Path

import httpx
import numpy as np
import pytest
from fhir.resources.R4B.diagnosticreport import DiagnosticReport
from PIL import Image
from pydicom import dcmread

from tests.imaging.writers import PATIENT, dicom_image, write_dicom
from tests.reports.samples import EXAMINATION, examined, finding, unfamiliar
from tests.server.harness import write_picture
from wardround.model.predictor import Predictor
from wardround.prediction.table import as_text

COLOURS = ["red", "green"] * 6


def rows(delimiter=","):
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter=delimiter))


def test_a_folder_gets_a_row_for_each_input_in_order(model, pictures, wardround):
    Path("in/3.png").write_text("no image")
    write_picture("in/größe, 日本.png", "red", 50)
    printed = wardround("predict", "--model", model, "in", "--csv", "out.csv", status=2)
    assert [row["path"] for row in rows()] == [*pictures, "in/größe, 日本.png"]
    assert [row["label"] for row in rows()] == [*COLOURS[:3], "", *COLOURS[4:], "red"]
    assert (rows()[3]["status"], rows()[3]["error_code"]) == ("failed", "not_an_image")
    direct = Predictor(model).predict({"path": Path(pictures[0])})
    assert float(rows()[0]["p(red)"]) == pytest.approx(direct.classes[0].probability, abs=1e-3)
    assert Path("out.csv").read_bytes().startswith(b"\xef\xbb\xbfpath,") and "12 answered, 1 failed" in printed.err


def test_an_unexpected_error_fails_only_its_case(model, pictures, wardround, monkeypatch):
    predict = Predictor.predict
    monkeypatch.setattr(Predictor, "predict", lambda *given: {}[0] if "/1.png" in str(given[1]) else predict(*given))
    wardround("predict", "--model", model, *pictures[:3], "--csv", "out.csv", status=1)
    assert [row["label"] or row["error_code"] for row in rows()] == ["red", "internal_error", "red"]


def test_a_decimal_comma_goes_with_semicolons(model, pictures, wardround):
    wardround("predict", "--model", model, pictures[0], "--csv", "out.csv", "--decimal-comma")
    assert rows(";")[0]["probability"][1] == ","


@pytest.mark.parametrize(
    ("text", "cell"),
    [
        *((text, f"'{text}") for text in ("=1+1", "+1", "-x.png", "@SUM(A1)", " =1", "007", "1-2", "3/4", "1E5")),
        *((text, text) for text in ("nevus", "in/0.png", "3", "120", "a=b", "1.2.840.1", "from -1000, -5")),
        ("a;=1+1", "a;'=1+1"),
        ("a\n=1", "a\\n=1"),
    ],
)
def test_text_stays_text_in_a_spreadsheet(text, cell):
    assert as_text(text) == cell


def test_a_file_name_starts_no_formula(model, pictures, wardround):
    Path(pictures[0]).rename("=1+1.png")
    wardround("predict", "--model", model, "=1+1.png", "=2+2.png", "--csv", "out.csv", status=2)
    assert [row["path"] for row in rows()] == ["'=1+1.png", "'=2+2.png"]


@pytest.mark.parametrize("more", [(), ("--resume",)])
def test_no_file_is_overwritten(model, pictures, wardround, more):
    Path("labels.csv").write_bytes(b"path,label\r\nin/0.png,red\r\n")
    for name in pictures[0], "labels.csv":
        before = Path(name).read_bytes()
        assert "another file" in wardround("predict", "--model", model, "in", "--csv", name, *more, status=2).err
        assert Path(name).read_bytes() == before
    assert "Cannot write in" in wardround("predict", "--model", model, "in", "--csv", "in", *more, status=1).err


def test_the_plain_answer_says_how_far_to_trust_it(model, pictures, wardround, monkeypatch):
    assert "Label set: red (12 patients at 1 site)" in wardround("predict", "--model", model, pictures[0]).out
    monkeypatch.setattr(Predictor, "predict", lambda *_: unfamiliar())
    assert wardround("predict", "--model", model, pictures[0]).out.splitlines() == [
        "in/0.png: unfamiliar image (skin version 7)",
        "  Warning: It is unlike the others.",
    ]
    wardround("predict", "--model", model, pictures[0], "--csv", "out.csv")
    assert [rows()[0][name] for name in ("status", "label", "probability", "p(red)")] == ["unfamiliar", "", "", ""]


def test_a_terminal_shows_a_bar_that_stays_out_of_the_answers(model, pictures, wardround, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    printed = wardround("predict", "--model", model, "in")
    assert "12/12" in printed.err and printed.out.count("Label set") == 12 and "\x1b" not in printed.out


def test_reports_are_made_here_from_headers_that_are_not_uploaded(network, pictures, wardround):
    write_dicom(Path("case.dcm"), examined(dicom_image(np.asarray(Image.open(pictures[0])), photometric="RGB")))
    saving = "--heat-maps", "out", "--fhir", "out", "--dicom-sr", "out", "--json"
    scan, photo = json.loads(wardround("predict", "case.dcm", pictures[1], *saving, status=2).out)
    assert scan["files"] == ["out/case.dcm.heat-map.png", "out/case.dcm.fhir.json", "out/case.dcm.sr.dcm"]
    report = dcmread(scan["files"][2])
    assert (report.PatientID, report.StudyInstanceUID, finding(report).meaning) == (PATIENT, EXAMINATION, "red")
    assert DiagnosticReport.model_validate_json(Path(scan["files"][1]).read_bytes()).subject.identifier.value == PATIENT
    assert not any(text.encode() in sent for sent in network.uploads for text in (PATIENT, EXAMINATION, "case"))
    assert {Path(file).stat().st_mode & 0o777 for file in scan["files"]} == {0o600}
    plain, heated = np.split(np.asarray(Image.open(scan["files"][0]), float)[22:-44], 2)
    assert heated[..., 2].max() > plain[..., 2].max() + 50
    assert (photo["label"], photo["error"]["code"], len(photo["files"])) == ("green", "not_dicom", 2)
    named = DiagnosticReport.model_validate_json(Path(photo["files"][1]).read_bytes()).contained[-1].content
    assert (named.title, named.hash) == ("1.png", hashlib.sha1(Path(pictures[1]).read_bytes()).digest())
    assert json.loads(wardround("predict", "case.dcm", *saving).out)[0]["files"][2] == "out/case.dcm-2.sr.dcm"


def test_cases_are_sent_several_at_once(network, pictures, wardround):
    together = threading.Barrier(4, timeout=60)
    network.before = lambda: together.wait() and None
    assert [each["label"] for each in json.loads(wardround("predict", "in", "--jobs", 4, "--json").out)] == COLOURS


def test_a_busy_coordinator_or_proxy_is_given_the_time_that_it_asks_for(network, pictures, wardround, monkeypatch):
    problem = {"code": "rate_limited", "cause": "Too fast.", "remedy": "Wait."}
    answers = [httpx.Response(429, headers={"Retry-After": "30"}, json=problem)]
    answers.append(httpx.Response(503, headers={"Retry-After": "7"}, text="A proxy's page"))
    network.before, pauses = lambda: answers and answers.pop(0), []
    monkeypatch.setattr("tenacity.nap.time", type("Clock", (), {"sleep": pauses.append}))
    assert wardround("predict", pictures[0]).out.startswith("in/0.png: red") and pauses == [30, 7]


def test_a_lost_connection_loses_no_answer_and_the_run_can_be_resumed(network, pictures, wardround):
    calls = itertools.count()

    def drop():
        if (call := next(calls)) == 1 or call > 3:
            raise httpx.ReadError("Connection reset by peer")

    network.before = drop
    assert "--resume" in wardround("predict", "in", "--csv", "out.csv", "--jobs", 1, status=1).err
    assert [row["status"] for row in rows()] == ["answered"] * 3 + ["failed"] * 5 + ["not_tried"] * 4
    network.before, network.uploads = lambda: None, []
    with Path("out.csv").open("a") as file:
        file.write("in/11.png,,answ")
    assert "3 answered earlier, 9 answered" in wardround("predict", "in", "--csv", "out.csv", "--resume").err
    assert [(row["path"], row["label"]) for row in rows()] == list(zip(pictures, COLOURS, strict=True))
    assert len(network.uploads) == 9


def test_ctrl_c_keeps_the_answers_that_came_after_a_case_that_hangs(network, pictures, wardround, monkeypatch):
    monkeypatch.setattr("wardround_cli.answers.GRACE_S", 0.2)
    calls, released = itertools.count(), threading.Event()

    def hang():
        if (call := next(calls)) == 5:
            os.kill(os.getpid(), signal.SIGINT)
        if call in (0, 5):
            released.wait(60)
            return httpx.Response(422, json={"code": "late", "cause": "Late.", "remedy": "None."})
        return None

    network.before, before = hang, signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        wardround("predict", "in", "--csv", "out.csv", "--jobs", 2, status=130)
    finally:
        released.set()
        signal.signal(signal.SIGINT, before)
    assert [row["path"] for row in rows()] == pictures
    assert sorted(row["status"] for row in rows()) == ["answered"] * 4 + ["not_tried"] * 8


def test_a_class_that_is_published_during_a_run_is_reported(network, pictures, wardround, monkeypatch):
    from wardround.prediction.classifiers import Online

    start = Online.__init__
    monkeypatch.setattr(Online, "__init__", lambda self, *more: start(self, *more) or setattr(self, "labels", []))
    (answer,) = json.loads(wardround("predict", pictures[1], "--fhir", "out", "--json").out)
    assert json.loads(Path(answer["files"][0]).read_bytes())["conclusionCode"][0]["coding"][0]["code"] == "colours/1"
