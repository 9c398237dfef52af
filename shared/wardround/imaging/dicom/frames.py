"""One frame of a DICOM file: where it lies, and what sets it apart from other frames in the same place."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pydicom.errors import BytesLengthException

from wardround.errors import ImageError
from wardround.imaging.dicom.instances import Instance, numbers, values

SAME_POSITION_MM = 0.02
B_VALUE_IN_NAME = re.compile(r"_b(\d+)")

# Where an enhanced file keeps what a classic one has in its header.
MACROS = {
    "ImagePositionPatient": "PlanePositionSequence",
    "ImageOrientationPatient": "PlaneOrientationSequence",
    "PixelSpacing": "PixelMeasuresSequence",
    "SliceThickness": "PixelMeasuresSequence",
    "SpacingBetweenSlices": "PixelMeasuresSequence",
    "EffectiveEchoTime": "MREchoSequence",
    "DiffusionBValue": "MRDiffusionSequence",
    "DiffusionDirectionality": "MRDiffusionSequence",
    "FrameType": "MRImageFrameTypeSequence",
    "ComplexImageComponent": "MRImageFrameTypeSequence",
    "TemporalPositionIndex": "FrameContentSequence",
    "FrameAcquisitionDateTime": "FrameContentSequence",
    "FrameAcquisitionNumber": "FrameContentSequence",
    "NominalCardiacTriggerDelayTime": "CardiacSynchronizationSequence",
    "NominalPercentageOfCardiacPhase": "CardiacSynchronizationSequence",
    "ReferencedSegmentNumber": "SegmentIdentificationSequence",
}
# GE adds a billion to some b-values.
_GE_B_VALUE_OFFSET = 1_000_000_000


@dataclass(frozen=True, eq=False)
class Frame:
    instance: Instance
    index: int

    def numbers(self, keyword: str) -> list[float]:
        return numbers(self.instance.frame_attributes(self.index, MACROS.get(keyword)), keyword)

    def number(self, *keywords: str) -> float | None:
        """The first of these attributes that the frame has. One that an anonymiser has garbled counts as absent."""
        for keyword in keywords:
            with suppress(ValueError, BytesLengthException):
                for value in filter(math.isfinite, self.numbers(keyword)):
                    return value
        return None

    def words(self, keyword: str) -> list[str]:
        attributes = self.instance.frame_attributes(self.index, MACROS.get(keyword))
        return [str(word).strip().upper() for word in values(attributes, keyword)]

    @cached_property
    def position_mm(self) -> np.ndarray:
        """[3], of the first pixel, in DICOM's patient axes."""
        first_mm = self._geometry("ImagePositionPatient", 3)
        if not self.instance.is_spect_volume:
            return first_mm
        slices = values(self.instance.header, "SliceVector")
        steps = slices[self.index] - 1 if slices else self.index
        return first_mm + steps * self._geometry("SpacingBetweenSlices", 1) * self.normal

    @cached_property
    def cosines(self) -> np.ndarray:
        """[6]: the directions along a row and along a column."""
        return self._geometry("ImageOrientationPatient", 6)

    @cached_property
    def spacing_mm(self) -> np.ndarray:
        """[2]: between rows, and between columns."""
        return self._geometry("PixelSpacing", 2)

    @property
    def normal(self) -> np.ndarray:
        return np.cross(self.cosines[:3], self.cosines[3:])

    @cached_property
    def b_value(self) -> float | None:
        """In s/mm². Older scanners give it only in a private attribute, or in the sequence's name."""
        standard, private = self.number("DiffusionBValue"), self.instance.private_number("b-value")
        if standard is not None:
            return standard
        if private is not None:
            return private % _GE_B_VALUE_OFFSET
        named = B_VALUE_IN_NAME.search(self.instance.text("SequenceName"))
        return float(named[1]) if named else None

    @cached_property
    def image_type(self) -> frozenset[str]:
        own = self.words("FrameType") or self.instance.image_type
        return frozenset([*own, *self.words("ComplexImageComponent"), *self.words("DiffusionDirectionality")])

    def _geometry(self, keyword: str, length: int) -> np.ndarray:
        found = self.numbers(keyword)
        if len(found) != length or not all(map(math.isfinite, found)):
            raise ImageError(
                "geometry_missing",
                f"{self.instance.entry.name} has no usable {keyword}, so its place in a volume is unknown.",
                "Export the original series, and have the anonymiser keep its geometry.",
            )
        return np.array(found)


def frames_of(instance: Instance) -> list[Frame]:
    # A false number of frames must be refused before they are listed.
    _ = instance.shape
    return [Frame(instance, index) for index in range(instance.frame_count)]


def by_place(frames: Sequence[Frame]) -> list[list[Frame]]:
    """The frames at each position along a stack, in order. Frames with no positions count as in one place."""
    if len(frames) == 1 or not all(frame.instance.has_positions for frame in frames):
        return [list(frames)]
    through_mm = np.array([frame.position_mm for frame in frames]) @ frames[0].normal
    order = np.argsort(through_mm, kind="stable")
    starts = np.flatnonzero(np.diff(through_mm[order]) > SAME_POSITION_MM) + 1
    return [[frames[index] for index in place] for place in np.split(order, starts)]
