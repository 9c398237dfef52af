"""The examples of the OpenAPI schema."""

import json
import re
from pathlib import Path

import jsonschema_rs
import pytest
from fhir.resources.R4B.diagnosticreport import DiagnosticReport

from tests.server.harness import InProcessLink, coordinator
from wardround_client.state import NodeKey
from wardround_server.api import examples

PREDICTIONS = "/v1/studies/{study}/predictions"


@pytest.fixture(scope="module")
def client(own_machine, tmp_path_factory):
    root = tmp_path_factory.mktemp("examples")
    with coordinator(root / "state", InProcessLink(root / "sites")) as running:
        yield running


@pytest.fixture(scope="module")
def schema(client):
    return client.ok("GET", "/openapi.json")


def operations(schema):
    return {f"{method.upper()} {path}": each for path, ways in schema["paths"].items() for method, each in ways.items()}


def values(content):
    return [example["value"] for example in content.get("examples", {}).values()]


def test_every_body_and_refusal_has_examples_that_fit_the_schema(schema):
    for route, operation in operations(schema).items():
        bodies = list(operation.get("requestBody", {}).get("content", {}).values())
        answers = [each for answer in operation["responses"].values() for each in answer.get("content", {}).values()]
        assert all(map(values, bodies)), route
        assert "security" not in operation or any(map(values, answers)), route
        for content in *bodies, *answers:
            validator = jsonschema_rs.Draft202012Validator(content["schema"] | {"components": schema["components"]})
            assert [str(error) for value in values(content) for error in validator.iter_errors(value)] == [], route
    assert {*examples._BODIES, *examples._OWN_PROBLEMS} <= operations(schema).keys()


def test_a_prediction_is_shown_in_each_format(schema):
    content = schema["paths"][PREDICTIONS]["post"]["responses"]["200"]["content"]
    answers = values(content["application/json"])
    assert [answer["label"] for answer in answers] == ["melanoma", None, "melanoma", "melanoma"]
    assert [bool(answer["not_learnt"]) for answer in answers] == [False, False, True, False]
    (report,) = values(content["application/fhir+json"])
    assert DiagnosticReport.model_validate_json(json.dumps(report)).conclusionCode[0].text == "melanoma"
    assert "application/dicom" in content


def test_the_routes_accept_their_examples(client, schema, tiny_backbone, monkeypatch):
    monkeypatch.setenv("WARDROUND_BACKBONE", str(tiny_backbone))

    def statuses(route, token=None, **changes):
        method, path = route.format(study="skin", name="dermoscopy", version=1).split()
        bodies = values(operations(schema)[route]["requestBody"]["content"]["application/json"])
        headers = token and {"Authorization": f"Bearer {token}"}
        return {client.request(method, path, json=body | changes, headers=headers).status_code for body in bodies}

    assert statuses("POST /v1/studies") == statuses("POST /v1/invitations") == statuses("POST /v1/tokens") == {201}
    assert statuses("POST /v1/studies/{study}/labels") == {200}
    assert statuses(
        "POST /v1/sites", secret=client.enrolment("west")["secret"], public_key_pem=NodeKey().public_pem
    ) == {201}
    assert statuses("PUT /v1/studies/{study}/domains/{name}", client.enrol("north")) == {200}
    assert statuses("POST /v1/studies/{study}/models/{version}/publish") == {404}
    client.link.go.clear()
    assert statuses("POST /v1/studies/{study}/rounds") == statuses("POST /v1/studies/{study}/withdrawals") == {202}


def test_each_problem_has_the_status_that_the_manual_gives():
    manual = (Path(__file__).parents[2] / "docs" / "reference" / "api.md").read_text()
    for code, (status, _, _) in examples._PROBLEMS.items():
        assert re.search(rf"^\| {status}\b.*`{code}`", manual, re.MULTILINE), code
