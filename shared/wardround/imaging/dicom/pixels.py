"""Decodes frames, and turns stored values into the scanner's units."""

import math
import struct
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import IO, Any

import numpy as np
import openjpeg
from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.encaps import generate_frames
from pydicom.pixels import apply_modality_lut, get_decoder

from wardround.errors import ImageError
from wardround.imaging.dicom import jpeg_plugin
from wardround.imaging.dicom.frames import Frame
from wardround.imaging.dicom.instances import Instance, numbers, read_pixel_data, values
from wardround.imaging.entries import damaged, printable, reading

INVERSION_NOTE = "Inverted it, since it stores white as zero (MONOCHROME1)."

# Named, so that a decoder that one site happens to have installed does not change its pixels.
_DECODERS = {
    **dict.fromkeys(uid.UncompressedTransferSyntaxes, ""),
    uid.RLELossless: "pydicom",
    uid.JPEGBaseline8Bit: "pillow",
    **dict.fromkeys(jpeg_plugin.SYNTAXES, jpeg_plugin.NAME),
    uid.JPEG2000Lossless: "pylibjpeg",
    uid.JPEG2000: "pylibjpeg",
    uid.HTJ2KLossless: "pylibjpeg",
    uid.HTJ2KLosslessRPCL: "pylibjpeg",
    uid.HTJ2K: "pylibjpeg",
}
# How the element with plain pixels starts, up to its length.
_PLAIN_HEADS = {
    uid.ImplicitVRLittleEndian: b"\xe0\x7f\x10\x00",
    uid.ExplicitVRLittleEndian: b"\xe0\x7f\x10\x00OW\x00\x00",
}
_JPEG_FRAME_MARKERS = {0xC0, 0xC1, 0xC2, 0xC3, 0xF7}
_END_OF_IMAGE = b"\xff\xd9"

jpeg_plugin.register()


def stored_frames(frames: Sequence[Frame]) -> Iterator[tuple[Frame, np.ndarray]]:
    """Each frame with its pixels: [rows, columns], or RGB [rows, columns, 3]."""
    for instance, group in groupby(frames, attrgetter("instance")):
        own = list(group)
        with reading(instance.entry.name):
            yield from zip(own, _decoded(instance, [frame.index for frame in own]), strict=True)


def _decoded(instance: Instance, indices: list[int]) -> Iterator[np.ndarray]:
    syntax = instance.header.file_meta.TransferSyntaxUID
    if syntax not in _DECODERS:
        raise ImageError(
            "encoding_unsupported",
            f"{instance.entry.name} is compressed as {printable(syntax.name)}, which cannot be decoded here.",
            "Export it uncompressed, or with lossless compression.",
        )
    head = _plain_head(instance)
    with instance.entry.open() as file:
        file.seek(instance.pixels_at or 0)
        if head and file.read(len(head)) == head:
            yield from _plain_frames(instance, file, indices)
            return
    dataset = read_pixel_data(instance)
    if dataset.BitsAllocated == 1 and not syntax.is_compressed:
        yield from (_bit_frame(dataset.PixelData, instance.shape, index) for index in indices)
        return
    options: dict[str, Any] = {"decoding_plugin": _DECODERS[syntax]}
    if syntax.is_compressed and syntax != uid.RLELossless:
        is_subsampled = _check_codestreams(instance, dataset)
        # Only the colour differences of YCbCr are ever subsampled, whatever the header says.
        if is_subsampled and instance.text("PhotometricInterpretation") == "RGB":
            options["photometric_interpretation"] = "YBR_FULL_422"
    some = indices if len(indices) < instance.frame_count else None
    for frame, _ in get_decoder(syntax).iter_array(dataset, indices=some, **options):
        yield _with_sign(frame, dataset.BitsStored) if syntax in jpeg_plugin.SYNTAXES else frame


def _plain_head(instance: Instance) -> bytes | None:
    """What precedes the pixels if they are plain grey values of 16 bits, as in nearly every CT and MR file."""
    start = _PLAIN_HEADS.get(instance.header.file_meta.TransferSyntaxUID)
    samples, bits, sign = map(instance.integer, ("SamplesPerPixel", "BitsAllocated", "PixelRepresentation"))
    if start and (samples, bits) == (1, 16) and sign in (0, 1) and instance.integer("BitsStored") in range(1, 17):
        return start + struct.pack("<I", 2 * instance.frame_count * math.prod(instance.shape))
    return None


def _plain_frames(instance: Instance, file: IO[bytes], indices: list[int]) -> Iterator[np.ndarray]:
    """The pixels that pydicom gives, several times sooner. `file` stands at the first."""
    start, size = file.tell(), 2 * math.prod(instance.shape)
    dtype = "<i2" if instance.integer("PixelRepresentation") else "<u2"
    unused = 16 - (instance.integer("BitsStored") or 16)
    if start + instance.frame_count * size > instance.entry.size:
        raise damaged(instance.entry.name, "it ends within its pixels")
    for index in indices:
        file.seek(start + index * size)
        frame = np.frombuffer(file.read(size), dtype).reshape(instance.shape)
        yield frame << unused >> unused if unused else frame


def _bit_frame(content: bytes, shape: tuple[int, int], index: int) -> np.ndarray:
    """Frames of single bits follow each other with no regard for bytes."""
    size = shape[0] * shape[1]
    start, skipped = divmod(index * size, 8)
    bits = np.unpackbits(np.frombuffer(content[start : start + size // 8 + 2], np.uint8), bitorder="little")
    return bits[skipped : skipped + size].reshape(shape)


def _with_sign(frame: np.ndarray, bits_stored: int) -> np.ndarray:
    """JPEG knows no sign, so a negative value of 12 bits comes back as a large one of 16."""
    unused = 8 * frame.itemsize - bits_stored
    if frame.dtype.kind != "i" or unused <= 0 or frame.min() < 0 or frame.max() >= 1 << bits_stored:
        return frame
    return frame << unused >> unused


def rescale(frame: Frame, stored: np.ndarray) -> np.ndarray:
    """Stored values in the scanner's units, by this frame's own table, or slope and intercept."""
    attributes = frame.instance.frame_attributes(frame.index, "PixelValueTransformationSequence")
    if "ModalityLUTSequence" in attributes and attributes.ModalityLUTSequence:
        return apply_modality_lut(stored, attributes)
    slope = next(iter(numbers(attributes, "RescaleSlope")), 0) or 1
    intercept = next(iter(numbers(attributes, "RescaleIntercept")), 0.0)
    return stored if (slope, intercept) == (1, 0) else stored * float(slope) + intercept


def padding(instance: Instance, stored: np.ndarray) -> np.ndarray | None:
    """Which pixels the header declares to be no part of the image. None if it declares none."""
    if "PixelPaddingValue" not in instance.header or stored.dtype.kind == "f":
        return None
    declared = [*values(instance.header, "PixelPaddingValue"), *values(instance.header, "PixelPaddingRangeLimit")]
    # Writers mix up the signed and the unsigned form, so that -2000 is also 63536.
    ends = np.array([value for value in declared if isinstance(value, int)], np.int64).astype(stored.dtype)
    return (stored >= ends.min()) & (stored <= ends.max()) if ends.size else None


def is_grey(instance: Instance) -> bool:
    return instance.integer("SamplesPerPixel") == 1 and instance.text("PhotometricInterpretation") != "PALETTE COLOR"


def is_inverted(instance: Instance) -> bool:
    """X-ray files say it both ways, and mean one inversion."""
    photometric, shape = instance.text("PhotometricInterpretation"), instance.text("PresentationLUTShape")
    return photometric == "MONOCHROME1" or shape == "INVERSE"


def _check_codestreams(instance: Instance, dataset: Dataset) -> bool:
    """Whether they are JPEG with subsampled colour.

    A decoder believes the size inside a codestream, and fills in what is cut off without a word, so both are refused.
    """
    is_jpeg_2000 = dataset.file_meta.TransferSyntaxUID in uid.JPEG2000TransferSyntaxes
    expected = dataset.Rows, dataset.Columns, dataset.SamplesPerPixel
    is_subsampled = False
    for codestream in generate_frames(dataset.PixelData, number_of_frames=instance.frame_count):
        if is_jpeg_2000:
            found = _jpeg_2000_shape(codestream)
        else:
            frame_header = _jpeg_frame_header(codestream)
            found = struct.unpack_from(">HHB", frame_header)
            # Each component has three bytes, of which the second gives its sampling.
            is_subsampled = found[2] == 3 and len(set(frame_header[6::3])) > 1
        if found != expected:
            raise damaged(instance.entry.name, f"its header says {expected} and its compressed pixels {found}")
        if _END_OF_IMAGE not in codestream.rstrip(b"\x00")[-16:]:
            raise damaged(instance.entry.name, "its compressed pixels end too soon")
    return is_subsampled


def _jpeg_2000_shape(codestream: bytes) -> tuple[int, ...]:
    parameters = openjpeg.get_parameters(codestream)
    return tuple(int(parameters[name]) for name in ("rows", "columns", "samples_per_pixel"))


def _jpeg_frame_header(codestream: bytes) -> bytes:
    """From the number of rows on."""
    position = 2
    while codestream[position + 1] not in _JPEG_FRAME_MARKERS:
        # A marker may be padded with 0xFF; any other starts a segment that states its length.
        is_padding = codestream[position + 1] == 0xFF
        position += 1 if is_padding else 2 + int.from_bytes(codestream[position + 2 : position + 4])
    return codestream[position + 5 : position + 19]
