"""The headers of NRRD (3D Slicer's format) and MetaImage (.mha), each with its voxels in the same file."""

import io
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any

import nrrd
import numpy as np

from wardround.errors import ImageError
from wardround.imaging.entries import damaged, printable
from wardround.imaging.scans import LPS_TO_RAS
from wardround.imaging.series_rules import Segment
from wardround.imaging.volume_files import VolumeFile, in_colour, orientation_unknown

MAX_TEXT_HEADER_BYTES = 4 << 20

# The signs that turn each of NRRD's anatomical spaces into RAS.
_SPACES = {
    **dict.fromkeys(["right-anterior-superior", "ras"], (1, 1, 1)),
    **dict.fromkeys(["left-anterior-superior", "las"], (-1, 1, 1)),
    **dict.fromkeys(["left-posterior-superior", "lps"], (-1, -1, 1)),
}
_MM_PER_UNIT = {"": 1.0, "mm": 1.0, "cm": 10.0, "m": 1000.0, "um": 0.001}
_INTEGER_BYTES = {"char": 1, "int8": 1, "short": 2, "int16": 2, "longlong": 8, "int64": 8, "int": 4, "long": 4}


def open_nrrd(name: str, file: IO[bytes]) -> VolumeFile:
    header = nrrd.read_header(_lines(name, file))
    if header.keys() & {"data file", "datafile"}:
        raise _detached(name, ".nrrd")
    skips = [header.get(field) for field in ("line skip", "lineskip", "byte skip", "byteskip")]
    if header["encoding"].lower() not in ("raw", "gzip", "gz") or any(skips):
        cause = f"{name} is NRRD in the encoding {printable(header['encoding'])[:20]}, or with bytes to skip."
        raise ImageError("encoding_unsupported", cause, "Save it again, raw or with gzip.")
    signs = _SPACES.get(header.get("space", "").lower())
    if signs is None or "space directions" not in header:
        raise orientation_unknown(name, "anatomical space and directions")
    if any(re.search("color|complex", kind) for kind in header.get("kinds", ())):
        raise in_colour(name)
    sizes, directions = header["sizes"].tolist(), np.array(header["space directions"], float)
    is_spatial = ~np.isnan(directions).all(axis=1)
    if is_spatial.tolist() not in ([True] * 3, [False, True, True, True], [True, True, True, False]):
        raise ImageError("not_a_volume", f"{name} is no 3D volume, and no list of them.", "Save it as a 3D file.")
    affine = np.eye(4)
    affine[:3] = np.column_stack([*directions[is_spatial], header.get("space origin", np.zeros(3))])
    mm_per_unit = _MM_PER_UNIT[header.get("space units", [""])[0]]
    return VolumeFile(
        name=name,
        format="NRRD",
        stream=file if header["encoding"].lower() == "raw" else _inflated(file),
        shape=tuple(size for size, spatial in zip(sizes, is_spatial, strict=True) if spatial),
        dtype=_dtype(header["type"], header.get("endian") == "big"),
        affine=np.diag([*(mm_per_unit * sign for sign in signs), 1]) @ affine,
        count=1 if is_spatial.all() else sizes[int(is_spatial.argmin())],
        is_interleaved=not is_spatial[0],
        segments=_slicer_segments(header),
    )


def _slicer_segments(header: dict[str, Any]) -> list[Segment]:
    """Segments that overlap lie in different layers. Slicer 4.10 gave each a layer without saying so."""
    segments: list[Segment] = []
    while f"Segment{len(segments)}_Name" in header:
        prefix = f"Segment{len(segments)}_"
        name = printable(header[f"{prefix}Name"])[:200]
        layer, value = int(header.get(f"{prefix}Layer", len(segments))), int(header.get(f"{prefix}LabelValue", 1))
        segments.append(Segment(len(segments) + 1, name, layer, value))
    return segments


def open_metaimage(name: str, file: IO[bytes]) -> VolumeFile:
    header = {}
    for line in _lines(name, file):
        field, _, value = line.partition("=")
        header[field.strip()] = value.strip()
        if field.strip() == "ElementDataFile":
            break
    if header["ElementDataFile"].upper() != "LOCAL":
        raise _detached(name, ".mha")

    def numbers(default: np.ndarray, *fields: str) -> np.ndarray:
        given = next(filter(None, map(header.get, fields)), None)
        return np.array(given.split(), float).reshape(default.shape) if given else default

    def is_true(*fields: str) -> bool:
        return any(header.get(field, "").lower() in ("true", "1") for field in fields)

    sizes, channels = [int(size) for size in header["DimSize"].split()], int(header.get("ElementNumberOfChannels", 1))
    if len(sizes) not in (3, 4) or (len(sizes) == 4 and channels > 1):
        raise ImageError("not_a_volume", f"{name} is no 3D volume, and no list of them.", "Save it as a 3D file.")
    if channels in (3, 4) and header["ElementType"].startswith("MET_UCHAR"):
        raise in_colour(name)
    if int(header.get("HeaderSize", 0)) > 0 or ("BinaryData" in header and not is_true("BinaryData")):
        cause = f"{name} is MetaImage with its voxels as text, or with bytes to skip."
        raise ImageError("encoding_unsupported", cause, "Save it again, in binary.")
    directions = numbers(np.eye(len(sizes)), "TransformMatrix", "Rotation", "Orientation")
    spacing_mm = numbers(np.ones(len(sizes)), "ElementSpacing", "ElementSize")
    affine = np.eye(4)
    affine[:3, :3] = (directions.T * spacing_mm)[:3, :3]
    affine[:3, 3] = numbers(np.zeros(len(sizes)), "Offset", "Position", "Origin")[:3]
    kind = header["ElementType"].removeprefix("MET_").removesuffix("_ARRAY")
    return VolumeFile(
        name=name,
        format="MetaImage",
        stream=_inflated(file) if is_true("CompressedData") else file,
        shape=tuple(sizes[:3]),
        dtype=_dtype(kind, is_true("BinaryDataByteOrderMSB", "ElementByteOrderMSB")),
        affine=LPS_TO_RAS @ affine,
        count=sizes[3] if len(sizes) == 4 else channels,
        is_interleaved=channels > 1,
    )


def _lines(name: str, file: IO[bytes]) -> Iterator[str]:
    left = MAX_TEXT_HEADER_BYTES
    while left:
        line = file.readline(left)
        if not line:
            return
        left -= len(line)
        yield line.decode(errors="replace")
    raise damaged(name, "its header does not end")


def _dtype(c_type: str, is_big_endian: bool) -> np.dtype:
    """Both formats name their types as C does: "unsigned short", "uint16" or "USHORT"."""
    word = re.sub(r"_t$|[ _]", "", c_type.lower())
    size = next((size for part, size in _INTEGER_BYTES.items() if part in word), None)
    code = f"{'u' if word.startswith('u') else 'i'}{size}" if size else {"float": "f4", "double": "f8"}[word]
    return np.dtype(f"{'>' if is_big_endian else '<'}{code}")


def _inflated(file: IO[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Inflater(file))


class _Inflater(io.RawIOBase):
    """A gzip or zlib stream, of which only as much is unpacked as is asked for."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._zlib = zlib.decompressobj(wbits=zlib.MAX_WBITS | 32)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = b""
        while not content and not self._zlib.eof:
            packed = self._zlib.unconsumed_tail or self._file.read(io.DEFAULT_BUFFER_SIZE << 3)
            content = self._zlib.decompress(packed, len(buffer))
            if not (packed or content):
                raise EOFError("its compressed voxels end too soon")
        buffer[: len(content)] = content
        return len(content)


def _detached(name: str, suffix: str) -> ImageError:
    cause = f"{name} is only a header, whose voxels lie in another file."
    return ImageError("not_an_image", cause, f"Save it as one {suffix} or NIfTI file.")
