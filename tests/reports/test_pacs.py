"""DICOMweb, against a real Orthanc behind TLS and a password, and against a stand-in that misbehaves."""

import json
import tempfile
import threading
import time
from contextlib import nullcontext, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from pydicom import dcmread, uid

from tests.imaging import writers
from tests.reports.orthanc import started
from tests.reports.programs import complaints
from tests.reports.samples import EXAMINATION, examined, finding
from tests.server.harness import write_picture
from wardround.cases import pacs
from wardround.cases.sources import remote
from wardround.errors import WardroundError
from wardround.reports.structured import dicom_bytes

SERIES = f"pacs:{EXAMINATION}/1.2.3"


@pytest.fixture(autouse=True)
def no_pacs(monkeypatch):
    for name in "URL", "CA_FILE", "USER", "PASSWORD", "TOKEN":
        monkeypatch.delenv(f"WARDROUND_PACS_{name}", raising=False)


@pytest.fixture(scope="module")
def running_orthanc(tmp_path_factory):
    with started(tmp_path_factory.mktemp("orthanc")) as running:
        yield running


@pytest.fixture
def orthanc(running_orthanc, monkeypatch):
    for name in "url", "ca_file", "password":
        monkeypatch.setenv(f"WARDROUND_PACS_{name.upper()}", str(getattr(running_orthanc, name)))
    monkeypatch.setenv("WARDROUND_PACS_USER", "ward")
    return running_orthanc


def send(orthanc, images):
    for image in images:
        orthanc.rest.post("/instances", content=dicom_bytes(image)).raise_for_status()


def photograph(path, colour, **attributes):
    pixels = np.asarray(Image.open(write_picture(path, colour, 1)))
    return examined(writers.dicom_image(pixels, photometric="RGB"), **attributes)


def test_an_image_is_fetched_and_its_report_stored_in_its_examination(orthanc, model, wardround, tmp_path, monkeypatch):
    send(orthanc, [photograph(tmp_path / "red.png", "red")])
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    fetch, modes = pacs.Pacs.fetch, []
    monkeypatch.setattr(
        pacs.Pacs,
        "fetch",
        lambda *given: modes.extend(each.stat().st_mode for each in scratch.iterdir()) or fetch(*given),
    )
    (answer,) = json.loads(wardround("predict", "--model", model, SERIES, "--store", "--json").out)
    assert answer["label"] == "red" and {mode & 0o777 for mode in modes} == {0o700} and not list(scratch.iterdir())
    query = {"Level": "Instance", "Query": {"StudyInstanceUID": EXAMINATION, "Modality": "SR"}}
    (stored,) = orthanc.rest.post("/tools/find", json=query).json()
    (path := tmp_path / "stored.dcm").write_bytes(orthanc.rest.get(f"/instances/{stored}/file").content)
    assert (dcmread(path).SOPInstanceUID, finding(dcmread(path)).meaning) == (answer["stored_uid"], "red")
    assert len(orthanc.rest.get("/studies").json()) == 1 and complaints(path) == []


def test_one_image_of_a_series_can_be_named_and_a_missing_series_stops_no_other(orthanc, model, wardround, tmp_path):
    images = [photograph(tmp_path / "any.png", colour, SeriesInstanceUID="1.2.4") for colour in ("red", "green")]
    send(orthanc, images)
    names = f"pacs:{EXAMINATION}/1.2.404", f"pacs:{EXAMINATION}/1.2.4/{images[1].SOPInstanceUID}"
    missing, green = json.loads(wardround("predict", "--model", model, *names, "--json", status=2).out)
    assert (missing["error"]["code"], green["label"]) == ("pacs_series_missing", "green")


def test_a_compressed_series_arrives_as_it_was_stored(orthanc, tmp_path):
    images = writers.classic_series(*writers.phantom(), uid.JPEG2000Lossless, SeriesInstanceUID="1.2.5")
    send(orthanc, map(examined, images))
    fetched = pacs.Pacs(orthanc.url, orthanc.ca_file).fetch(remote(f"pacs:{EXAMINATION}/1.2.5"), tmp_path)
    original = writers.write_series(tmp_path / "original", images)
    assert writers.difference(*(writers.pixels(writers.VOLUMES, each) for each in (fetched, original))) == 0


@pytest.mark.parametrize(("unset", "said"), [("CA_FILE", "--pacs-ca-file"), ("PASSWORD", "refuses access")])
def test_the_certificate_and_the_password_are_needed(orthanc, model, wardround, monkeypatch, unset, said):
    monkeypatch.delenv(f"WARDROUND_PACS_{unset}")
    printed = wardround("predict", "--model", model, SERIES, status=1)
    assert said in printed.err and orthanc.password not in printed.err


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([SERIES], "No PACS is named"),
        (["pacs:../studies"], "STUDY_UID/SERIES_UID"),
        ([SERIES, "--pacs-url", "ftp://127.0.0.1/dicom-web"], "no HTTPS"),
        ([SERIES, "--pacs-url", "https://ward:secret@127.0.0.1"], "WARDROUND_PACS_PASSWORD"),
        ([SERIES, "--pacs-url", "https://127.0.0.1", "--pacs-ca-file", "absent.pem"], "absent.pem"),
    ],
)
def test_wrong_settings_are_refused_before_any_connection(model, wardround, arguments, said):
    printed = wardround("predict", "--model", model, *arguments, status=2).err
    assert said in printed and "secret" not in printed


def test_plain_http_is_only_for_this_machine():
    with pytest.raises(WardroundError, match="no HTTPS"):
        pacs.Pacs("http://pacs.invalid/dicom-web", None)


@pytest.fixture
def stand_in(monkeypatch):
    """Answers with `status`, `headers` and `chunks`, and notes the credentials that it was `shown`."""
    state = SimpleNamespace(status=200, headers={"Content-Type": "multipart/related; boundary=b"}, chunks=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.shown = self.headers["Authorization"]
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(state.status)
            for header in state.headers.items():
                self.send_header(*header)
            self.end_headers()
            with suppress(ConnectionError):
                for chunk in state.chunks:
                    self.wfile.write(chunk)

        do_POST = do_GET

    monkeypatch.setenv("WARDROUND_PACS_TOKEN", "abc")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        state.pacs = pacs.Pacs(f"http://127.0.0.1:{server.server_port}", None)
        yield state
        server.shutdown()


def part(**attributes):
    return b"\r\n--b\r\nContent-Type: application/dicom\r\n\r\n" + dicom_bytes(
        examined(writers.dicom_image(writers.picture()), **attributes)
    )


def trickle():
    for _ in range(1000):
        time.sleep(0.02)
        yield b"x"


@pytest.mark.parametrize(
    ("answer", "limits", "said"),
    [
        ({"chunks": [bytes(1 << 16)] * 64}, {"MAX_SOURCE_BYTES": 1 << 20}, "over the limit"),
        ({"chunks": [part(), part(), b"\r\n--b--"]}, {"MAX_FILES": 1}, "over the limit"),
        ({"chunks": trickle()}, {"MAX_ANSWER_S": 0.1}, "took over"),
        ({"chunks": [part(SeriesInstanceUID="1.2.9"), b"\r\n--b--"]}, {}, "another series"),
        ({"status": 206, "chunks": [part(), b"\r\n--b--"]}, {}, "only a part"),
        ({"chunks": [part()] * 4}, {}, "broke off"),
        ({"chunks": [*[part()] * 4, b"\r\n--b"]}, {}, "broke off"),
        ({"status": 204}, {}, "has no pacs:"),
        ({"status": 302, "headers": {"Location": "/sign-in"}}, {}, "redirects"),
        ({"headers": {"Content-Type": "text/html"}, "chunks": [b"<p>Welcome"]}, {}, "text/html"),
        (
            {"headers": {"Content-Type": "multipart/related; boundary=b", "Content-Length": 9999}, "chunks": [part()]},
            {},
            "failed",
        ),
    ],
    ids=["large", "many", "slow", "other", "partial", "unclosed", "unfinished", "empty", "moved", "page", "cut off"],
)
def test_a_wrong_answer_is_refused(stand_in, tmp_path, monkeypatch, answer, limits, said):
    vars(stand_in).update(answer)
    for name, limit in limits.items():
        monkeypatch.setattr(pacs, name, limit)
    with pytest.raises(WardroundError, match=said):
        stand_in.pacs.fetch(remote(SERIES), tmp_path)
    assert stand_in.shown == "Bearer abc"


def test_a_closing_boundary_may_arrive_in_pieces_and_before_an_epilogue(stand_in, tmp_path, monkeypatch):
    monkeypatch.setattr(pacs, "_CHUNK_BYTES", 3)
    headers = {"Content-Type": 'multipart/related; type="application/dicom"; Boundary="b"'}
    vars(stand_in).update(headers=headers, chunks=[part()[2:], part(), b"\r\n--b--\r\nThat is all."])
    assert len(list(stand_in.pacs.fetch(remote(SERIES), tmp_path).iterdir())) == 2


def json_receipt(sequence, **attributes):
    return "application/dicom+json; charset=utf-8", writers.item(**{sequence: [writers.item(**attributes)]}).to_json()


def xml_receipt(sequence, tag, value):
    return "application/dicom+xml", (
        f'<NativeDicomModel xmlns="http://dicom.nema.org/PS3.19/models/NativeDICOM"><DicomAttribute tag="{sequence}">'
        f'<Item number="1"><DicomAttribute tag="{tag}"><Value number="1">{value}</Value></DicomAttribute></Item>'
        "</DicomAttribute></NativeDicomModel>"
    )


@pytest.mark.parametrize(
    ("status", "receipt", "said"),
    [
        (200, json_receipt("ReferencedSOPSequence", ReferencedSOPInstanceUID="1.2.7"), None),
        (202, xml_receipt("00081199", "00081155", "1.2.7"), None),
        (200, json_receipt("ReferencedSOPSequence", ReferencedSOPInstanceUID="1.2.8"), "did not confirm"),
        (202, json_receipt("FailedSOPSequence", FailureReason=0x0122), "structured reports .*0122"),
        (202, ("application/dicom+json", ""), "did not confirm.*no content"),
        (200, ("text/html", "<html><body>Sign in</body></html>"), "did not confirm.*text/html"),
        (200, ("application/json", '{"status": "ok"}'), "did not confirm"),
        (409, json_receipt("FailedSOPSequence", FailureReason=0xA700), "409.*out of room .*A700"),
        (409, xml_receipt("00081198", "00081197", 0xC122), "transfer syntax"),
        (409, ("text/plain", "The study\nis locked."), "The study is locked"),
        (401, ("text/plain", ""), "refuses access"),
    ],
)
def test_a_report_is_stored_only_if_the_pacs_names_it(stand_in, status, receipt, said):
    vars(stand_in).update(status=status, headers={"Content-Type": receipt[0]}, chunks=[receipt[1].encode()])
    with pytest.raises(WardroundError, match=said) if said else nullcontext():
        stand_in.pacs.store(b"report", "1.2.7")
    assert stand_in.shown == "Bearer abc"
