"""Examples for the OpenAPI schema, so that every form on /docs starts with a body that works."""

import json
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI

from wardround.errors import WardroundError
from wardround.imaging.formats import ACCEPTED
from wardround.protocol.labels import Label
from wardround.protocol.results import ClassScore, HeatView, Prediction
from wardround.protocol.versions import Versions
from wardround_server.api.predictions import MEDIA_TYPES, VERSION_HEADER
from wardround_server.api.problems import MEDIA_TYPE, problem_response

Json = dict[str, Any]

_STUDY = "/v1/studies/{study}"
_PREDICT = f"POST {_STUDY}/predictions"
_LABELS = Label(id=0, name="nevus"), Label(id=1, name="melanoma", code="372244006"), Label(id=2, name="dermatofibroma")
_PARAMETERS = {"study": "skin", "number": 1, "version": 1, "label_id": 0}
_PUBLIC_KEY = "-----BEGIN PUBLIC KEY-----\n...\n-----END PUBLIC KEY-----\n"

_BODIES: dict[str, dict[str, Json]] = {
    "POST /v1/studies": {
        "Photographs": {"name": "skin", "kind": "image", "modality": "photo", "labels": [{"name": "nevus"}]},
        "CT with a mask": {"name": "nodules", "kind": "volume", "modality": "CT", "mask": True},
        "Named inputs": {"name": "cardiac", "kind": "volume", "modality": "MR", "inputs": ["diastole", "systole"]},
    },
    f"POST {_STUDY}/labels": {
        "A name": {"labels": [{"name": "dermatofibroma"}]},
        "With an alias and a code": {"labels": [{"name": "melanoma", "aliases": ["MEL"], "code": "372244006"}]},
    },
    f"PUT {_STUDY}/labels/{{label_id}}": {"A code for it": {"name": "nevus", "aliases": ["NV"], "code": "400096001"}},
    "POST /v1/invitations": {"A hospital": {"site": "north", "expires_in_days": 7}},
    "POST /v1/sites": {
        "As `site join` sends it": {"secret": "...", "public_key_pem": _PUBLIC_KEY, "versions": Versions().model_dump()}
    },
    f"PUT {_STUDY}/domains/{{name}}": {
        "Offered": {"name": "dermoscopy"},
        "Approved": {
            "name": "dermoscopy",
            "approved": True,
            "digest": "5f" * 32,
            "classes": {"0": 410, "1": 65},
            "answers_left": 1000,
        },
    },
    "POST /v1/sites/{name}/confirm": {"It has withdrawn nothing": {"withdrawals": []}},
    f"POST {_STUDY}/rounds": {"One domain": {"domains": ["north/dermoscopy"]}},
    f"POST {_STUDY}/thresholds": {
        "An operating point": {"sensitivities": {"melanoma": 0.95}},
        "Label sets that hold for each class": {"sets_by_class": True},
    },
    f"POST {_STUDY}/models/{{version}}/evaluation": {"Everywhere": {}, "At one domain": {"domains": ["east/archive"]}},
    f"PUT {_STUDY}/archive": {"Put it aside": {"archived": True}},
    f"POST {_STUDY}/prunings": {"Keep three for a rollback": {"keep": 3, "days": 30}},
    f"POST {_STUDY}/withdrawals": {
        "A whole site": {"site": "north"},
        "One domain": {"site": "north", "domain": "dermoscopy"},
    },
    f"POST {_STUDY}/models/{{version}}/publish": {
        "An accepted version": {},
        "A rejected version": {"override_reason": "The steering group has accepted the loss at one site."},
    },
    "POST /v1/tokens": {"A ward": {"name": "Ward 4", "role": "clinician", "study": "skin", "expires_in_days": 90}},
}
_FORMS = {
    "One image, volume or zip": {"file": ["lesion.jpg"]},
    "A DICOM series and its mask": {"file": ["IM0001", "IM0002", "IM0003"], "mask": ["nodule.nii.gz"]},
    "Named inputs": {"diastole": ["ed.nii.gz"], "systole": ["es.nii.gz"]},
}

# By code: the status, the cause and the remedy.
_PROBLEMS = {
    "token_missing": (401, "The request has no token.", "Send the header Authorization: Bearer TOKEN."),
    "role_forbidden": (403, "The token's role may not do this.", "Use another token, or ask the admin for one."),
    "study_not_found": (404, "There is no study skin.", "Check its name."),
    "request_invalid": (422, "The request is not valid: name: A value is missing.", "Correct it and send it again."),
    "rate_limited": (429, "The token has made too many requests.", "Try again in 7 s."),
    "no_published_model": (409, "The study skin has no published model.", "Ask its coordinator to run a round."),
    "not_an_image": (422, "file (part 1) holds no image.", f"Give {ACCEPTED['image']}."),
    "not_dicom": (422, "This case is not DICOM.", "Give the original DICOM files, or ask for a FHIR report."),
    "busy": (503, "The coordinator is already working on 64 predictions.", "Try again in a few seconds."),
    "study_exists": (409, "There is a study skin already.", "Choose another name."),
    "label_conflict": (409, "Two labels would share a name or an alias.", "Choose another."),
    "invitation_used": (403, "The invitation has been used.", "Ask the coordinator for a new one."),
    "not_approved": (409, "north/dermoscopy is not approved.", "Ask the site to run `wardround site approve`."),
    "round_ended": (409, "Round 1 has ended.", "Start another."),
    "version_rejected": (409, "The gate rejected version 1.", "Give override_reason to publish it all the same."),
    "version_purged": (410, "Version 1 is purged.", "Choose another."),
    "version_in_use": (409, "Version 1 is published.", "Publish another first."),
    "not_ready": (503, "The coordinator is not ready.", "Try again in a few seconds."),
}
_OWN_PROBLEMS = {
    _PREDICT: ("not_an_image", "not_dicom", "no_published_model", "busy"),
    "POST /v1/studies": ("study_exists",),
    f"POST {_STUDY}/labels": ("label_conflict",),
    "POST /v1/sites": ("invitation_used",),
    f"POST {_STUDY}/rounds": ("not_approved",),
    f"POST {_STUDY}/rebuilds": ("no_published_model",),
    f"POST {_STUDY}/rounds/{{number}}/cancel": ("round_ended",),
    f"GET {_STUDY}/models/{{version}}": ("version_purged",),
    f"POST {_STUDY}/models/{{version}}/publish": ("version_rejected", "version_purged"),
    f"POST {_STUDY}/models/{{version}}/purge": ("version_in_use",),
    "GET /readyz": ("not_ready", "busy"),
}


def add_examples(app: FastAPI) -> None:
    """They are made when the schema is first asked for."""
    generate = app.openapi

    def with_examples() -> Json:
        schema = generate()
        if "x-examples" not in schema:
            for path, methods in schema["paths"].items():
                for method, operation in methods.items():
                    _illustrate(f"{method.upper()} {path}", operation)
            schema["x-examples"] = "Their figures are made up."
        return schema

    vars(app)["openapi"] = with_examples


def _illustrate(route: str, operation: Json) -> None:
    for parameter in operation.get("parameters", ()):
        if parameter["in"] == "path" and parameter["name"] in _PARAMETERS:
            parameter["example"] = _PARAMETERS[parameter["name"]]
    if route in _BODIES:
        operation["requestBody"]["content"]["application/json"]["examples"] = _named(_BODIES[route])
    if route == _PREDICT:
        operation["requestBody"]["content"]["multipart/form-data"]["examples"] = _named(_FORMS)
        _illustrate_answers(operation["responses"]["200"])
    problems = dict(map(_problem, _codes(route, operation)))
    if problems:
        operation["responses"]["default"]["content"][MEDIA_TYPE]["examples"] = problems


def _codes(route: str, operation: Json) -> list[str]:
    needs_token = "security" in operation
    general = {
        "request_invalid": route in _BODIES,
        "study_not_found": _STUDY in route,
        **dict.fromkeys(("token_missing", "role_forbidden", "rate_limited"), needs_token),
    }
    return [*_OWN_PROBLEMS.get(route, ()), *(code for code, applies in general.items() if applies)]


def _problem(code: str) -> tuple[str, Json]:
    status, cause, remedy = _PROBLEMS[code]
    body = problem_response(status, WardroundError(code, cause, remedy)).body
    return code, {"summary": f"{status} {HTTPStatus(status).phrase}: {code}", "value": json.loads(bytes(body))}


def _illustrate_answers(response: Json) -> None:
    from wardround.reports.fhir import diagnostic_report

    answers = _answers()
    response["description"] = "The answer, in the format that was asked for"
    response["headers"] = {VERSION_HEADER: {"schema": {"type": "integer"}, "description": "The version that answered"}}
    content = response["content"]
    content[MEDIA_TYPES["json"]]["examples"] = _named({k: v.model_dump(mode="json") for k, v in answers.items()})
    reports = {"A DiagnosticReport": diagnostic_report(answers["An answer"], _LABELS)}
    content[MEDIA_TYPES["fhir"]] = {"schema": {"type": "object"}, "examples": _named(reports)}
    content[MEDIA_TYPES["dicom"]] = {"schema": {"type": "string", "format": "binary"}}


def _answers() -> dict[str, Prediction]:
    answer = Prediction(
        label="melanoma",
        unfamiliar=False,
        label_set=("melanoma", "nevus"),
        classes=(
            ClassScore(label="melanoma", probability=0.71, similarity=0.42, patients=240, sites=3),
            ClassScore(label="nevus", probability=0.27, similarity=0.35, patients=1310, sites=3),
            ClassScore(label="dermatofibroma", probability=0.02, similarity=0.08, patients=31, sites=1),
        ),
        study="skin",
        model_version=3,
    )
    warning = "unfamiliar image: it is unlike those that the study learnt from, so its probabilities mean nothing."
    not_learnt = "This version has not learnt vascular lesion. It gives such a case another label."
    pictures = {"picture_png": "iVBORw0KGgo...", "overlay_png": "iVBORw0KGgo..."}
    view = HeatView(input="path", plane=None, slice=1, heat=((0.0, 0.31), (0.12, 1.0)), **pictures)
    return {
        "An answer": answer,
        "An unfamiliar image": answer.model_copy(
            update={"label": None, "unfamiliar": True, "label_set": (), "warnings": (warning,)}
        ),
        "From a version that has not learnt a label": answer.model_copy(
            update={"not_learnt": ("vascular lesion",), "warnings": (not_learnt,)}
        ),
        "With a heat map, shortened": answer.model_copy(update={"heat_map": (view,)}),
    }


def _named(examples: dict[str, Json]) -> Json:
    return {name: {"summary": name, "value": value} for name, value in examples.items()}
