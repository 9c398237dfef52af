"""Decodes frames, and turns stored values into the scanner's units."""

import struct
from collections.abc import Iterator

import numpy as np
import openjpeg
from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.encaps import generate_frames
from pydicom.pixels import apply_modality_lut, get_decoder

from wardround.errors import ImageError
from wardround.imaging.dicom import jpeg_plugin
from wardround.imaging.dicom.instances import Instance, read_pixel_data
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
_JPEG_FRAME_MARKERS = {0xC0, 0xC1, 0xC2, 0xC3, 0xF7}
_END_OF_IMAGE = b"\xff\xd9"

jpeg_plugin.register()


def stored_frames(instance: Instance) -> Iterator[np.ndarray]:
    """Each frame as [rows, columns], or as RGB [rows, columns, 3]."""
    name, header = instance.entry.name, instance.header
    with reading(name):
        # A header that describes no pixels is refused first, and an unknown encoding before any is read.
        _ = instance.shape
        syntax = header.file_meta.TransferSyntaxUID
        if syntax not in _DECODERS:
            raise ImageError(
                "encoding_unsupported",
                f"{name} is compressed as {printable(syntax.name)}, which cannot be decoded here.",
                "Export it uncompressed, or with lossless compression.",
            )
        dataset = read_pixel_data(instance)
        if syntax.is_compressed and syntax != uid.RLELossless:
            _require_whole_codestreams(instance, dataset)
        decoded = get_decoder(syntax).iter_array(dataset, decoding_plugin=_DECODERS[syntax])
        for _, (frame, _) in zip(range(instance.frame_count), decoded, strict=True):
            yield frame


def rescale(instance: Instance, index: int, stored: np.ndarray) -> np.ndarray:
    """Stored values in the scanner's units, by this frame's own table, or slope and intercept."""
    attributes = instance.frame_attributes(index, "PixelValueTransformationSequence")
    if attributes.get("ModalityLUTSequence"):
        return apply_modality_lut(stored, attributes)
    slope, intercept = (
        float(attributes.get("RescaleSlope") or 1),
        float(attributes.get("RescaleIntercept") or 0),
    )
    return stored if (slope, intercept) == (1, 0) else stored * slope + intercept


def is_grey(instance: Instance) -> bool:
    return instance.header.SamplesPerPixel == 1 and instance.text("PhotometricInterpretation") != "PALETTE COLOR"


def is_inverted(instance: Instance) -> bool:
    """X-ray files say it both ways, and mean one inversion."""
    photometric, shape = instance.text("PhotometricInterpretation"), instance.text("PresentationLUTShape")
    return photometric == "MONOCHROME1" or shape == "INVERSE"


def _require_whole_codestreams(instance: Instance, dataset: Dataset) -> None:
    """A decoder believes the size inside the codestream, and fills in what is cut off without a word."""
    is_jpeg_2000 = dataset.file_meta.TransferSyntaxUID in uid.JPEG2000TransferSyntaxes
    expected = dataset.Rows, dataset.Columns, dataset.SamplesPerPixel
    for codestream in generate_frames(dataset.PixelData, number_of_frames=instance.frame_count):
        found = _jpeg_2000_shape(codestream) if is_jpeg_2000 else _jpeg_shape(codestream)
        if found != expected:
            raise damaged(instance.entry.name, f"its header says {expected} and its compressed pixels {found}")
        if _END_OF_IMAGE not in codestream.rstrip(b"\x00")[-16:]:
            raise damaged(instance.entry.name, "its compressed pixels end too soon")


def _jpeg_2000_shape(codestream: bytes) -> tuple[int, ...]:
    parameters = openjpeg.get_parameters(codestream)
    return tuple(int(parameters[name]) for name in ("rows", "columns", "samples_per_pixel"))


def _jpeg_shape(codestream: bytes) -> tuple[int, ...]:
    position = 2
    while (marker := codestream[position + 1]) not in _JPEG_FRAME_MARKERS:
        # A marker may be padded with 0xFF; any other starts a segment that states its length.
        position += 1 if marker == 0xFF else 2 + int.from_bytes(codestream[position + 2 : position + 4])
    return struct.unpack_from(">HHB", codestream, position + 5)
