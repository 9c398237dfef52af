import errno
import io
import logging
import os
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from pydicom import dcmread

from tests.imaging.writers import dicom_image, write_dicom
from tests.operations.neighbours import another_process
from tests.reports.samples import examined, finding
from tests.server.harness import STUDY, Running, problem, study_settings, wait_for
from wardround.model.predictor import Predictor
from wardround_server.api import load, uploads
from wardround_server.service import OneModel
from wardround_server.state import StateFolder

PREDICTIONS = f"{STUDY}/predictions"
FORM = {"Content-Type": "multipart/form-data; boundary=b"}


def left_behind(client):
    return list(client.service.state.uploads.iterdir())


def test_an_upload_gets_the_answer_that_the_file_gets(taught, red_picture):
    direct = Predictor(taught.service.study("colours")[1]).predict({"path": red_picture})
    answer = taught.predict(red_picture).json()
    assert answer == direct.model_dump(mode="json")
    assert (answer["label"], answer["model_version"]) == ("red", 1)


def test_every_format_names_the_version_and_a_report_carries_a_code_that_was_added_later(taught, red_picture, tmp_path):
    taught.ok("POST", f"{STUDY}/labels", {"labels": [{"name": "red", "code": "371240000"}]})
    image = examined(dicom_image(np.asarray(Image.open(red_picture)), photometric="RGB"))
    files = {"file": write_dicom(tmp_path / "red.dcm", image).read_bytes()}
    answers = [taught.post(PREDICTIONS, params={"format": name}, files=files) for name in ("json", "fhir", "dicom")]
    assert [(answer.headers["Content-Type"], answer.headers["Wardround-Model-Version"]) for answer in answers] == [
        ("application/json", "1"),
        ("application/fhir+json", "1"),
        ("application/dicom", "1"),
    ]
    assert answers[1].json()["conclusionCode"][0]["coding"][0]["code"] == "371240000"
    report = dcmread(io.BytesIO(answers[2].content))
    assert (report.StudyInstanceUID, finding(report).value) == (image.StudyInstanceUID, "371240000")
    assert not left_behind(taught)


def test_a_photograph_gets_a_fhir_report_and_no_dicom_report(taught, red_picture):
    def ask(name):
        return taught.post(PREDICTIONS, params={"format": name}, files={"file": red_picture.read_bytes()})

    assert ask("fhir").json()["conclusionCode"][0]["text"] == "red"
    assert problem(ask("dicom"), 422)["code"] == "not_dicom"
    assert "'json', 'fhir' or 'dicom'" in problem(ask("pdf"), 422)["cause"]
    assert not left_behind(taught)


def test_an_upload_lies_in_private_under_a_neutral_name_and_is_deleted(taught, red_picture, monkeypatch):
    predict, seen = Predictor.predict, []

    def spy(self, sources, *more):
        seen.append((sources["path"], sources["path"].parents[1].stat().st_mode & 0o777))
        return predict(self, sources, *more)

    monkeypatch.setattr(Predictor, "predict", spy)
    taught.predict(red_picture)
    ((path, mode),) = seen
    assert "Roe" not in str(path) and mode == 0o700 and path.is_relative_to(taught.service.state.uploads)
    assert not left_behind(taught)


@pytest.mark.parametrize("keep", [0, 4, 200])
def test_a_damaged_image_is_refused_without_a_path_or_a_trace(taught, red_picture, keep, caplog):
    caplog.set_level(logging.INFO)
    red_picture.write_bytes(red_picture.read_bytes()[:keep])
    refusal = str(problem(taught.predict(red_picture), 422))
    assert "file (part 1)" in refusal and "uploads" not in refusal and "Roe" not in refusal + caplog.text
    assert not left_behind(taught)


@pytest.mark.parametrize(
    ("request_", "code"),
    [
        ({"json": {}}, "upload_invalid"),
        ({"content": b"nonsense", "headers": FORM}, "upload_invalid"),
        (
            {"content": b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\nab', "headers": FORM},
            "upload_invalid",
        ),
        ({"content": b"--b\r\nX: y\r\n\r\nab\r\n--b--\r\n", "headers": FORM}, "input_unknown"),
        ({"files": {"../image": b"x"}}, "input_unknown"),
        ({"files": {"file": b"x", "mask": b"x"}}, "input_unknown"),
    ],
)
def test_a_wrong_form_is_told_what_to_send(taught, request_, code):
    refusal = problem(taught.post(PREDICTIONS, **request_), 422)
    assert refusal["code"] == code and "-F file=@FILE" in refusal["remedy"]
    assert not left_behind(taught)


def test_too_many_parts_are_refused(taught):
    files = [("file", b"x")] * (uploads.MAX_PARTS + 1)
    assert problem(taught.post(PREDICTIONS, files=files), 413)["code"] == "too_many_parts"
    assert not left_behind(taught)


def test_a_study_without_a_model_says_so(empty, tiny_backbone, red_picture):
    empty.ok("POST", "/v1/studies", study_settings(tiny_backbone))
    assert problem(empty.predict(red_picture), 409)["code"] == "no_published_model"


def test_a_damaged_model_is_named_in_the_log_and_not_to_the_caller(restart, tmp_path, red_picture, caplog):
    (weights,) = (tmp_path / "state").rglob("model.safetensors")
    weights.write_bytes(b"damaged")
    with restart() as client:
        refusal = problem(client.predict(red_picture), 503)
    assert str(tmp_path) not in str(refusal) and str(weights.parent) in caplog.text


def test_what_a_crash_left_is_deleted_and_what_another_process_uses_is_not(restart, tmp_path):
    for name in "0-left", "7-left":
        (left := tmp_path / "state" / "wardround-uploads" / name).mkdir()
        (left / "file").write_bytes(b"pixels")
    (half_written := next((tmp_path / "state" / "models").iterdir()) / ".partial-1").mkdir()
    with restart() as client:
        assert not left_behind(client)
        wait_for(lambda: not half_written.exists(), "the half-written version to go")
        in_use = client.service.uploads.new_folder()
        with another_process(client):
            assert left_behind(client) == [in_use]


def test_an_unexpected_error_is_logged_without_its_text(taught, red_picture, monkeypatch):
    monkeypatch.setattr(Predictor, "predict", lambda *_: int(red_picture.name))
    with pytest.raises(RuntimeError, match="ValueError") as logged:
        taught.predict(red_picture)
    assert "Roe" not in "".join(traceback.format_exception(logged.value))
    assert not left_behind(taught)


def test_sixteen_compute_at_once_and_the_rest_wait_or_are_refused(taught, red_picture, monkeypatch):
    predict, entered, go = Predictor.predict, [], threading.Event()
    monkeypatch.setattr(Predictor, "predict", lambda *given: (entered.append(1), go.wait(120), predict(*given))[2])
    monkeypatch.setitem(load.MAX_IN_PROGRESS, "predictions", 18)
    computing = taught.app.state.workload.computing
    with ThreadPoolExecutor(18) as pool:
        answers = [pool.submit(taught.predict, red_picture) for _ in range(18)]
        wait_for(lambda: (len(entered), computing.statistics().tasks_waiting) == (16, 2), "a full queue")
        refused = taught.predict(red_picture)
        assert (problem(refused, 503)["code"], refused.headers["Retry-After"]) == ("busy", "2")
        assert taught.get(STUDY).is_success
        assert "wardround_predictions_in_progress 18.0" in taught.get("/metrics").text
        go.set()
    assert [answer.result().json()["label"] for answer in answers] == ["red"] * 18


@pytest.mark.parametrize(
    ("limit", "status", "code"),
    [("uploads.MAX_PICTURE_BYTES", 413, "body_too_large"), ("predictions.MAX_HELD_BYTES", 503, "busy")],
)
def test_an_upload_of_unstated_length_is_cut_off_at_the_limit(taught, monkeypatch, limit, status, code):
    monkeypatch.setattr(f"wardround_server.api.{limit}", 1 << 20)
    chunks = [b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n', bytes(2 << 20)]
    assert problem(taught.post(PREDICTIONS, content=iter(chunks), headers=FORM), status)["code"] == code
    assert not left_behind(taught) and not taught.app.state.workload.uploads


def test_a_full_disk_is_named(taught, red_picture, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(uploads._PartWriter, "_write", fail)
    assert "No space left" in problem(taught.predict(red_picture), 503)["cause"]
    assert not left_behind(taught)


def test_every_process_answers_from_one_version_and_follows_a_publish_at_once(taught, red_picture):
    expected = [taught.predict(red_picture).json()]
    taught.ended(taught.start_round("south/main"))
    expected.append(taught.predict(red_picture).json())
    assert [len(answer["classes"]) for answer in expected] == [2, 3]
    with another_process(taught) as other, ThreadPoolExecutor(4) as pool:
        for version in 1, 2, 1, 2, 1:
            meanwhile = [pool.submit(each.predict, red_picture) for each in (taught, other) * 4]
            taught.ok("POST", f"{STUDY}/models/{version}/publish")
            at_once = other.predict(red_picture).json()
            assert at_once["model_version"] == version
            for answer in (at_once, *(each.result().json() for each in meanwhile)):
                alone = expected[answer["model_version"] - 1]
                # Cases that share a batch are summed in another order.
                assert answer == alone | {"classes": [pytest.approx(item, abs=1e-4) for item in alone["classes"]]}


def test_a_version_that_is_purged_while_it_loads_gives_way_to_its_successor(taught, red_picture, monkeypatch):
    taught.ended(taught.start_round("south/main"))
    predictors = taught.service.predictors
    get = predictors.get

    def overtaken(folder):
        if folder.name == "2" and threading.current_thread().name.startswith("AnyIO"):
            taught.ended(taught.withdraw("south")["number"])
            assert 2 not in taught.kept()
            predictors.keep([])
        return get(folder)

    monkeypatch.setattr(predictors, "get", overtaken)
    assert taught.predict(red_picture).json()["model_version"] == 3


def test_every_process_loads_a_published_version_unasked_and_lets_go_of_a_withdrawn_one(taught, red_picture):
    with another_process(taught) as other:
        loaded = other.service.predictors._loaded
        wait_for(lambda: [folder.name for folder, _ in list(loaded.values())] == ["1"], "version 1")
        taught.withdraw("north")
        wait_for(lambda: not loaded, "no version")
        assert problem(other.predict(red_picture), 409)["code"] == "no_published_model"


def test_one_model_serves_the_same_answer_and_nothing_of_the_federation(taught, red_picture, tmp_path):
    (tmp_path / "ward").mkdir()
    with Running(OneModel(StateFolder(tmp_path / "ward"), taught.service.study("colours")[1])) as ward:
        assert ward.predict(red_picture).json() == taught.predict(red_picture).json()
        problem(ward.post(PREDICTIONS, headers={"Authorization": taught.headers["Authorization"]}), 401)
        for path in "/v1/sites", f"{STUDY}/rounds", "/v1/studies/other":
            problem(ward.get(path), 404)
