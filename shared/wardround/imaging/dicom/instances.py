"""One DICOM file: its header now, and its pixel data only once it has been chosen."""

import io
import warnings
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any, BinaryIO, cast

from pydicom import uid
from pydicom.datadict import DicomDictionary, keyword_dict
from pydicom.dataset import Dataset, FileDataset
from pydicom.filereader import read_dataset, read_partial
from pydicom.multival import MultiValue
from pydicom.tag import Tag

from wardround.errors import ImageError
from wardround.imaging.entries import Entry, damaged, printable, reading
from wardround.imaging.limits import MAX_HEADER_BYTES, MAX_PIXELS, MAX_VOXELS, require_size

_PIXEL_TAGS = {keyword_dict[name] for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")}
_FIRST_PIXEL_TAG = min(_PIXEL_TAGS)
_KEYWORDS = (
    "ImageType",
    "SOPClassUID",
    "Modality",
    "SeriesDescription",
    "PatientID",
    "ProtocolName",
    "SeriesInstanceUID",
    "SeriesNumber",
    "ImagePositionPatient",
    "ImageOrientationPatient",
    "PresentationLUTShape",
    "SharedFunctionalGroupsSequence",
    "PerFrameFunctionalGroupsSequence",
)
# With group 0028, which describes the pixels. Skipping the rest keeps a long series quick and small.
_WANTED_TAGS = [Tag(name) for name in _KEYWORDS] + [Tag(tag) for tag in DicomDictionary if tag >> 16 == 0x28]
_SYNTAX_BY_ENCODING = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}
_DERIVED_MODALITIES = {"SEG", "RTDOSE"}
# pydicom takes two or three reads an element. An enhanced file has about a hundred elements a frame.
_MAX_READS = 80_000
_MAX_READS_WITH_FRAMES = 600_000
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
        return printable(self.header.get(keyword) or "").strip()[:200]

    @cached_property
    def frame_count(self) -> int:
        return max(1, int(self.header.get("NumberOfFrames") or 1))

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The rows and columns of a frame, if the header gives a size that can be read."""
        name, header = self.entry.name, self.header
        if self.pixels_at is None:
            raise damaged(name, "it ends before its pixels")
        shape = header.get("Rows") or 0, header.get("Columns") or 0
        if 0 in shape or header.get("SamplesPerPixel") not in (1, 3) or not 0 < header.BitsAllocated <= 64:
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

    def frame_attributes(self, index: int, macro: str) -> Dataset:
        """Where a frame's attributes of one kind are: with the frame, shared by all, or as in a classic file."""
        own, shared = self._groups
        groups = (*own[index : index + 1], *shared)
        return next((group[macro].value[0] for group in groups if group.get(macro)), self.header)

    @cached_property
    def _groups(self) -> list[list[Dataset]]:
        return [self.header.get(f"{kind}FunctionalGroupsSequence") or [] for kind in ("PerFrame", "Shared")]


def values(attributes: Dataset, keyword: str) -> list[Any]:
    """An attribute as a list, whether it has no value, one or several."""
    value = attributes.get(keyword)
    found = value if isinstance(value, MultiValue | list) else [value]
    return [item for item in found if item is not None and item != ""]


def read_instance(entry: Entry, more_keywords: Sequence[str] = ()) -> Instance:
    """Its header has what the reader needs, and `more_keywords`."""
    wanted = _WANTED_TAGS + [keyword_dict[name] for name in more_keywords]
    has_pixels = False

    def ends_header(tag: int, _vr: str | None, _length: int) -> bool:
        nonlocal has_pixels
        tag = int(tag)  # pydicom's own tags compare slowly.
        has_pixels = tag in _PIXEL_TAGS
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
    return int(tag) not in _PIXEL_TAGS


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
            raise self._refusal()
        content = self._file.read(size)
        self._position += len(content)
        return content

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        target = offset + (self._position if whence == io.SEEK_CUR else 0)
        if target > self._max_bytes:
            raise self._refusal()
        self._position = self._file.seek(target)
        return self._position

    def tell(self) -> int:
        return self._position

    def _read_deflated(self) -> bytes:
        """pydicom asks for all the rest only to inflate it, which it does without a bound."""
        content = self._file.read(MAX_HEADER_BYTES)
        if len(zlib.decompressobj(-zlib.MAX_WBITS).decompress(content, MAX_HEADER_BYTES)) == MAX_HEADER_BYTES:
            raise self._refusal()
        return content

    def _refusal(self) -> ImageError:
        return ImageError(
            "image_too_large",
            f"{self._name} claims a header of over {MAX_HEADER_BYTES >> 20} MiB, or of too many elements.",
            "It is probably damaged: export it again.",
        )
