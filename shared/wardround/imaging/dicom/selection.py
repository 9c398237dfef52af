"""Finds the one series that is meant among the files of an export, and the frames in it that make one scan."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import TypeVar

import numpy as np

from wardround.errors import ImageError
from wardround.imaging.dicom.dimensions import offers, pick_frames, tells_apart
from wardround.imaging.dicom.frames import Frame, by_place, frames_of
from wardround.imaging.dicom.geometry import require_parallel
from wardround.imaging.dicom.instances import Instance
from wardround.imaging.dicom.pixels import rescale, stored_frames
from wardround.imaging.entries import damaged
from wardround.imaging.limits import MAX_FRAMES
from wardround.imaging.scans import Kind
from wardround.imaging.series_rules import SeriesRule

T = TypeVar("T")

MIN_LOOSE_SLICES = 3
# A picture that is turned by over 20 degrees from a stack is no slice of it.
OTHER_PLANE_COSINE = 0.94
SLICES_PER_OTHER_PICTURE = 4

# MR scanners mark a localiser by its name alone.
LOCALISER_NAME = re.compile(r"locali[sz]er|scout|topogram|surview|^survey|3.?pl(ane)?.?loc", re.IGNORECASE)
_MAX_LISTED = 20
_MAX_UNLIKE_TWINS = 8


@dataclass(frozen=True)
class Series:
    instances: Sequence[Instance]

    @property
    def frame_count(self) -> int:
        return sum(instance.frame_count for instance in self.instances)

    @cached_property
    def frames(self) -> list[Frame]:
        if self.frame_count > MAX_FRAMES:
            cause = f"The series of {self.instances[0].entry.name} claims over {MAX_FRAMES:,} images."
            raise ImageError("image_too_large", cause, "Export only the images that are needed.")
        return [frame for instance in self.instances for frame in frames_of(instance)]

    @property
    def is_stack(self) -> bool:
        return self.frame_count > 1 and any(instance.has_positions for instance in self.instances)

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


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def series_key(image: Instance) -> Hashable:
    """What the images of one series share."""
    if image.pixels_at is None and "Rows" not in image.header:
        # Cut off so early that it may be the first or last slice of any series.
        raise damaged(image.entry.name, "it ends before its pixels")
    return image.text("SeriesInstanceUID") or (image.text("SeriesNumber"), image.text("SeriesDescription"))


def stack_key(image: Instance) -> Hashable:
    """What the slices of one stack still share when an anonymiser has given each a series UID of its own."""
    if not image.has_positions:
        return None
    texts = map(image.text, ("SeriesNumber", "SeriesDescription", "Modality", "Rows", "Columns"))
    return *texts, *np.round(Frame(image, 0).numbers("ImageOrientationPatient"), 2)


def loose_stacks(images: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """The stacks among images of which no series makes one. `key` gives each one's `stack_key`."""
    return [group for group in grouped(images, key) if key(group[0]) and len(group) >= MIN_LOOSE_SLICES]


def group_series(images: Sequence[Instance]) -> list[Series]:
    return [Series(group) for group in grouped(images, series_key)]


def is_localiser(instance: Instance) -> bool:
    return "LOCALIZER" in instance.image_type or bool(LOCALISER_NAME.search(instance.text("SeriesDescription")))


def choose_frames(
    name: str, instances: Sequence[Instance], kind: Kind | None, rule: SeriesRule | None
) -> tuple[Sequence[Frame], list[str]]:
    """The frames of one picture or volume, and a note on each thing that was left out."""
    notes: list[str] = []
    series = _choose_series(name, instances, kind, rule, notes)
    _require_no_mosaic(name, series.instances)
    frames = _without_other_pictures(series.frames, notes)
    if rule and rule.picks_a_volume:
        if len(frames) > 1 and all(frame.instance.has_positions for frame in frames):
            require_parallel(name, frames)
        frames, picks = pick_frames(name, frames, rule)
        notes += picks
    unique = _without_duplicates(frames, notes)
    if kind != "image" and len(unique) > 1:
        _count_images(name, series, len(series.frames) - len(frames) + len(unique), rule, notes)
    return _without_overlap(name, unique, notes), notes


def _choose_series(
    name: str, instances: Sequence[Instance], kind: Kind | None, rule: SeriesRule | None, notes: list[str]
) -> Series:
    images = _drop(instances, lambda instance: not instance.is_image, "DICOM file(s) with no scan", notes)
    if not images[0].is_image:
        raise ImageError(
            "not_an_image",
            f"{name} holds DICOM but no scan: a report, a directory or a segmentation, perhaps.",
            "Give the images themselves. A segmentation or a structure set can be a case's mask.",
        )
    _require_one_patient(name, images)
    found = group_series(images)
    images = [image for series in found if not rule or series.matches(rule) for image in series.instances]
    images = _drop(images, is_localiser, "localiser image(s)", notes)
    candidates = group_series(images)
    if kind != "image":
        stacks = [series for series in candidates if series.is_stack]
        candidates = stacks or [Series(stack) for stack in loose_stacks(images, stack_key)] or candidates
    if rule and rule.picks_a_volume and len(candidates) > 1:
        candidates = _joined([series for series in candidates if offers(series.frames, rule)])
    if len(candidates) != 1:
        raise _no_single_series(name, candidates or found, len(candidates), rule)
    parts = len(group_series(candidates[0].instances)) if len(found) > 1 else 1
    if parts > 1:
        notes.append(f"Read {parts} series as one, since they differ only in their UIDs, positions or times.")
    if len(found) > parts:
        notes.append(f"Of {len(found)} series, took {candidates[0]}.")
    return candidates[0]


def _joined(candidates: list[Series]) -> list[Series]:
    """Scanners store a 4D scan as a series for each phase or echo, and a heart's cine as one for each slice."""
    has_one_name = len({series.text("SeriesDescription") for series in candidates}) == 1
    is_by_slice = bool(candidates) and all(len(by_place(series.frames)) == 1 for series in candidates)
    if has_one_name or is_by_slice:
        return [Series([instance for series in candidates for instance in series.instances])]
    return candidates


def _drop(items: Sequence[T], is_unwanted: Callable[[T], bool], what: str, notes: list[str]) -> Sequence[T]:
    """Leave out the unwanted, unless there is nothing else."""
    kept = [item for item in items if not is_unwanted(item)] or items
    if len(kept) < len(items):
        notes.append(f"Left out {len(items) - len(kept)} {what}.")
    return kept


def _without_other_pictures(frames: Sequence[Frame], notes: list[str]) -> Sequence[Frame]:
    """Leave out the few reference pictures and screenshots that a scanner has put into a stack's series."""
    placed = [frame for frame in frames if frame.instance.has_positions]
    if len(placed) < SLICES_PER_OTHER_PICTURE:
        return frames
    usual = max(grouped(placed, lambda frame: (frame.instance.shape, *frame.cosines.round(1))), key=len)[0]
    normal = usual.normal

    def is_other(frame: Frame) -> bool:
        own, theirs = frame.instance, usual.instance
        if not own.has_positions:
            return own.shape != theirs.shape or own.image_type != theirs.image_type
        is_turned = np.abs(frame.cosines.reshape(2, 3) @ normal).max() ** 2 > 1 - OTHER_PLANE_COSINE**2
        return is_turned or (own.shape != theirs.shape and own.image_type != theirs.image_type)

    slices = [frame for frame in frames if not is_other(frame)]
    others = len(frames) - len(slices)
    if not others or others * SLICES_PER_OTHER_PICTURE > len(slices):
        return frames
    gaps_mm = np.diff([place[0].position_mm @ normal for place in by_place(slices)])
    if not gaps_mm.size or np.abs(gaps_mm).max() > 1.5 * np.median(np.abs(gaps_mm)):
        return frames  # The odd one may be a damaged slice, and the refusal names it.
    first = next(filter(is_other, frames)).instance.entry.name
    return _drop(frames, is_other, f"image(s) in another plane or of another kind, such as {first}", notes)


def _without_duplicates(frames: Sequence[Frame], notes: list[str]) -> Sequence[Frame]:
    """Leave out files that repeat another's pixels in the same place, whatever their names and UIDs."""
    first_at: dict[bytes, list[Frame]] = {}
    copies, unlike = set(), 0
    for instance, group in groupby(frames, attrgetter("instance")):
        own = list(group)
        place = b"".join(frame.position_mm.tobytes() for frame in own) if instance.has_positions else b""
        first = first_at.setdefault(place, own)
        if first is not own and _same_pixels(first, own):
            copies.add(instance)
        elif first is not own:
            unlike += 1
        if unlike > _MAX_UNLIKE_TWINS:
            break  # The series is 4D, so the rest need not be decoded.
    if copies:
        notes.append(f"Left out {len(copies)} exact duplicate(s).")
    return [frame for frame in frames if frame.instance not in copies]


def _same_pixels(ours: list[Frame], theirs: list[Frame]) -> bool:
    return len(ours) == len(theirs) and all(
        np.array_equal(rescale(*one), rescale(*other))
        for one, other in zip(stored_frames(ours), stored_frames(theirs), strict=True)
    )


def _without_overlap(name: str, frames: Sequence[Frame], notes: list[str]) -> Sequence[Frame]:
    """Where two acquisitions of one stack share a few positions, keep the earlier one's slices."""
    places = by_place(frames)
    shared = [place for place in places if len(place) > 1]
    if not shared or 2 * len(shared) >= len(places) or tells_apart(shared):
        return frames
    require_parallel(name, frames)
    later = set()
    for place in shared:
        by_acquisition = {frame.number("FrameAcquisitionNumber", "AcquisitionNumber") or 0: frame for frame in place}
        if len(by_acquisition) < len(place):
            files = " and ".join(frame.instance.entry.name for frame in place[:2])
            cause = f"In {name}, slices overlap: {files} lie at one position, and nothing tells which belongs there."
            raise ImageError("overlapping_slices", cause, "Remove the one that does not belong.")
        later |= set(place) - {by_acquisition[min(by_acquisition)]}
    where_mm = shared[0][0].position_mm @ shared[0][0].normal
    what = f"slice(s) of a later acquisition, which overlaps the earlier one at {where_mm:g} mm"
    return _drop(frames, later.__contains__, what, notes)


def _count_images(name: str, series: Series, count: int, rule: SeriesRule | None, notes: list[str]) -> None:
    """Missing first or last files leave no gap, so only a number in the headers shows them."""
    first = series.frames[0]
    keywords = "NumberOfSeriesRelatedInstances", "ImagesInAcquisition", "NumberOfSlices"
    stated = int(first.number(*keywords) or first.instance.private_number("slices") or 0)
    if stated <= count or first.instance.frame_count > 1:
        return
    cause = f"{name} has {count} images, and its headers speak of {stated}."
    # A reformat inherits its source's number, and one acquisition may fill several series of equal length.
    if (rule and rule.partial) or "DERIVED" in first.instance.image_type or stated % count == 0:
        notes.append(f"It has {count} images, and its headers speak of {stated}: some may be missing.")
    else:
        remedy = "Export the whole series again. If it was cut short on purpose, give it the rule partial = true."
        raise ImageError("slices_missing", cause, remedy)


def _require_no_mosaic(name: str, instances: Sequence[Instance]) -> None:
    if any(instance.is_mosaic for instance in instances):
        raise ImageError(
            "mosaic",
            f"{name} is a mosaic: each image holds many slices as tiles.",
            "Convert it to NIfTI (dcm2niix does), and give that.",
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
        "Give the folder of one series, or pick one with a series rule. If they are one scan's phases, pick a phase.",
    )
