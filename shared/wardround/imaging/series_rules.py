"""How a site says which series in a folder is meant, which of its volumes, and which segment of a mask."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from types import MappingProxyType
from typing import Self

from pydantic import NonNegativeFloat, PositiveInt, ValidationError, model_validator

from wardround.errors import ChoiceNeeded, ImageError, InputError
from wardround.protocol.base import Frozen, Text, describe

Choices = dict[str, list[str]]
Picks = Mapping[str, object]
NO_PICKS: Picks = MappingProxyType({})

# Scanners write the b-value that they reached: 5 for 0, and 995 for 1000.
B_VALUE_TOLERANCE = 5.0
B_VALUE_TOLERANCE_SHARE = 0.02
_MAX_LISTED = 40


class SeriesRule(Frozen):
    """A series must meet every condition that is set.

    A text matches anywhere in the header's value, in any letter case; `*` stands for any run of characters.
    `b_value`, `image_type`, `echo` and `phase` pick one volume of a 4D series; the last two count from 1.
    """

    description: Text | None = None
    exclude: tuple[Text, ...] = ()
    protocol: Text | None = None
    modality: Text | None = None
    number: int | None = None
    b_value: NonNegativeFloat | None = None
    image_type: Text | None = None
    echo: PositiveInt | None = None
    phase: PositiveInt | None = None
    partial: bool = False  # The series was cut short on purpose.
    segment: PositiveInt | Text | None = None  # A mask's, by its name or number.

    @model_validator(mode="after")
    def _has_a_condition(self) -> Self:
        if not str(self):
            raise ValueError(f"a series rule needs one of {', '.join(type(self).model_fields)}")
        return self

    @property
    def picks_a_volume(self) -> bool:
        return any(choice is not None for choice in (self.b_value, self.image_type, self.echo, self.phase))

    def matches(self, description: str, protocol: str, modality: str, number: int | None) -> bool:
        texts = ((self.description, description), (self.protocol, protocol), (self.modality, modality))
        return (
            all(_contains(value, pattern) for pattern, value in texts if pattern)
            and not any(_contains(description, pattern) for pattern in self.exclude)
            and self.number in (None, number)
        )

    def __str__(self) -> str:
        given = self.model_dump(mode="json", exclude_defaults=True)
        return ", ".join(f"{name} = {value!r}" for name, value in given.items())


@dataclass(frozen=True)
class Segment:
    """One named part of a mask. In 3D Slicer's files its voxels have `value` in the volume `layer`."""

    number: int
    name: str
    layer: int = 0
    value: int = 1

    def __str__(self) -> str:
        return f'{self.number} "{self.name}"' if self.name else str(self.number)


def with_picks(rules: Mapping[str, SeriesRule], inputs: Sequence[str], picks: Picks) -> dict[str, SeriesRule]:
    """`rules`, by input or "mask", changed by `picks`.

    {"t2.echo": 2} is for one input. {"echo": 2} is for every input, and {"segment": "GTV"} for the mask.
    """
    settings = {name: rule.model_dump(exclude_defaults=True) for name, rule in rules.items()}
    remedy = f"Pick with NAME=VALUE or INPUT.NAME=VALUE. The names are {', '.join(SeriesRule.model_fields)}."
    for key, value in sorted(picks.items(), key=lambda pick: "." in pick[0]):
        owner, _, name = key.strip().lower().rpartition(".")
        if owner and owner not in (*inputs, "mask"):
            raise InputError("rule_invalid", f'There is no input "{owner}".', remedy)
        for each in [owner] if owner else ["mask"] if name == "segment" else inputs:
            is_one_text = name == "exclude" and isinstance(value, str)
            settings.setdefault(each, {})[name.replace("-", "_")] = [value] if is_one_text else value
    try:
        return {name: SeriesRule.model_validate(each) for name, each in settings.items()}
    except ValidationError as error:
        raise InputError("rule_invalid", f"The series rule is not valid: {describe(error.errors())}.", remedy) from None


def nearest_b_value(wanted: float, found: Sequence[float]) -> float | None:
    """None when none is near enough."""
    tolerance = max(B_VALUE_TOLERANCE, B_VALUE_TOLERANCE_SHARE * wanted)
    near = [value for value in found if abs(value - wanted) <= tolerance]
    return min(near, key=lambda value: abs(value - wanted), default=None)


def choose_segments(
    name: str, segments: Sequence[Segment], rule: SeriesRule | None
) -> tuple[list[Segment], tuple[str, ...]]:
    """Those that the rule names, and a note. A name must match whole, since "GTV" is not "GTV+5mm"."""
    if not segments:
        raise ImageError("mask_empty", f"The mask {name} is empty.", "Mark the finding, and save it again.")
    wanted = rule.segment if rule else None
    if wanted is None and len(segments) == 1:
        return list(segments), ()
    named = [each for each in segments if isinstance(wanted, str) and _fits(each.name, wanted)]
    chosen = named or [each for each in segments if str(each.number) == str(wanted)]
    if chosen:
        return chosen, (f"Took the segment(s) {_listed(list(map(str, chosen)))}.",)
    choices = {"segment": list(map(str, segments))}
    if wanted is None:
        raise _choice_needed("several_segments", f"The mask {name} has {len(segments)} segments.", choices)
    raise _choice_needed("segment_missing", f'The mask {name} has no segment "{wanted}".', choices)


def four_dimensions(name: str, what: str, choices: Choices) -> ImageError:
    return _choice_needed("four_dimensions", f"{name} is 4D: {what}.", choices)


def not_offered(name: str, rule: SeriesRule, choices: Choices) -> ImageError:
    return _choice_needed("series_missing", f"No volume in {name} meets the rule {rule}.", choices)


def _choice_needed(code: str, cause: str, choices: Choices) -> ImageError:
    if not choices:
        return ImageError(
            code, f"{cause} Its headers name nothing to pick by.", "Export just the one volume that is meant."
        )
    listing = "; ".join(f"{setting} = {_listed(options)}" for setting, options in choices.items())
    pick = f"{next(iter(choices))}=VALUE"
    remedy = f"Pick one with --pick {pick} (?pick={pick} in the API), or under [series] in domain.toml."
    error = ChoiceNeeded(code, f"{cause} To pick from: {listing}.", remedy)
    error.choices = choices
    return error


def _listed(options: Sequence[str]) -> str:
    if len(options) > 3 and list(options) == [str(number + 1) for number in range(len(options))]:
        return f"1 to {len(options)}"
    return ", ".join(options[:_MAX_LISTED]) + (", and more" if len(options) > _MAX_LISTED else "")


def _contains(value: str, pattern: str) -> bool:
    return _fits(value, f"*{pattern}*")


def _fits(value: str, pattern: str) -> bool:
    # Scanners write brackets in descriptions, so they stand for themselves.
    return fnmatchcase(value.casefold(), pattern.casefold().replace("[", "[[]"))
