"""What the page Classify must know to read a case as the reader would, and to send none of its identity."""

from functools import cache
from typing import Any

from pydicom.datadict import dictionary_VR

from wardround.imaging import formats, limits
from wardround.imaging.dicom.selection import LOCALISER_NAME
from wardround.imaging.kept_headers import kept_headers, tag_of
from wardround.imaging.scans import Kind
from wardround.reports.origin import PATIENT_AND_EXAMINATION


@cache
def case_rules(kind: Kind) -> dict[str, Any]:
    """As JSON. Its patterns mean the same in JavaScript."""
    return {
        "kind": kind,
        "accepted": formats.ACCEPTED[kind],
        "signatures": [(format_, signature.pattern.decode()) for format_, signature in formats.SIGNATURES],
        "unread": [(format_, signature.decode()) for format_, signature in formats.UNREAD_FORMATS.items()],
        "mayHoldAScan": formats.MAY_HOLD_A_SCAN.pattern.decode(),
        "localiser": LOCALISER_NAME.pattern,
        "maxFiles": limits.MAX_FILES,
        "maxBytes": limits.MAX_SOURCE_BYTES,
        "kept": kept_headers(),
        "identity": {tag_of(keyword): dictionary_VR(keyword) for keyword in PATIENT_AND_EXAMINATION},
    }
