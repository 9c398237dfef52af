import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.harness import STUDY, Running, problem, study_settings, wait_for
from wardround.model.predictor import Predictor
from wardround_server.api import predictions, uploads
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


def test_an_upload_lies_in_private_under_a_neutral_name_and_is_deleted(taught, red_picture, monkeypatch):
    predict, seen = Predictor.predict, []

    def spy(self, sources, mask):
        seen.append((sources["path"], sources["path"].parents[1].stat().st_mode & 0o777))
        return predict(self, sources, mask)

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


def test_a_start_removes_what_a_crash_left(restart, tmp_path):
    (tmp_path / "state" / "wardround-uploads" / "left").write_bytes(b"pixels")
    with restart() as client:
        assert not left_behind(client)


def test_work_is_bounded_and_other_routes_keep_answering(taught, red_picture, monkeypatch):
    predict, entered, go = Predictor.predict, [], threading.Event()
    monkeypatch.setattr(Predictor, "predict", lambda *given: (entered.append(1), go.wait(60), predict(*given))[2])
    monkeypatch.setattr(predictions, "MAX_IN_PROGRESS", 4)
    computing = taught.app.state.workload.computing
    with ThreadPoolExecutor(4) as pool:
        answers = [pool.submit(taught.predict, red_picture) for _ in range(4)]
        wait_for(lambda: (len(entered), computing.statistics().tasks_waiting) == (2, 2), "a full queue")
        assert problem(taught.predict(red_picture), 503)["code"] == "busy"
        assert taught.get("/readyz").is_success
        go.set()
    assert [answer.result().json()["label"] for answer in answers] == ["red"] * 4


def test_each_answer_is_one_versions_while_versions_change(taught, red_picture):
    expected = [taught.predict(red_picture).json()]
    taught.ended(taught.start_round("south/main"))
    expected.append(taught.predict(red_picture).json())
    assert [len(answer["classes"]) for answer in expected] == [2, 3]
    with ThreadPoolExecutor(4) as pool:
        answers = [pool.submit(taught.predict, red_picture) for _ in range(24)]
        for index, answer in enumerate(answers):
            taught.ok("POST", f"{STUDY}/models/{1 + index % 2}/publish")
            assert answer.result().json() in expected


def test_a_published_version_is_loaded_before_it_is_asked_for(taught, monkeypatch):
    load, loaded = Predictor.__init__, []
    monkeypatch.setattr(Predictor, "__init__", lambda self, folder: (load(self, folder), loaded.append(folder.name))[0])
    taught.ended(taught.start_round("south/main"))
    wait_for(lambda: "2" in loaded, "version 2")
    loaded.clear()
    taught.ok("POST", f"{STUDY}/models/1/publish")
    wait_for(lambda: loaded == ["1"], "version 1")


def test_one_model_serves_the_same_answer_and_nothing_of_the_federation(taught, red_picture, tmp_path):
    (tmp_path / "ward").mkdir()
    with Running(OneModel(StateFolder(tmp_path / "ward"), taught.service.study("colours")[1])) as ward:
        assert ward.predict(red_picture).json() == taught.predict(red_picture).json()
        problem(ward.post(PREDICTIONS, headers={"Authorization": taught.headers["Authorization"]}), 401)
        for path in "/v1/sites", f"{STUDY}/rounds", "/v1/studies/other":
            problem(ward.get(path), 404)
