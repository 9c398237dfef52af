import json

import pytest
from defusedxml import ElementTree
from fhir.resources.R4B.diagnosticreport import DiagnosticReport

from tests.imaging.writers import IMAGES, PATIENT, dicom_image, picture, write_dicom
from tests.reports.samples import EXAMINATION, LABELS, examined, prediction, unfamiliar
from wardround.protocol.labels import Label
from wardround.reports.concepts import PRIVATE
from wardround.reports.fhir import diagnostic_report, fhir_bytes
from wardround.reports.origin import read_origin


def values(node):
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else []
    return [node, *(value for child in children for value in values(child))]


def validated(*arguments):
    """Also by two rules that the library leaves out: no empty element, and no contained resource without a use."""
    content = fhir_bytes(diagnostic_report(*arguments))
    everything = values(json.loads(content))
    assert not [value for value in everything if value in (None, "", [], {})]
    report = DiagnosticReport.model_validate_json(content)
    references = {value["reference"] for value in everything if isinstance(value, dict) and "reference" in value}
    assert references == {f"#{resource.id}" for resource in report.contained}
    return report


def test_a_report_has_the_answer_the_model_and_the_mark_of_research():
    report = validated(prediction(), LABELS)
    device, answer, *classes = report.contained
    assert (device.deviceName[0].name, device.version[0].value) == ("skin", "7")
    assert answer.valueCodeableConcept == report.conclusionCode[0] and report.conclusionCode[0].text == "melanoma"
    assert [(float(each.valueQuantity.value), each.component[1].valueBoolean) for each in classes] == [
        (0.7, True),
        (0.25, True),
        (0.05, False),
    ]
    assert (report.meta.security[0].code, report.status, report.subject) == ("HRESCH", "preliminary", None)
    assert report.conclusion.startswith("Research use only") and "model version 7" in report.conclusion


def test_an_unfamiliar_image_is_given_no_class():
    report = validated(unfamiliar(), LABELS)
    assert report.conclusionCode[0].text == "unfamiliar image" and "unlike the others" in report.conclusion
    assert not any(label.name in report.model_dump_json() for label in LABELS)


def test_dicom_names_the_patient_and_the_examination_as_far_as_it_can(tmp_path):
    def report_on(**more):
        path = write_dicom(tmp_path / "image.dcm", examined(dicom_image(picture()), **more))
        return validated(prediction(), LABELS, read_origin(IMAGES, {"path": path}))

    report = report_on(IssuerOfPatientID="North")
    assert (report.subject.identifier.value, report.subject.identifier.assigner.display) == (PATIENT, "North")
    assert report.imagingStudy[0].identifier.value == f"urn:oid:{EXAMINATION}"
    report = report_on(PatientID=None, StudyInstanceUID=None)
    assert (report.subject, report.imagingStudy) == (None, None)


@pytest.mark.parametrize(
    ("code", "system", "value"),
    [
        ("372244006", "http://snomed.info/sct", "372244006"),
        ("icd-10: C43.9", "http://hl7.org/fhir/sid/icd-10", "C43.9"),
        ("8720/3", PRIVATE.system, "skin:8720/3"),
        ("4711", PRIVATE.system, "skin:4711"),
        (None, PRIVATE.system, "skin/1"),
    ],
)
def test_a_code_is_given_a_public_scheme_only_when_that_is_clear(code, system, value):
    labels = [LABELS[0], Label(id=1, name="<b>黒色腫 & Nävus", code=code), LABELS[2]]
    report = validated(prediction(labels), labels)
    (coding,) = report.conclusionCode[0].coding
    assert (coding.system, coding.code) == (system, value)
    assert labels[1].name in "".join(ElementTree.fromstring(report.text.div).itertext())
