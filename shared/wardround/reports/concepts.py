"""The codes of a report: a label's own where it has one, and wardround's for the rest."""

from collections.abc import Iterable
from dataclasses import dataclass

from wardround.protocol.labels import SNOMED_CONCEPT, Label
from wardround.reports.wording import UNFAMILIAR


@dataclass(frozen=True)
class Scheme:
    """One coding scheme, as DICOM (`designator`) and FHIR (`system`) name it."""

    designator: str
    system: str


@dataclass(frozen=True)
class Concept:
    scheme: Scheme
    value: str
    meaning: str


# An OID under 2.25 is a UUID, and needs no registrar.
PRIVATE_UID = "2.25.212075132330158959729017228203636052777"
PRIVATE = Scheme("99WARDROUND", f"urn:oid:{PRIVATE_UID}")
SNOMED = Scheme("SCT", "http://snomed.info/sct")
LOINC = Scheme("LN", "http://loinc.org")
_ICD10 = Scheme("I10", "http://hl7.org/fhir/sid/icd-10")
_RADLEX = Scheme("RADLEX", "http://radlex.org")
_BY_PREFIX = {"SCT": SNOMED, "SNOMED": SNOMED, "LOINC": LOINC, "ICD10": _ICD10, "ICD-10": _ICD10, "RADLEX": _RADLEX}

UNFAMILIAR_IMAGE = Concept(PRIVATE, "unfamiliar", UNFAMILIAR)
CLASSIFICATION = Concept(PRIVATE, "classification", "Image classification, for research use only")
CLASS = Concept(PRIVATE, "class", "Class")
LABEL_SET = Concept(PRIVATE, "label-set", "In the label set")
FLAGGED = Concept(PRIVATE, "flagged", "Flagged at the operating point")
PROBABILITY = Concept(Scheme("DCM", "http://dicom.nema.org/resources/ontology/DCM"), "122157", "Probability")
PATIENTS = Concept(PRIVATE, "patients", "Training patients")
SITES = Concept(PRIVATE, "sites", "Training sites")
WARNING = Concept(PRIVATE, "warning", "Warning")


def label_concepts(study: str, labels: Iterable[Label]) -> dict[str, Concept]:
    """By each name of a label. A version that is older than a correction answers with what is now an alias."""
    return {name: Concept(*_coded(study, label), name) for label in labels for name in (*label.aliases, label.name)}


def _coded(study: str, label: Label) -> tuple[Scheme, str]:
    if label.code is None:
        return PRIVATE, f"{study}/{label.id}"
    code = " ".join(label.code.split())
    if SNOMED_CONCEPT.fullmatch(code):
        return SNOMED, code
    prefix, _, value = map(str.strip, code.partition(":"))
    scheme = _BY_PREFIX.get(prefix.upper())
    if value and scheme:
        return scheme, value
    # A code of an unknown scheme means something only within its study.
    return PRIVATE, f"{study}:{code}"
