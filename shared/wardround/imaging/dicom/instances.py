"""One DICOM file: its header now, and its pixel data only once it has been chosen."""

import io
import re
import warnings
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import IO, Any, BinaryIO, cast

from pydicom import uid
from pydicom.datadict import DicomDictionary, dictionary_VR, keyword_dict
from pydicom.dataelem import RawDataElement
from pydicom.dataset import Dataset, FileDataset
from pydicom.errors import BytesLengthException
from pydicom.filereader import read_dataset, read_partial
from pydicom.multival import MultiValue
from pydicom.tag import BaseTag, Tag

from wardround.errors import ImageError
from wardround.imaging.entries import Entry, damaged, printable, reading
from wardround.imaging.limits import MAX_HEADER_BYTES, MAX_PIXELS, MAX_VOXELS, require_size

PIXEL_TAGS = {keyword_dict[name] for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")}
_FIRST_PIXEL_TAG = min(PIXEL_TAGS)
_KEYWORDS = """
    ImageType SOPClassUID Modality SeriesDescription PatientID ProtocolName SeriesInstanceUID SeriesNumber
    ImagePositionPatient ImageOrientationPatient FrameOfReferenceUID SliceThickness SpacingBetweenSlices
    PresentationLUTShape SharedFunctionalGroupsSequence PerFrameFunctionalGroupsSequence
    InstanceNumber AcquisitionNumber ImagesInAcquisition NumberOfSeriesRelatedInstances NumberOfSlices
    EchoTime DiffusionBValue DiffusionDirectionality SequenceName ComplexImageComponent AcquisitionDate AcquisitionTime
    TemporalPositionIdentifier TriggerTime NominalPercentageOfCardiacPhase
    DetectorInformationSequence SliceVector TimeSlotVector
"""
# What vendors keep to themselves: each attribute's tag, and the creator that must own its block.
PRIVATE = {
    "b-value": {0x0019100C: "SIEMENS MR HEADER", 0x00431039: "GEMS_PARM_01", 0x20011003: "PHILIPS IMAGING DD 001"},
    "tiles": {0x0019100A: "SIEMENS MR HEADER", 0x00651050: "IMAGE PRIVATE HEADER"},
    "slices": {0x20011018: "PHILIPS IMAGING DD 001"},
}
_CREATORS = {tag: tag & 0xFFFF0000 | 0x10 for tags in PRIVATE.values() for tag in tags}
# With group 0028, which describes the pixels. Skipping the rest keeps a long series quick and small.
WANTED_TAGS = [
    *(keyword_dict[name] for name in _KEYWORDS.split()),
    *(tag for tag in DicomDictionary if tag >> 16 == 0x28),
    *_CREATORS,
    *_CREATORS.values(),
]
_TEXT_VRS = ("CS", "LO", "SH", "UI")
_PLAIN_TEXT = re.compile(rb"[ -\[\]-~]*\0?")  # ASCII, and one value.
_MOSAIC_WORDS = {"MOSAIC", "VFRAME"}  # Siemens' word, and United Imaging's.
_SYNTAX_BY_ENCODING = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}
_DERIVED_MODALITIES = {"SEG", "RTDOSE"}
# pydicom takes two or three reads an element. An enhanced file has about a hundred elements a frame.
_MAX_READS = 80_000
_MAX_READS_WITH_FRAMES = 600_000
_MAX_ITEMS = 100_000
_MAX_READS_PER_ITEM = 15
_UNDEFINED_LENGTH = 0xFFFFFFFF
_ITEM_TAG = b"\xfe\xff\x00\xe0"
_FRAMES_TAG = keyword_dict["PerFrameFunctionalGroupsSequence"]
# The bodies of a DICOMDIR, a report and a structure set: they can be very long, and no pixels follow.
_BODY_TAGS = {keyword_dict[name] for name in ("DirectoryRecordSequence", "ContentSequence", "StructureSetROISequence")}

# Nearly every real file bends the standard somewhere, and the warnings quote header values.
warnings.filterwarnings("ignore", module=r"pydicom\.")


@dataclass(frozen=True, eq=False)
class Instance:
    entry: Entry
    header: FileDataset
    pixels_at: int | None

    def text(self, keyword: str) -> str:
        content = _unparsed(self.header, keyword, _TEXT_VRS)
        if content is not None and _PLAIN_TEXT.fullmatch(content):
            return content.decode().strip(" \0")[:200]
        return printable(self.header.get(keyword) or "").strip()[:200]

    def integer(self, keyword: str) -> int | None:
        content = _unparsed(self.header, keyword, ("US",))
        if content is not None and len(content) == 2:
            return int.from_bytes(content, "little" if self.header.original_encoding[1] else "big")
        value = self.header.get(keyword)
        return None if value is None else int(value)

    @cached_property
    def frame_count(self) -> int:
        return max(1, int(next(iter(values(self.header, "NumberOfFrames")), 1)))

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The rows and columns of a frame, if the header gives a size that can be read."""
        name = self.entry.name
        if self.pixels_at is None:
            raise damaged(name, "it ends before its pixels")
        shape = self.integer("Rows") or 0, self.integer("Columns") or 0
        bits = self.integer("BitsAllocated") or 0
        if 0 in shape or self.integer("SamplesPerPixel") not in (1, 3) or not 0 < bits <= 64:
            raise damaged(name, "its header does not describe its pixels")
        require_size(name, shape, MAX_PIXELS)
        require_size(name, (*shape, self.frame_count), MAX_VOXELS)
        return shape

    @cached_property
    def image_type(self) -> set[str]:
        return {str(word).strip().upper() for word in values(self.header, "ImageType")}

    @property
    def is_image(self) -> bool:
        """False for a report, a DICOMDIR, a segmentation and the like. True for an image that is cut off."""
        if self.text("Modality") in _DERIVED_MODALITIES:
            return False
        if self.pixels_at is not None:
            return True
        sop_class = self.header.file_meta.get("MediaStorageSOPClassUID") or self.header.get("SOPClassUID")
        if sop_class == uid.MediaStorageDirectoryStorage:
            return False
        # With nothing after the meta header, the class itself may be cut short.
        return not sop_class or not self.header or "Image Storage" in sop_class.name

    @cached_property
    def is_spect_volume(self) -> bool:
        """SPECT gives the place of its first slice with the detector, and one step for the rest."""
        is_reconstructed = not self.image_type.isdisjoint({"RECON TOMO", "RECON GATED TOMO"})
        return is_reconstructed and bool(self.header.get("DetectorInformationSequence"))

    @cached_property
    def has_positions(self) -> bool:
        """A classic file has one position however many frames it holds: those frames are times, not places."""
        attributes = self.frame_attributes(0, "PlanePositionSequence")
        is_placed = len(numbers(attributes, "ImagePositionPatient")) == 3
        return is_placed and (self.frame_count == 1 or attributes is not self.header)

    @property
    def is_mosaic(self) -> bool:
        """Frames with positions of their own are none, whatever a converter has left in their image type."""
        if self.has_positions and self.frame_attributes(0, "PlanePositionSequence") is not self.header:
            return False
        is_original = "DERIVED" not in self.image_type
        return bool(self.image_type & _MOSAIC_WORDS) or (is_original and (self.private_number("tiles") or 0) > 1)

    def private_number(self, what: str) -> float | None:
        for tag, creator in PRIVATE[what].items():
            if self.header.keys() >= {tag, _CREATORS[tag]}:
                # An anonymiser may have blanked it, or left it as bytes.
                with suppress(ValueError, TypeError, IndexError, BytesLengthException):
                    if str(self.header[_CREATORS[tag]].value).strip().upper() == creator:
                        return float(_as_list(self.header[tag].value)[0])
        return None

    def frame_attributes(self, index: int, macro: str | None) -> Dataset:
        """Where a frame's attributes of one kind are: with the frame, shared by all, or as in a classic file."""
        if macro in ("PlanePositionSequence", "PlaneOrientationSequence") and self.is_spect_volume:
            return cast(Dataset, self.header.DetectorInformationSequence[0])
        own, shared = self._groups
        groups = (*own[index : index + 1], *shared) if macro else ()
        return next((group[macro].value[0] for group in groups if macro and group.get(macro)), self.header)

    @cached_property
    def _groups(self) -> list[list[Dataset]]:
        keywords = (f"{kind}FunctionalGroupsSequence" for kind in ("PerFrame", "Shared"))
        return [self.header.get(keyword) or [] if _tag(keyword) in self.header else [] for keyword in keywords]


def values(attributes: Dataset, keyword: str) -> list[Any]:
    """An attribute as a list, whether it has no value, one or several."""
    return _as_list(attributes.get(keyword)) if _tag(keyword) in attributes.keys() else []  # noqa: SIM118 (quicker)


def numbers(attributes: Dataset, keyword: str) -> list[float]:
    """An attribute's numbers. Exports from some countries write them with a decimal comma, which pydicom refuses."""
    content = _unparsed(attributes, keyword, ("DS", "IS"))
    if content is None:
        return [float(value) for value in values(attributes, keyword)]
    texts = content.strip(b" \0").split(b"\\")
    try:
        return [float(text.replace(b",", b".")) for text in texts if text.strip()]
    except ValueError:
        raise ValueError(f'its {keyword} is "{content[:60].decode("latin-1").strip()}", which is no number') from None


def _unparsed(attributes: Dataset, keyword: str, vrs: tuple[str, ...]) -> bytes | None:
    """The bytes of an attribute of one of these types. Parsing each through pydicom would double a series' time."""
    element = attributes.get_item(_tag(keyword))
    if element is None or not element.is_raw or _vr(keyword) not in vrs or element.VR not in (None, "UN", *vrs):
        return None
    return cast(bytes | None, element.value)


@cache
def _vr(keyword: str) -> str:
    return dictionary_VR(keyword)


@cache
def _tag(keyword: str) -> BaseTag:
    return Tag(keyword)


def _as_list(value: Any) -> list[Any]:
    found = value if isinstance(value, MultiValue | list) else [value]
    return [item for item in found if item is not None and item != ""]


def read_whole(entry: Entry) -> Dataset:
    """A file with no pixels, such as a structure set."""
    with entry.open() as file:
        bounded = _BoundedFile(file, entry.name, MAX_HEADER_BYTES)
        # pydicom makes an object of every item, and reads a sequence of them in one go.
        if entry.size > MAX_HEADER_BYTES or file.read(MAX_HEADER_BYTES).count(_ITEM_TAG) > _MAX_ITEMS:
            raise bounded.refusal()
        file.seek(0)
        bounded.max_reads = _MAX_READS_PER_ITEM * _MAX_ITEMS
        dataset = read_partial(cast(BinaryIO, bounded), force=True)
    # pydicom takes what there is of a sequence that is cut off.
    for element in dataset.elements():
        if isinstance(element, RawDataElement) and len(element.value or b"") < element.length < _UNDEFINED_LENGTH:
            raise damaged(entry.name, "it ends too soon")
    return dataset


def read_instance(entry: Entry, more_keywords: Sequence[str] = ()) -> Instance:
    """Its header has what the reader needs, and `more_keywords`."""
    wanted = WANTED_TAGS + [keyword_dict[name] for name in more_keywords]
    has_pixels = False

    def ends_header(tag: int, _vr: str | None, _length: int) -> bool:
        nonlocal has_pixels
        tag = int(tag)  # pydicom's own tags compare slowly.
        has_pixels = tag in PIXEL_TAGS
        if tag == _FRAMES_TAG:
            bounded.max_reads = _MAX_READS_WITH_FRAMES
        return tag >= _FIRST_PIXEL_TAG or tag in _BODY_TAGS

    with reading(entry.name), entry.open() as file:
        bounded = _BoundedFile(file, entry.name, MAX_HEADER_BYTES)
        header = read_partial(cast(BinaryIO, bounded), ends_header, force=True, specific_tags=cast(Any, wanted))
        if not header.file_meta.get("TransferSyntaxUID"):
            header.file_meta.TransferSyntaxUID = _SYNTAX_BY_ENCODING[cast(Any, header.original_encoding)]
        position = cast(IO[bytes], header.buffer).tell() if _is_deflated(header) else file.tell()
        header.buffer = None  # A deflated file's would keep its pixels in memory.
        return Instance(entry, header, position if has_pixels else None)


def read_pixel_data(instance: Instance) -> Dataset:
    """The header together with the pixel data, still encoded."""
    header, entry = instance.header, instance.entry
    rows, columns = instance.shape
    raw_bytes = instance.frame_count * rows * columns * header.SamplesPerPixel
    raw_bytes = raw_bytes * header.BitsAllocated // 8
    with entry.open() as file:
        # Compression can enlarge noise, but not twice over.
        source = cast(BinaryIO, _BoundedFile(file, entry.name, MAX_HEADER_BYTES + 2 * raw_bytes))
        if _is_deflated(header):
            source = cast(BinaryIO, read_partial(source, lambda *_: True, force=True).buffer)
        source.seek(cast(int, instance.pixels_at))
        is_implicit, is_little_endian = map(bool, header.original_encoding)
        dataset = read_dataset(source, is_implicit, is_little_endian, stop_when=_is_past_pixels)
    if not dataset:
        raise damaged(entry.name, "it ends within its pixels")
    dataset.update(header)
    dataset.file_meta = header.file_meta
    return dataset


def _is_past_pixels(tag: int, _vr: str | None, _length: int) -> bool:
    return int(tag) not in PIXEL_TAGS


def _is_deflated(header: FileDataset) -> bool:
    return bool(header.file_meta.TransferSyntaxUID == uid.DeflatedExplicitVRLittleEndian)


class _BoundedFile:
    """Stops pydicom from following a false length, or millions of empty elements, for minutes."""

    def __init__(self, file: IO[bytes], name: str, max_bytes: int) -> None:
        self._file, self._name, self._max_bytes = file, name, max_bytes
        self._reads = self._position = 0
        self.max_reads = _MAX_READS

    def read(self, size: int = -1) -> bytes:
        if size < 0:
            return self._read_deflated()
        self._reads += 1
        if self._position + size > self._max_bytes or self._reads > self.max_reads:
            raise self.refusal()
        content = self._file.read(size)
        self._position += len(content)
        return content

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        target = offset + (self._position if whence == io.SEEK_CUR else 0)
        if target > self._max_bytes:
            raise self.refusal()
        self._position = self._file.seek(target)
        return self._position

    def tell(self) -> int:
        return self._position

    def _read_deflated(self) -> bytes:
        """pydicom asks for all the rest only to inflate it, which it does without a bound."""
        content = self._file.read(MAX_HEADER_BYTES)
        if len(zlib.decompressobj(-zlib.MAX_WBITS).decompress(content, MAX_HEADER_BYTES)) == MAX_HEADER_BYTES:
            raise self.refusal()
        return content

    def refusal(self) -> ImageError:
        return ImageError(
            "image_too_large",
            f"{self._name} claims a header of over {MAX_HEADER_BYTES >> 20} MiB, or of too many elements.",
            "It is probably damaged: export it again.",
        )
