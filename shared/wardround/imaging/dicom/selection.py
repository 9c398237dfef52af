"""Finds the one series that is meant among the files of an export."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from wardround.errors import ImageError
from wardround.imaging.dicom.geometry import has_positions, positions
from wardround.imaging.dicom.instances import Instance
from wardround.imaging.dicom.pixels import rescale, stored_frames
from wardround.imaging.entries import damaged
from wardround.imaging.scans import Kind
from wardround.imaging.series_rules import SeriesRule

# MR scanners mark a localiser by its name alone.
_LOCALISER_NAME = re.compile(r"locali[sz]er|scout|topogram|surview|^survey|3.?pl(ane)?.?loc", re.IGNORECASE)
_MAX_LISTED = 20


@dataclass(frozen=True)
class Series:
    instances: Sequence[Instance]

    @property
    def frame_count(self) -> int:
        return sum(instance.frame_count for instance in self.instances)

    @property
    def is_stack(self) -> bool:
        return self.frame_count > 1 and has_positions(self.instances[0])

    @property
    def number(self) -> int | None:
        number = self.instances[0].header.get("SeriesNumber")
        return int(number) if isinstance(number, int) else None

    def text(self, keyword: str) -> str:
        return self.instances[0].text(keyword)

    def matches(self, rule: SeriesRule) -> bool:
        texts = self.text("SeriesDescription"), self.text("ProtocolName"), self.text("Modality")
        return rule.matches(*texts, self.number)

    def __str__(self) -> str:
        number = "" if self.number is None else f"number {self.number} "
        return f'{number}"{self.text("SeriesDescription")}" ({self.text("Modality")}, {self.frame_count} image(s))'


def choose_series(
    name: str, instances: Sequence[Instance], kind: Kind | None, rule: SeriesRule | None
) -> tuple[Series, list[str]]:
    """The series, and a note on each thing that was left out."""
    images, notes = _drop(instances, lambda instance: not instance.is_image, "DICOM file(s) with no scan")
    if not images[0].is_image:
        raise ImageError(
            "not_an_image",
            f"{name} holds DICOM but no scan: a report, a directory or a segmentation, perhaps.",
            "Give the images themselves. A mask must be NIfTI.",
        )
    _require_one_patient(name, images)
    candidates = found = group_series(images)
    if rule:
        candidates = [series for series in found if series.matches(rule)]
    images = [instance for series in candidates for instance in series.instances]
    images, localisers = _drop(images, is_localiser, "localiser image(s)")
    candidates = group_series(images)
    if kind != "image":
        candidates = [series for series in candidates if series.is_stack] or candidates
    if len(candidates) != 1:
        raise _no_single_series(name, candidates or found, len(candidates), rule)
    if len(found) > 1:
        notes.append(f"Of {len(found)} series, took {candidates[0]}.")
    unique, duplicates = _drop_duplicates(candidates[0].instances)
    return Series(unique), notes + localisers + duplicates


def series_key(image: Instance) -> Hashable:
    """What the images of one series share."""
    if image.pixels_at is None and "Rows" not in image.header:
        # Cut off so early that it may be the first or last slice of any series.
        raise damaged(image.entry.name, "it ends before its pixels")
    return image.text("SeriesInstanceUID") or (image.text("SeriesNumber"), image.text("SeriesDescription"))


def group_series(images: Sequence[Instance]) -> list[Series]:
    groups = defaultdict(list)
    for image in images:
        groups[series_key(image)].append(image)
    return [Series(group) for group in groups.values()]


def _drop(
    instances: Sequence[Instance], is_unwanted: Callable[[Instance], bool], what: str
) -> tuple[Sequence[Instance], list[str]]:
    """Leave out the unwanted, unless there is nothing else."""
    kept = [instance for instance in instances if not is_unwanted(instance)] or instances
    return kept, [f"Left out {len(instances) - len(kept)} {what}."] if len(kept) < len(instances) else []


def is_localiser(instance: Instance) -> bool:
    return "LOCALIZER" in instance.image_type or bool(_LOCALISER_NAME.search(instance.text("SeriesDescription")))


def _drop_duplicates(instances: Sequence[Instance]) -> tuple[Sequence[Instance], list[str]]:
    """Leave out files that repeat another's pixels in the same place, whatever their names and UIDs."""
    first_at: dict[bytes, Instance] = {}
    copies = set()
    for instance in instances:
        first = first_at.setdefault(positions(instance).tobytes() if has_positions(instance) else b"", instance)
        if first is instance:
            continue
        if not _same_pixels(first, instance):
            break  # The series will be refused, so the rest need not be decoded.
        copies.add(instance)
    return _drop(instances, copies.__contains__, "exact duplicate(s)")


def _same_pixels(one: Instance, other: Instance) -> bool:
    return one.frame_count == other.frame_count and all(
        np.array_equal(rescale(one, index, ours), rescale(other, index, theirs))
        for index, (ours, theirs) in enumerate(zip(stored_frames(one), stored_frames(other), strict=True))
    )


def _require_one_patient(name: str, images: Sequence[Instance]) -> None:
    patients = {image.text("PatientID") for image in images if image.pixels_at is not None} - {""}
    if len(patients) > 1:
        raise ImageError(
            "several_patients",
            f"{name} holds images of {len(patients)} patients.",
            "Give the folder or zip of one case.",
        )


def _no_single_series(name: str, listed: Sequence[Series], count: int, rule: SeriesRule | None) -> ImageError:
    listing = "; ".join(map(str, listed[:_MAX_LISTED])) + ("; and more" if len(listed) > _MAX_LISTED else "")
    if count == 0:
        cause = f"No series in {name} meets the rule {rule}. It holds: {listing}."
        return ImageError("series_missing", cause, "Correct the rule, or export the missing series.")
    return ImageError(
        "several_series",
        f"{name} holds {count} series{f' that meet the rule {rule}' if rule else ''}: {listing}.",
        "Give the folder of one series, or pick one with a series rule.",
    )
