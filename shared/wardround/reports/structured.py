"""A prediction as a DICOM structured report (TID 1500), in a new series of the examination that it was read from."""

import io
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version

from highdicom import sr
from highdicom.coding_schemes import CodingSchemeIdentificationItem
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.uid import generate_uid

from wardround.errors import ImageError
from wardround.protocol.labels import Label
from wardround.protocol.results import ClassScore, Prediction
from wardround.reports import concepts
from wardround.reports.concepts import Concept
from wardround.reports.origin import OPTIONAL, UIDS
from wardround.reports.wording import RESEARCH_USE, conclusion, model_name

# After a scanner's own series in a viewer's list.
_SERIES_NUMBER = 9001
_SHORT_STRING_BYTES = 16
_LONG_STRING_BYTES = 64
_CONTAINS, _MODIFIES = sr.RelationshipTypeValues.CONTAINS, sr.RelationshipTypeValues.HAS_CONCEPT_MOD
_NO_UNITS = sr.CodedConcept("1", "UCUM", "no units")

# It warns of every patient's name that has no caret, as anonymised ones seldom do, and quotes the name.
warnings.filterwarnings("ignore", module=r"highdicom\.")


class _Report(sr.ComprehensiveSR):
    def copy_patient_and_study_information(self, dataset: Dataset) -> None:
        """highdicom looks the attributes up by the image's class, and knows no retired or private one."""
        for keyword in filter(dataset.get, OPTIONAL):
            self.add(dataset[keyword])


def structured_report(prediction: Prediction, labels: Iterable[Label], origin: Sequence[Dataset]) -> Dataset:
    """`labels` are the study's, and `origin` is what `read_origin` gives for the case."""
    _require_references(origin)
    classes = concepts.label_concepts(prediction.study, labels)
    return _Report(
        evidence=origin,
        content=_content(prediction, classes, origin),
        series_instance_uid=generate_uid(None),
        series_number=_SERIES_NUMBER,
        sop_instance_uid=generate_uid(None),
        instance_number=1,
        is_complete=True,
        manufacturer="wardround",
        manufacturer_model_name=prediction.study,
        software_versions=f"wardround {version('wardround')}, model version {prediction.model_version}",
        series_description=_long_string(f"RESEARCH USE ONLY: wardround v{prediction.model_version} {prediction.study}"),
        content_qualification="RESEARCH",
        specific_character_set="ISO_IR 192",
        coding_schemes=[
            CodingSchemeIdentificationItem(concepts.PRIVATE.designator, name="wardround", uid=concepts.PRIVATE_UID)
        ],
    )


def dicom_bytes(report: Dataset) -> bytes:
    content = io.BytesIO()
    report.save_as(content, enforce_file_format=True)
    return content.getvalue()


def _require_references(origin: Sequence[Dataset]) -> None:
    if not origin:
        raise ImageError(
            "not_dicom",
            "A DICOM report belongs to the examination of its images, and this case is not DICOM.",
            "Give the original DICOM files, or ask for a FHIR report.",
        )
    missing = [keyword for keyword in UIDS if not all(header.get(keyword) for header in origin)]
    if missing:
        raise ImageError(
            "dicom_unidentified",
            f"A DICOM report cannot refer to these images, which lack {' and '.join(missing)}.",
            "Export them with their UIDs (an anonymiser may replace them), or ask for a FHIR report.",
        )


def _content(prediction: Prediction, classes: Mapping[str, Concept], origin: Sequence[Dataset]) -> Dataset:
    # DCMTK refuses a whole report whose content has an image of a private class, so only the evidence lists those.
    images = dict.fromkeys(
        (each.SOPClassUID, each.SOPInstanceUID) for each in origin if not each.SOPClassUID.is_private
    )
    group = sr.MeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(generate_uid(None), model_name(prediction)),
        finding_type=_code(classes[prediction.label] if prediction.label else concepts.UNFAMILIAR_IMAGE),
    )
    algorithm = sr.AlgorithmIdentification(f"wardround study {prediction.study}", str(prediction.model_version))
    sources = (sr.SourceImageForMeasurementGroup(*image) for image in images)
    group[0].ContentSequence.extend([*algorithm, *_statements(prediction, classes), *sources])
    device = sr.DeviceObserverIdentifyingAttributes(
        generate_uid(entropy_srcs=[model_name(prediction)]), name=model_name(prediction)
    )
    context = sr.ObservationContext(observer_device_context=sr.ObserverContext(codes.DCM.Device, device))
    root = sr.MeasurementReport(context, codes.SCT.ImagingProcedure, [group])[0]
    # Viewers run the items of a continuous container together, as one sentence.
    for container in root, root.ContentSequence[-1], group[0]:
        container.ContinuityOfContent = "SEPARATE"
    return root


def _statements(prediction: Prediction, classes: Mapping[str, Concept]) -> Iterator[sr.ContentItem]:
    yield sr.TextContentItem(codes.DCM.Comment, RESEARCH_USE, _CONTAINS)
    yield sr.TextContentItem(codes.DCM.Conclusion, conclusion(prediction), _CONTAINS)
    for warning in prediction.warnings:
        yield sr.TextContentItem(_code(concepts.WARNING), warning, _CONTAINS)
    for name in prediction.label_set:
        yield sr.CodeContentItem(_code(concepts.LABEL_SET), _code(classes[name]), _CONTAINS)
    for name in prediction.flagged:
        yield sr.CodeContentItem(_code(concepts.FLAGGED), _code(classes[name]), _CONTAINS)
    # An unfamiliar image's probabilities mean nothing, so it has none.
    for score in () if prediction.unfamiliar else prediction.classes:
        yield from _figures(score, classes[score.label])


def _figures(score: ClassScore, label: Concept) -> Iterator[sr.ContentItem]:
    """Only the answer is a Finding, lest a program that collects findings take every class for one."""
    probability = round(score.probability, 6)
    figures = {concepts.PROBABILITY: probability, concepts.PATIENTS: score.patients, concepts.SITES: score.sites}
    for name, value in figures.items():
        item = sr.NumContentItem(_code(name), value, _NO_UNITS, relationship_type=_CONTAINS)
        item.ContentSequence = sr.ContentSequence([sr.CodeContentItem(_code(concepts.CLASS), _code(label), _MODIFIES)])
        if _long_string(label.meaning) != label.meaning:
            item.ContentSequence.append(sr.TextContentItem(_code(concepts.CLASS), label.meaning, _MODIFIES))
        yield item


def _code(concept: Concept) -> sr.CodedConcept:
    value = concept.value.replace("\\", "/")
    code = sr.CodedConcept("0", concept.scheme.designator, _long_string(concept.meaning))
    del code.CodeValue
    # highdicom would take the code of a study named urn… for a URN, and counts letters where validators count bytes.
    setattr(code, "CodeValue" if len(value.encode()) <= _SHORT_STRING_BYTES else "LongCodeValue", value)
    return code


def _long_string(text: str) -> str:
    """As a value of type LO can hold it. A backslash would split it in two."""
    encoded = text.replace("\\", "/").encode()
    if len(encoded) <= _LONG_STRING_BYTES:
        return encoded.decode()
    return f"{encoded[: _LONG_STRING_BYTES - 3].decode(errors='ignore')}..."
