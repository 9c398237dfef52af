"""Who may push scans, where their reports go, and which series are meant."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, IPvAnyAddress, StringConstraints, model_validator

from wardround.errors import InputError
from wardround.imaging.series_rules import SeriesRule
from wardround.protocol.base import Frozen, Text
from wardround.protocol.study import InputName, Study
from wardround_server.settings_file import read_settings

PAGE = "docs/reference/dicom-push.md"

AeTitle = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=16, pattern=r"^[ -\[\]-~]*$")
]
Port = Annotated[int, Field(ge=1, le=65535)]


class Archive(Frozen):
    """The PACS, which says how many images a series has, and takes the report."""

    ae_title: AeTitle
    host: Text
    port: Port


class Caller(Frozen):
    ae_title: AeTitle
    address: IPvAnyAddress


class PushSettings(Frozen):
    ae_title: AeTitle = "WARDROUND"
    host: IPvAnyAddress | None = None
    port: int = Field(default=11112, ge=0, le=65535)
    pacs: Archive
    callers: tuple[Caller, ...] = Field(min_length=1)
    series: dict[InputName, SeriesRule] = Field(default_factory=dict)
    quiet_seconds: float = Field(default=30, gt=0, le=3600)
    patience_minutes: float = Field(default=30, gt=0, le=24 * 60)

    @model_validator(mode="after")
    def _waits_long_enough_to_ask(self) -> Self:
        if 60 * self.patience_minutes <= self.quiet_seconds:
            raise ValueError("patience_minutes must be longer than quiet_seconds")
        return self

    @property
    def listens_on(self) -> str:
        if self.host:
            return str(self.host)
        return "127.0.0.1" if all(caller.address.is_loopback for caller in self.callers) else "0.0.0.0"

    def require_fit(self, study: Study) -> None:
        name, inputs = study.name, set(study.inputs)
        if study.mask:
            cause = f"The study {name} needs a mask with each case, and a pushed series has none."
            raise InputError(
                "settings_invalid", cause, "Leave --dicom out, and use the console or `wardround predict`."
            )
        if self.series.keys() != inputs and (self.series or len(inputs) > 1):
            tables = " and ".join(f"[series.{each}]" for each in study.inputs)
            cause = f"The settings of DICOM push do not say which series is which input of the study {name}."
            raise InputError("settings_invalid", cause, f"Give exactly the tables {tables}; see {PAGE}.")


def read_push_settings(path: Path) -> PushSettings:
    return read_settings(path, PushSettings, PAGE)
