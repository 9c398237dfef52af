"""`wardround.Client` against the real routes, in this process."""

import json

import httpx
import pytest

import wardround
from tests.server.harness import STUDY
from wardround.protocol.labels import NewLabel
from wardround.protocol.views import Tombstone


def with_new_fields(value):
    """What a later release might send: one field more in every object that has fields of its own."""
    if isinstance(value, list):
        return [with_new_fields(item) for item in value]
    if isinstance(value, dict):
        nested = {key: item if key in ("classes", "detail") else with_new_fields(item) for key, item in value.items()}
        return nested | {"added_later": [1]}
    return value


@pytest.fixture
def connect(taught, monkeypatch):
    def open_client(change=None):
        def answer(request):
            sent = {"content": request.content, "headers": dict(request.headers)}
            real = taught.request(request.method, request.url.raw_path.decode(), **sent)
            if change:
                return httpx.Response(real.status_code, json=change(real.json()))
            return httpx.Response(real.status_code, content=real.content)

        monkeypatch.setattr(httpx.Client, "_init_transport", lambda *_, **__: httpx.MockTransport(answer))
        monkeypatch.setenv("WARDROUND_URL", "https://localhost")
        monkeypatch.setenv("WARDROUND_TOKEN", taught.headers["Authorization"].split()[1])
        return wardround.connect()

    return open_client


def read_all(client):
    return {
        "/v1/studies": client.studies(),
        f"{STUDY}/labels": client.labels("colours"),
        f"{STUDY}/domains": client.domains("colours"),
        f"{STUDY}/rounds": client.rounds("colours"),
        f"{STUDY}/models": client.versions("colours"),
        f"{STUDY}/unfamiliar": client.unfamiliar("colours"),
        "/v1/sites": client.sites(),
        "/v1/tokens": client.tokens(),
        "/v1/audit": client.audit(),
    }


def test_answers_are_what_the_routes_send_even_from_a_newer_coordinator(connect, taught, red_picture):
    client, newer = connect(), connect(with_new_fields)
    assert newer.predict("colours", red_picture) == client.predict("colours", red_picture)
    answers = read_all(client)
    for path, views in answers.items():
        printed = json.dumps([view.model_dump(mode="json") for view in views])
        assert views and printed == json.dumps(taught.get(path).json()), path
    assert read_all(newer) == answers


def test_a_site_does_not_pass_over_a_setting_that_it_does_not_know(connect):
    assert connect(lambda study: study | {"added_later": 1}).study_to_approve("colours").labels
    with pytest.raises(wardround.WardroundError, match=r"settings\.added_later") as refusal:
        connect(with_new_fields).study_to_approve("colours")
    assert refusal.value.code == "protocol_mismatch"


def test_an_answer_of_another_shape_is_an_error_that_says_what_to_do(connect):
    with pytest.raises(wardround.WardroundError, match="Install the coordinator's"):
        connect(lambda _: [{"number": "one"}]).rounds("colours")


def test_a_study_is_run_from_python(connect, red_picture, tmp_path):
    with connect() as client:
        assert client.add_labels("colours", [NewLabel(name="red", aliases=("rot",))])[0].aliases == ("rot",)
        round_ = client.wait_for_round("colours", client.start_round("colours", ["south/main"]).number)
        assert (round_.state, client.version("colours").version) == ("succeeded", round_.version)
        client.download("colours", tmp_path / "model")
        served = client.predict("colours", str(red_picture))
        offline = wardround.load(tmp_path / "model").predict(red_picture)
        assert (served.label, served.model_version) == (offline.label, offline.model_version) == ("red", 2)
        client.purge("colours", 1)
        assert [isinstance(each, Tombstone) for each in client.versions("colours")] == [True, False]
        with pytest.raises(wardround.InputError, match="takes the input"):
            client.predict("colours", {"t1": red_picture})


def test_weights_that_do_not_match_their_manifest_are_not_kept(connect, taught, tmp_path):
    [weights] = taught.service.state.models.rglob("model.safetensors")
    weights.write_bytes(b"other weights")
    with pytest.raises(wardround.WardroundError, match="do not match"):
        connect().download("colours", tmp_path / "model")
    assert not (tmp_path / "model").exists()
