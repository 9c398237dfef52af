"""All that a browser sends of a file's header: what the reader needs to make the same pixels.

`upload.py` can decode a case, and sends no header at all. A browser cannot decode one, so it copies what is listed
here into a new file. Whatever is not listed stays behind.
"""

from collections.abc import Mapping
from typing import Any

from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header
from pydicom.datadict import DicomDictionary, dictionary_VR, keyword_dict

from wardround.imaging.dicom.frames import B_VALUE_IN_NAME, MACROS
from wardround.imaging.dicom.instances import PIXEL_TAGS, PRIVATE, WANTED_TAGS

# These types hold no free text, date or UID.
_PLAIN_TYPES = {"AT", "CS", "DS", "FD", "FL", "IS", "OB", "OD", "OF", "OW", "SL", "SQ", "SS", "UL", "US"}
_OF_MASKS = """
    SegmentSequence SegmentNumber SegmentationType MaximumFractionalValue StructureSetROISequence ROINumber
    ROIContourSequence ReferencedROINumber ContourSequence ContourGeometricType ContourData
"""
# The reader only asks which of these are equal, or repeats them, so each value is sent as a number.
_NUMBERED = """
    PatientID IssuerOfPatientID StudyInstanceUID SeriesInstanceUID SOPInstanceUID FrameOfReferenceUID
    ReferencedFrameOfReferenceUID SegmentLabel ROIName
"""
# These only put phases in order, so each is sent as its rank, in this many digits.
_RANKED = {"AcquisitionDate": 8, "AcquisitionTime": 6, "FrameAcquisitionDateTime": 14}

_NRRD = (
    r"NRRD000\d$|(type|dimension|sizes|encoding|endian|kinds|(line|byte) ?skip|space( directions| origin| units)?): "
    r"|Segment\d+_(Layer|LabelValue):="
)
_METAIMAGE = (
    r"(ObjectType|NDims|DimSize|HeaderSize|BinaryData|CompressedData|(BinaryData|Element)ByteOrderMSB|TransformMatrix"
    r"|Rotation|Orientation|Offset|Position|Origin|Element(Spacing|Size|Type|NumberOfChannels|DataFile))\s*="
)
_PNG = ("IHDR", "PLTE", "tRNS", "IDAT", "IEND", "acTL", "fcTL", "fdAT")
_WEBP = ("VP8X", "VP8 ", "VP8L", "ALPH", "ANIM", "ANMF")
# Size, depth, compression, colours, orientation, and where the strips or tiles lie.
_TIFF = (
    *(256, 257, 258, 259, 262, 266, 273, 274, 277, 278, 279, 284, 292, 293, 317, 320, 322, 323, 324, 325, 338, 339),
    *(347, 529, 530, 531, 532),
)


def kept_headers() -> dict[str, Any]:
    """By format, as JSON."""
    return {
        "dicom": _dicom(),
        "nifti": {header.sizeof_hdr: _nifti(header) for header in (Nifti1Header, Nifti2Header)},
        "nrrd": _NRRD,
        "metaimage": _METAIMAGE,
        "png": _PNG,
        "webp": _WEBP,
        "tiff": _TIFF,
    }


def tag_of(attribute: str | int) -> str:
    """As the browser's parser spells it."""
    return f"x{keyword_dict[attribute] if isinstance(attribute, str) else attribute:08x}"


def _dicom() -> dict[str, Any]:
    nested = (keyword_dict[keyword] for keyword in (*MACROS, *MACROS.values(), *_OF_MASKS.split()))
    read = {*WANTED_TAGS, *PIXEL_TAGS, *nested} & DicomDictionary.keys()
    plain = {tag for tag in read if dictionary_VR(tag)[:2] in _PLAIN_TYPES}
    copied = plain - {keyword_dict["ICCProfile"]} | {keyword_dict["SOPClassUID"]}
    return {
        "copied": {tag_of(tag): dictionary_VR(tag)[:2] for tag in sorted(copied)},
        "private": {tag_of(tag): creator for tags in PRIVATE.values() for tag, creator in tags.items()},
        "numbered": [tag_of(keyword) for keyword in _NUMBERED.split()],
        "ranked": {tag_of(keyword): digits for keyword, digits in _RANKED.items()},
        "excerpted": {tag_of("SequenceName"): B_VALUE_IN_NAME.pattern},
    }


def _nifti(header: type[Nifti1Header]) -> list[tuple[int, int]]:
    """The start and the end of each field that is a number, and of the signature."""
    fields: Mapping[str, Any] = header.template_dtype.fields or {}
    return [
        (start, start + dtype.itemsize)
        for name, (dtype, start, *_) in fields.items()
        if dtype.kind != "S" or name == "magic"
    ]
