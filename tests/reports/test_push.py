"""DICOM push, between a real Orthanc and the node. Both are in a network namespace that has only a loopback."""

import errno
import io
import logging
import socket
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from pydicom import dcmread, uid
from pynetdicom import AE, Association, evt

from tests.imaging import writers
from tests.released.conftest import BACKBONE, RELEASES, stored_model
from tests.reports.orthanc import started
from tests.reports.programs import complaints
from tests.reports.samples import examined, items
from tests.server.harness import wait_for
from wardround.errors import InputError
from wardround.protocol.study import Study
from wardround.reports.structured import dicom_bytes
from wardround.reports.wording import conclusion
from wardround_server.push import archive, inbox, node
from wardround_server.push.settings import PushSettings
from wardround_server.refusals import Unavailable
from wardround_server.service import OneModel
from wardround_server.state import StateFolder

PORT = 11112
SETTINGS = {
    "pacs": {"ae_title": "ORTHANC", "host": "127.0.0.1", "port": 4242},
    "callers": [{"ae_title": "ORTHANC", "address": "127.0.0.1"}, {"ae_title": "MR2", "address": "127.0.0.2"}],
    "quiet_seconds": 0.1,
}


@pytest.fixture(scope="module")
def ward(tmp_path_factory):
    """Orthanc and a served model of MR volumes. `inside` calls a function in their namespace."""
    root = tmp_path_factory.mktemp("push")
    dicom = {"DicomServerEnabled": True, "DicomModalities": {"node": ["WARDROUND", "127.0.0.1", PORT]}, "Plugins": []}
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        # Orthanc would otherwise pause for 40 ms in every message.
        patch.setenv("TCP_NODELAY", "1")
        orthanc = stack.enter_context(started(root, **dicom))
        patch.setenv("WARDROUND_BACKBONE", str(BACKBONE))
        patch.setattr(node, "_LOOK_EVERY_S", 0.02)
        service = OneModel(StateFolder(root / "state"), stored_model(RELEASES[0], "volume", root))
        with service.running(), ThreadPoolExecutor(1, initializer=orthanc.namespace.move_this_thread_in) as thread:
            yield SimpleNamespace(
                rest=orthanc.rest, service=service, inside=lambda *call: thread.submit(*call).result()
            )


@pytest.fixture
def listen(ward, caplog):
    caplog.set_level(logging.INFO, "wardround_server")
    with ExitStack() as stack:
        yield lambda **more: ward.inside(
            stack.enter_context, node.listening(PushSettings(**SETTINGS | more), ward.service)
        )
    assert not list(ward.service.state.uploads.iterdir())
    ours = "".join(record.message for record in caplog.records if record.name.startswith("wardround"))
    assert "Test^Case" not in ours and writers.PATIENT not in ours and "1.2.826" not in ours


@pytest.fixture
def logged(caplog):
    return lambda words: wait_for(lambda: words in caplog.text, words)


def series(examination=None, seed=0, **attributes):
    """Nine slices in the order of their positions. No header says how many there are."""
    uids = {"StudyInstanceUID": examination or uid.generate_uid(), "SeriesInstanceUID": uid.generate_uid()}
    return [examined(image, **uids | attributes) for image in writers.classic_series(*writers.phantom(seed=seed))]


def archived(ward, images):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as files:
        for number, image in enumerate(images):
            files.writestr(f"{number:02}.dcm", dicom_bytes(image))
    return [stored["ID"] for stored in ward.rest.post("/instances", content=content.getvalue()).json()]


def route(ward, ids):
    ward.rest.post("/modalities/node/store", json=ids).raise_for_status()


def reports(ward, images):
    query = {"Level": "Instance", "Query": {"StudyInstanceUID": images[0].StudyInstanceUID, "Modality": "SR"}}
    found = ward.rest.post("/tools/find", json=query).json()
    return [dcmread(io.BytesIO(ward.rest.get(f"/instances/{each}/file").content)) for each in found]


def referred_to(report):
    (examination,) = report.CurrentRequestedProcedureEvidenceSequence
    found = examination.ReferencedSeriesSequence
    return {image.ReferencedSOPInstanceUID for each in found for image in each.ReferencedSOPSequence}


@contextmanager
def scanner(ward, title="MR2", address="127.0.0.2", called="WARDROUND"):
    entity = AE(title)
    entity.dimse_timeout = 10
    entity.add_requested_context(uid.MRImageStorage, uid.ExplicitVRLittleEndian)
    association = ward.inside(lambda: entity.associate("127.0.0.1", PORT, ae_title=called, bind_address=(address, 0)))
    try:
        yield association
    finally:
        association.release()


def test_a_series_gets_one_report_with_the_answer_that_its_files_get(ward, listen, logged, tmp_path):
    listen()
    ward.rest.post("/modalities/node/echo").raise_for_status()
    images = series()
    archived(ward, images)
    (examination,) = ward.rest.post("/tools/lookup", content=images[0].StudyInstanceUID).json()
    route(ward, [examination["ID"]])
    logged("is answered from 9 image(s)")
    (report,) = reports(ward, images)
    expected = ward.service.predictor("volume").predict({"path": writers.write_series(tmp_path / "files", images)})
    assert items(report, "Conclusion")[0].TextValue == conclusion(expected)
    assert referred_to(report) == {image.SOPInstanceUID for image in images}
    report.save_as(tmp_path / "report.dcm")
    assert complaints(tmp_path / "report.dcm") == []
    # As a PACS does that routes an examination whenever it has grown.
    route(ward, [examination["ID"]])
    logged("gets no second report")
    logged("is left out")
    assert len(reports(ward, images)) == 1


def test_a_transfer_that_breaks_off_gets_no_answer_until_the_rest_has_come(ward, listen, logged, caplog):
    def cut_within_an_image(association):
        association.dimse_timeout = 0.2
        association.bind(evt.EVT_PDU_SENT, lambda _: association.dul.socket.socket.shutdown(socket.SHUT_RDWR))
        assert "Status" not in association.send_c_store(images[8])

    listen()
    images = series()
    ids = archived(ward, images)
    for sent, end in (
        (images[:6], Association.release),
        (images[6:7], Association.abort),
        (images[7:8], cut_within_an_image),
    ):
        with scanner(ward) as association:
            assert {association.send_c_store(image).Status for image in sent} == {0}
            end(association)
        logged(f"{images.index(sent[-1]) + 1} images of a series have arrived, and the PACS has 9")
    assert reports(ward, images) == [] and "answered" not in caplog.text
    route(ward, ids[7:])
    logged("is answered from 9 image(s)")
    assert len(referred_to(*reports(ward, images))) == 9


def test_what_stays_partial_unconfirmed_or_unfit_is_deleted_without_a_report(ward, listen, logged, caplog):
    listen(patience_minutes=0.01, series={"path": {"exclude": ["dwi"]}})
    partial, unknown, other = series(), series(), series(Modality="CT")
    unwanted = series(SeriesDescription="DWI")[:1] + series(SeriesDescription="localizer")[:1]
    route(ward, archived(ward, partial)[:3] + archived(ward, other[:3] + unwanted))
    with scanner(ward) as association:
        association.send_c_store(unknown[0])
    logged("is given up, and gets no report. 3 images of a series have arrived")
    logged("is given up, and gets no report. The PACS does not hold the series")
    logged("gets no report (wrong_modality)")
    wait_for(lambda: not list(ward.service.state.uploads.glob("*/*")), "the images' deletion")
    assert caplog.text.count("is left out") == 2
    assert [reports(ward, images) for images in (partial, unknown, other)] == [[], [], []]


def test_a_case_of_several_series_waits_for_each_that_a_rule_may_mean(ward, listen, logged):
    listen(series={"path": {"description": "dynamic", "phase": 1}})
    first = series(SeriesDescription="dynamic", TemporalPositionIdentifier=1)
    second = series(first[0].StudyInstanceUID, 1, SeriesDescription="dynamic", TemporalPositionIdentifier=2)
    archived(ward, series(first[0].StudyInstanceUID, SeriesDescription="t2")[:1])
    late = archived(ward, first)
    route(ward, archived(ward, second))
    logged("0 images of a series have arrived, and the PACS has 9")
    route(ward, late)
    logged("is answered")
    assert referred_to(*reports(ward, first)) == {image.SOPInstanceUID for image in first}


def test_a_report_waits_for_a_pacs_that_fails(ward, listen, logged, monkeypatch):
    def elsewhere(settings):
        return settings.model_copy(update={"pacs": settings.pacs.model_copy(update={"port": 4243})})

    store = archive.store
    listen()
    images = series()
    with monkeypatch.context() as patch:
        patch.setattr(archive, "store", lambda settings, report: store(elsewhere(settings), report))
        route(ward, archived(ward, images))
        logged("port 4243 cannot be reached")
    logged("the PACS has its report")
    assert len(reports(ward, images)) == 1
    with pytest.raises(Unavailable, match="The PACS ORTHANC"):
        ward.inside(archive.list_series, PushSettings(**SETTINGS, ae_title="STRANGER"), images[0].StudyInstanceUID, "")


def test_only_a_named_caller_at_its_own_address_gets_in(ward, listen, logged):
    listen()
    for stranger in {"address": "127.0.0.3"}, {"title": "MR3"}, {"title": "ORTHANC"}, {"called": "OTHER"}:
        with scanner(ward, **stranger) as association:
            assert not association.is_established, stranger
    logged("from 127.0.0.3, which is not among the callers")
    logged("Refused ORTHANC at 127.0.0.2")
    logged("called OTHER and not WARDROUND")


def test_past_a_limit_an_image_is_refused_at_once_and_does_not_count(ward, listen, logged, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(inbox, "MAX_CASES_A_MINUTE", 1)
    listen()
    images = series()[:2]
    archived(ward, images)
    hindrances = [
        (inbox, "MAX_CASE_BYTES", 2000, images[1], "GiB in a case"),
        (inbox, "MAX_HELD_BYTES", 2000, images[1], "GiB of waiting images"),
        (inbox, "MAX_IMAGES_IN_A_CASE", 1, images[1], "1 images in a case"),
        (inbox, "MAX_CASES", 1, series()[0], "1 waiting cases"),
        (inbox, "MAX_CASES", 2, series()[0], "1 cases a minute"),
        (Path, "write_bytes", full_disk, images[1], "No space left"),
    ]
    with scanner(ward) as association:
        assert association.send_c_store(images[0]).Status == 0
        for owner, name, value, image, words in hindrances:
            with monkeypatch.context() as patch:
                patch.setattr(owner, name, value)
                status = association.send_c_store(image)
            assert status.Status == 0xA700 and words in status.ErrorComment
        assert association.send_c_store(series(SeriesInstanceUID="")[0]).Status == 0xC000
        with monkeypatch.context() as patch:
            patch.setattr(node, "MAX_CONNECTIONS", 1)
            with scanner(ward) as second:
                assert not second.is_established
            patch.setattr(node, "MAX_OBJECT_BYTES", 1000)
            association.dimse_timeout = 0.2
            assert "Status" not in association.send_c_store(images[1])
    logged("sent an object of over")
    logged("1 images of a series have arrived, and the PACS has 2")


def test_settings_that_do_not_fit_stop_the_start(tmp_path, wardround):
    two = Study(name="hearts", kind="volume", inputs=["diastole", "systole"])
    with pytest.raises(InputError, match=r"\[series.diastole\] and \[series.systole\]"):
        PushSettings(**SETTINGS).require_fit(two)
    with pytest.raises(InputError, match="needs a mask"):
        PushSettings(**SETTINGS).require_fit(Study(name="nodules", kind="volume", mask=True))
    (file := tmp_path / "dicom.toml").write_text('[pacs]\nae_title = "PACS"\nhost = "localhost"\nport = 104\n')
    assert "goes with --model" in wardround("serve", "--dicom", file, status=2).err
    assert "is not valid: callers:" in wardround("serve", "--dicom", file, "--model", tmp_path, status=2).err
    assert PushSettings(**SETTINGS).listens_on == "127.0.0.1"
