"""All that release 0.1.0 documented is still there. Other tests show what each thing does."""

import inspect
import re
import tomllib
from pathlib import Path

import pytest
import typer

import wardround
from tests.released.conftest import RELEASES, stored_model
from tests.server.harness import InProcessLink, coordinator
from wardround_cli.main import app

REPOSITORY = Path(__file__).parents[2]
DOCUMENTED = tomllib.loads((Path(__file__).parent / "documented.toml").read_text())


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    root = tmp_path_factory.mktemp("documented")
    with coordinator(root / "state", InProcessLink(root)) as running:
        yield running


@pytest.fixture(scope="module")
def description(client):
    return client.get("/openapi.json").json()


def resolved(description, schema):
    first = schema.get("anyOf", schema.get("allOf", [schema]))[0]
    if "$ref" not in first:
        return first
    return description["components"]["schemas"][first["$ref"].rpartition("/")[2]]


def body_of(description, operation):
    for content in operation.get("requestBody", {}).get("content", {}).values():
        return resolved(description, content["schema"])
    return {"properties": {}}


def without_names(path):
    return re.sub(r"{\w+}", "{}", path)


@pytest.mark.parametrize("name", DOCUMENTED["commands"])
def test_a_command_takes_its_arguments_options_and_variables(name):
    command = typer.main.get_command(app)
    for word in name.split():
        command = command.commands[word]
    words = DOCUMENTED["commands"][name].split()
    named = {word for word in words if word.startswith(("-", "$"))}
    arguments_then = [word for word in words if word not in named]
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    options = [each for each in command.params if each.param_type_name == "option"]

    spellings = {spelling for each in options for spelling in (*each.opts, *each.secondary_opts, f"${each.envvar}")}
    assert named <= spellings
    assert all(named.intersection(each.opts) for each in options if each.required)
    assert len(arguments) >= len(arguments_then)
    assert sum(each.required for each in arguments) <= sum(not word.startswith("[") for word in arguments_then)


@pytest.mark.parametrize("route", DOCUMENTED["routes"])
def test_a_route_takes_its_parameters_and_fields_and_needs_no_others(description, route):
    method, path = route.split()
    paths = {without_names(each): operations for each, operations in description["paths"].items()}
    operation = paths[without_names(path)][method.lower()]
    parameters = [each for each in operation.get("parameters", []) if each["in"] != "path"]
    body = body_of(description, operation)
    taken = {each["name"] for each in parameters} | set(body["properties"])
    needed = {each["name"] for each in parameters if each["required"]} | set(body.get("required", []))
    assert needed <= set(DOCUMENTED["routes"][route].split()) <= taken


def test_the_pages_and_the_metrics_are_served(client):
    assert client.get("/docs").is_success
    assert client.get("/").is_success
    metrics = client.get("/metrics").text
    assert [name for name in DOCUMENTED["metrics"] if f"# TYPE wardround_{name} " not in metrics] == []


def test_a_study_takes_its_settings(description):
    study = body_of(description, description["paths"]["/v1/studies"]["post"])
    for table, names in DOCUMENTED["settings"].items():
        schema = study if table == "study" else resolved(description, study["properties"][table])
        assert set(names.split()) <= set(schema["properties"])


def test_the_variables_that_belong_to_no_option_are_named_in_the_source():
    files = [path for folder in ("shared", "client", "server", "cli") for path in (REPOSITORY / folder).rglob("*.py")]
    named = {name for path in files for name in re.findall(r"WARDROUND_\w+", path.read_text())}
    assert set(DOCUMENTED["variables"]) <= named


def test_the_hospitals_compose_file_reads_its_variables_and_make_has_its_targets():
    compose_file = (REPOSITORY / "docker-compose.hospital.yml").read_text()
    assert set(DOCUMENTED["hospital_variables"]) <= set(re.findall(r"\${(\w+)", compose_file))
    assert set(DOCUMENTED["make_targets"]) <= set(re.findall(r"^(\w+):", (REPOSITORY / "Makefile").read_text(), re.M))


def test_the_python_interface_has_its_names(tmp_path):
    model = wardround.load(stored_model(RELEASES[0], "image", tmp_path))
    assert (model.study, model.version, model.inputs, model.takes_mask) == ("grain", 2, ("path",), False)
    assert model.labels == ("smooth", "grainy", "coarse")

    answer = model.predict(inputs={"path": str(RELEASES[0] / "cases" / "smooth.png")}, mask=None, heat_map=False)
    assert isinstance(answer, wardround.Prediction)
    assert answer.label == answer.label_set[0] == answer.classes[0].label == "smooth"
    assert {"unfamiliar", "study", "model_version", "warnings", "notes", "heat_map"} <= set(dir(answer))
    assert model.fhir_report(answer, inputs=None)["resourceType"] == "DiagnosticReport"
    assert "inputs" in inspect.signature(model.dicom_report).parameters

    with pytest.raises(wardround.InputError) as refusal:
        model.predict(tmp_path / "absent.png")
    assert isinstance(refusal.value, wardround.WardroundError)
    assert refusal.value.code and refusal.value.cause and refusal.value.remedy
