"""One volume out of a 4D series: by its b-value, image type, echo, and contrast or cardiac phase."""

import re
from collections.abc import Callable, Sequence
from functools import partial

from wardround.errors import ImageError
from wardround.imaging.dicom.frames import Frame, by_place
from wardround.imaging.entries import printable
from wardround.imaging.series_rules import Choices, SeriesRule, four_dimensions, nearest_b_value, not_offered

Places = list[list[Frame]]
Measure = Callable[[Frame], float | None]


def _echo_ms(frame: Frame) -> float | None:
    return frame.number("EffectiveEchoTime", "EchoTime")


def _b_value(frame: Frame) -> float | None:
    return frame.b_value


def _number(keywords: Sequence[str], frame: Frame) -> float | None:
    return frame.number(*keywords)


def _time_slot(frame: Frame) -> float | None:
    slots = frame.numbers("TimeSlotVector")
    return slots[frame.index] if slots else None


def _moment(frame: Frame) -> float | None:
    """A number that sorts as the dates and times do."""
    date = "".join(frame.words("AcquisitionDate")).replace(".", "")
    times = [date + time.replace(":", "") for time in frame.words("AcquisitionTime")]
    found = re.match(r"\d+(\.\d+)?", " ".join([*frame.words("FrameAcquisitionDateTime"), *times]))
    return float(found[0]) if found else None


# What puts phases in order, the most telling first.
_CLOCKS: dict[str, Measure] = {
    "temporal position": partial(_number, ["TemporalPositionIndex", "TemporalPositionIdentifier"]),
    "trigger time": partial(_number, ["NominalCardiacTriggerDelayTime", "TriggerTime"]),
    "share of the heartbeat": partial(_number, ["NominalPercentageOfCardiacPhase"]),
    "time slot": _time_slot,
    "acquisition time": _moment,
    "acquisition number": partial(_number, ["FrameAcquisitionNumber", "AcquisitionNumber"]),
    "series number": partial(_number, ["SeriesNumber"]),
    "instance number": partial(_number, ["InstanceNumber"]),
    "frame number": lambda frame: frame.index,
}


def offers(frames: Sequence[Frame], rule: SeriesRule) -> bool:
    """Whether there are frames of the rule's b-value and image type."""
    has_b_value = rule.b_value is None or nearest_b_value(rule.b_value, _distinct(frames, _b_value)) is not None
    return has_b_value and (rule.image_type is None or bool(_of_type(frames, rule.image_type)))


def pick_frames(name: str, frames: Sequence[Frame], rule: SeriesRule) -> tuple[list[Frame], list[str]]:
    """The frames that the rule means, and a note on each choice."""
    places, notes = by_place(frames), []
    offered = _choices(places)
    if not offers(frames, rule):
        raise not_offered(name, rule, offered)
    if rule.b_value is not None:
        places = [_at_b_value(place, rule.b_value) for place in places]
        notes.append(f"Took the b-value {rule.b_value:g}.")
    if rule.image_type is not None:
        places = [_of_type(place, rule.image_type) for place in places]
        notes.append(f"Took the images of type {rule.image_type}.")
    if not all(places):
        raise _incomplete(name)
    if rule.echo is not None:
        places = _nth(name, places, _echo_ms, rule.echo)
        notes.append(f"Took echo {rule.echo}.")
    if rule.phase is not None and places:
        # Echoes differ in their times and numbers too, and must not pass for phases.
        if tells_apart(places):
            raise is_4d(name, [frame for place in places for frame in place])
        clock = _clock(places) or "frame number"
        places = _nth(name, places, _CLOCKS[clock], rule.phase)
        notes.append(f"Took phase {rule.phase}, in the order of {clock}.")
    if not places:
        raise not_offered(name, rule, offered)
    picked = {frame for place in places for frame in place}
    return [frame for frame in frames if frame in picked], notes


def is_4d(name: str, frames: Sequence[Frame]) -> ImageError:
    places = by_place(frames)
    return four_dimensions(name, f"it has {len(frames)} images at {len(places)} positions", _choices(places))


def tells_apart(places: Places) -> bool:
    """Whether frames in one place differ in more than when they were taken."""
    return bool(_choices(places).keys() - {"phase"})


def _choices(places: Places) -> Choices:
    """What a rule can pick, as the fullest place has it."""
    fullest = max(places, key=len)
    types = {frame.image_type for frame in fullest}
    telling = frozenset().union(*types) - frozenset.intersection(*types)
    found = {
        "b_value": [f"{value:g}" for value in _distinct(fullest, _b_value)],
        "echo": [f"{number} ({ms:g} ms)" for number, ms in enumerate(_distinct(fullest, _echo_ms), 1)],
    }
    choices = {name: options for name, options in found.items() if len(options) > 1}
    if telling:
        choices["image_type"] = sorted(printable(word)[:20] for word in telling)
    alike: dict[object, list[Frame]] = {}
    for frame in fullest:
        alike.setdefault((frame.b_value, _echo_ms(frame), frame.image_type), []).append(frame)
    repeats = max(alike.values(), key=len)
    clock = _clock([repeats])
    if clock:
        choices["phase"] = [str(number + 1) for number in range(len(_distinct(repeats, _CLOCKS[clock])))]
    return choices


def _clock(places: Places) -> str | None:
    """The first clock that tells any two frames in one place apart."""
    telling = (name for name, measure in _CLOCKS.items() if any(len(_distinct(each, measure)) > 1 for each in places))
    return next(telling, None)


def _nth(name: str, places: Places, measure: Measure, number: int) -> Places:
    """At each place the frames with its `number`th least measure: a heart's trigger times differ between slices."""
    found: list[Sequence[float | None]] = [_distinct(place, measure) or (None,) for place in places]
    if len(set(map(len, found))) > 1:
        raise _incomplete(name)
    if number > len(found[0]):
        return []
    return [
        [frame for frame in place if measure(frame) == own[number - 1]]
        for place, own in zip(places, found, strict=True)
    ]


def _distinct(frames: Sequence[Frame], measure: Measure) -> list[float]:
    return sorted({value for value in map(measure, frames) if value is not None})


def _at_b_value(frames: Sequence[Frame], wanted: float) -> list[Frame]:
    nearest = nearest_b_value(wanted, _distinct(frames, _b_value))
    return [frame for frame in frames if nearest is not None and frame.b_value == nearest]


def _of_type(frames: Sequence[Frame], word: str) -> list[Frame]:
    return [frame for frame in frames if word.upper() in frame.image_type]


def _incomplete(name: str) -> ImageError:
    cause = f"Some images of {name} are missing: its positions do not all have the same echoes, b-values and phases."
    return ImageError("slices_missing", cause, "Export the whole series again.")
