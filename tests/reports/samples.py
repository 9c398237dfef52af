"""Predictions and examinations to report on, and ways to read a report."""

from highdicom.sr import CodedConcept
from pydicom.uid import generate_uid

from wardround.protocol.labels import Label
from wardround.protocol.results import ClassScore, Prediction

LABELS = [Label(id=0, name="nevus"), Label(id=1, name="melanoma", code="372244006"), Label(id=2, name="cyst")]
EXAMINATION = "1.2.826.0.1.3680043.8.498.1"


def prediction(labels=LABELS, **changes):
    """The second label is the likeliest."""
    scores = zip((labels[1], labels[0], labels[2]), (0.7, 0.25, 0.05), (120, 900, 12), (2, 3, 1), strict=True)
    classes = [
        ClassScore(label=each.name, probability=p, similarity=p, patients=n, sites=s) for each, p, n, s in scores
    ]
    answer = {"label": labels[1].name, "unfamiliar": False, "label_set": (labels[1].name, labels[0].name)}
    return Prediction(**answer | {"classes": classes, "study": "skin", "model_version": 7} | changes)


def unfamiliar():
    return prediction(label=None, unfamiliar=True, label_set=(), warnings=("It is unlike the others.",))


def examined(image, **attributes):
    image.update({"StudyInstanceUID": EXAMINATION, "SOPInstanceUID": generate_uid(), "PatientName": "Test^Case"})
    image.update(attributes)
    return image


def items(parent, meaning):
    """The content items with this name, at any depth."""
    found = []
    for item in parent.get("ContentSequence", []):
        found += [item] * (item.ConceptNameCodeSequence[0].CodeMeaning == meaning) + items(item, meaning)
    return found


def coded(item):
    return CodedConcept.from_dataset(item.ConceptCodeSequence[0])


def finding(report):
    (item,) = items(report, "Finding")
    return coded(item)
