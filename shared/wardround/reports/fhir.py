"""A prediction as one FHIR R4 DiagnosticReport, which contains its Observations and the model as a Device."""

import base64
import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from html import escape
from typing import Any
from uuid import uuid4

from pydicom import Dataset

from wardround.protocol.labels import Label
from wardround.protocol.results import ClassScore, Prediction
from wardround.reports import concepts
from wardround.reports.concepts import Concept, Scheme
from wardround.reports.origin import ScanFile
from wardround.reports.wording import RESEARCH_USE, conclusion, model_name

Json = dict[str, Any]

_RESEARCH = Concept(Scheme("", "http://terminology.hl7.org/CodeSystem/v3-ActReason"), "HRESCH", "healthcare research")
_IMAGING_STUDY = Concept(concepts.LOINC, "18748-4", "Diagnostic imaging study")
# No person has verified it.
_STATUS = "preliminary"


def diagnostic_report(
    prediction: Prediction, labels: Iterable[Label], origin: Sequence[Dataset] = (), files: Sequence[ScanFile] = ()
) -> Json:
    """`labels` are the study's. With an `origin` from `read_origin`, it names the patient and the examination, and
    with `files` from `read_files`, the scans that are not DICOM.
    """
    scans = [_media(number, file) for number, file in enumerate(files, 1)]
    classes = concepts.label_concepts(prediction.study, labels)
    answer = _codeable(classes[prediction.label] if prediction.label else concepts.UNFAMILIAR_IMAGE)
    shared = {"status": _STATUS, **_subject(origin), "issued": datetime.now(UTC).isoformat(timespec="seconds")}
    observations = [
        {"resourceType": "Observation", **observation, **shared, "device": {"reference": "#model"}}
        for observation in _observations(prediction, answer, classes)
    ]
    lines = [RESEARCH_USE, conclusion(prediction), *(f"Warning: {text}" for text in prediction.warnings)]
    lines.append(f"By {model_name(prediction)}.")
    return {
        "resourceType": "DiagnosticReport",
        "id": str(uuid4()),
        "meta": {"security": [_coding(_RESEARCH)]},
        "text": _narrative(lines),
        "contained": [_device(prediction), *observations, *scans],
        "code": {"coding": [_coding(_IMAGING_STUDY)], "text": concepts.CLASSIFICATION.meaning},
        **shared,
        "result": [{"reference": f"#{observation['id']}"} for observation in observations],
        **_examinations(origin),
        **({"media": [{"link": {"reference": f"#{scan['id']}"}} for scan in scans]} if scans else {}),
        "conclusion": " ".join(lines),
        "conclusionCode": [answer],
    }


def fhir_bytes(report: Json) -> bytes:
    return json.dumps(report, ensure_ascii=False, indent=2).encode()


def _observations(prediction: Prediction, answer: Json, classes: Mapping[str, Concept]) -> list[Json]:
    first: Json = {"id": "answer", "code": _codeable(concepts.CLASSIFICATION), "valueCodeableConcept": answer}
    if prediction.warnings:
        first["note"] = [{"text": warning} for warning in prediction.warnings]
    if prediction.flagged:
        code = _codeable(concepts.FLAGGED)
        first["component"] = [
            {"code": code, "valueCodeableConcept": _codeable(classes[name])} for name in prediction.flagged
        ]
    # An unfamiliar image's probabilities mean nothing, so it has none.
    scores = () if prediction.unfamiliar else prediction.classes
    return [
        first,
        *(
            {"id": f"class-{rank}", **_probability(score, classes[score.label], score.label in prediction.label_set)}
            for rank, score in enumerate(scores, 1)
        ),
    ]


def _probability(score: ClassScore, label: Concept, is_in_set: bool) -> Json:
    quantity = {"value": round(score.probability, 6), "system": "http://unitsofmeasure.org", "code": "1"}
    return {
        "code": {"coding": [_coding(concepts.PROBABILITY)], "text": f"Probability of {score.label}"},
        "valueQuantity": quantity,
        "component": [
            {"code": _codeable(concepts.CLASS), "valueCodeableConcept": _codeable(label)},
            {"code": _codeable(concepts.LABEL_SET), "valueBoolean": is_in_set},
            {"code": _codeable(concepts.PATIENTS), "valueInteger": score.patients},
            {"code": _codeable(concepts.SITES), "valueInteger": score.sites},
        ],
    }


def _device(prediction: Prediction) -> Json:
    return {
        "resourceType": "Device",
        "id": "model",
        "manufacturer": "wardround",
        "deviceName": [{"name": prediction.study, "type": "model-name"}],
        "version": [{"value": str(prediction.model_version)}],
    }


def _media(number: int, file: ScanFile) -> Json:
    content = {"title": file.name, "size": file.size, "hash": base64.b64encode(file.sha1).decode()}
    return {"resourceType": "Media", "id": f"scan-{number}", "status": "completed", "content": content}


def _subject(origin: Sequence[Dataset]) -> Json:
    """By identifier: only the receiving server knows its own id for the patient."""
    header = next((header for header in origin if header.PatientID), None)
    if header is None:
        return {}
    identifier: Json = {"value": str(header.PatientID)}
    issuer = header.get("IssuerOfPatientID")
    if issuer:
        identifier["assigner"] = {"display": str(issuer)}
    return {"subject": {"type": "Patient", "identifier": identifier}}


def _examinations(origin: Sequence[Dataset]) -> Json:
    references = [
        {"type": "ImagingStudy", "identifier": {"system": "urn:dicom:uid", "value": f"urn:oid:{uid}"}}
        for uid in dict.fromkeys(header.StudyInstanceUID for header in origin if header.StudyInstanceUID)
    ]
    return {"imagingStudy": references} if references else {}


def _narrative(lines: Iterable[str]) -> Json:
    paragraphs = "".join(f"<p>{escape(line)}</p>" for line in lines)
    return {"status": "generated", "div": f'<div xmlns="http://www.w3.org/1999/xhtml">{paragraphs}</div>'}


def _codeable(concept: Concept) -> Json:
    """With no `display`, which must be the scheme's own term, and a label's name need not be."""
    return {"coding": [{"system": concept.scheme.system, "code": concept.value}], "text": concept.meaning}


def _coding(concept: Concept) -> Json:
    return {"system": concept.scheme.system, "code": concept.value, "display": concept.meaning}
