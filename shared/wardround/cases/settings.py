"""`domain.toml`: how one folder differs from the defaults."""

import re
import tomllib
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError, field_validator, model_validator

from wardround.cases.folder import visible
from wardround.cases.rows import NO_VALUE, as_whole_number
from wardround.cases.tables import decode, read_bytes
from wardround.errors import InputError
from wardround.imaging.series_rules import SeriesRule
from wardround.protocol.base import Frozen, Text, describe
from wardround.protocol.labels import label_key
from wardround.protocol.study import Study
from wardround.protocol.versions import require_format

SETTINGS_FILE = "domain.toml"
SETTINGS_FORMAT = 1
MAX_SETTINGS_MIB = 1
RECORD_KEYWORDS = {"study_uid": "StudyInstanceUID", "accession": "AccessionNumber"}
PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_BY_ROW = ("number", "b_value", "echo", "phase", "segment")
_REMEDY = "Correct the file; docs/reference/folders.md lists every setting."


class TraitColumn(Frozen):
    """What the sheet calls a `column` that the study names, such as sex, and the study's word for its own `values`."""

    column: Text | None = None
    values: dict[str, Text] = Field(default_factory=dict)

    @cached_property
    def _by_key(self) -> dict[str, str]:
        return {label_key(typed): meant for typed, meant in self.values.items()}

    def study_value(self, cell: str) -> str:
        """Empty where the cell says that it has no value."""
        key, text = label_key(cell), as_whole_number(cell)
        return self._by_key.get(key) or self._by_key.get(label_key(text), "" if key in NO_VALUE else text)


class DomainSettings(Frozen):
    format: int = SETTINGS_FORMAT
    sheet: Text | Literal[False] | None = None
    worksheet: Text | None = None
    columns: dict[str, Text | Literal[False]] = Field(default_factory=dict)
    paths: dict[str, Text] = Field(default_factory=dict)
    labels: dict[str, Text] = Field(default_factory=dict)
    ignore: frozenset[str] = frozenset()
    test_share: float = Field(default=0.2, ge=0, le=0.9, strict=True)
    subgroups: dict[str, TraitColumn] = Field(default_factory=dict)
    series: dict[str, SeriesRule] = Field(default_factory=dict)
    # The settings under [series] that name a column, such as "systole.phase": "{ES}".
    row_picks: dict[str, Text] = Field(default_factory=dict)
    linked_folders: tuple[Text, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _set_row_picks_aside(cls, table: Any) -> Any:
        """End-systole is another phase in each patient, and a structure has another name."""
        series: dict[str, Any] = {}
        row_picks: dict[str, str] = {}
        if not isinstance(table.get("series"), dict) or not all(isinstance(r, dict) for r in table["series"].values()):
            return table | {"row_picks": row_picks}
        for owner, rule in table["series"].items():
            by_row = {name: rule[name] for name in _BY_ROW if PLACEHOLDER.search(str(rule.get(name)))}
            row_picks |= {f"{label_key(owner)}.{name}": pattern for name, pattern in by_row.items()}
            if not by_row or len(by_row) < len(rule):
                series[owner] = {name: value for name, value in rule.items() if name not in by_row}
        return table | {"series": series, "row_picks": row_picks}

    @field_validator("columns", "paths", "labels", "series", "subgroups")
    @classmethod
    def _keys_in_any_case(cls, table: dict[str, Any]) -> dict[str, Any]:
        folded: dict[str, Any] = {}
        for name, value in table.items():
            if folded.setdefault(label_key(name), value) != value:
                raise ValueError(f'"{name}" is given twice, with different values')
        return folded

    @field_validator("paths")
    @classmethod
    def _each_names_a_column(cls, patterns: dict[str, str]) -> dict[str, str]:
        for pattern in patterns.values():
            if not PLACEHOLDER.search(pattern):
                raise ValueError(f'"{pattern}" needs a column in braces, such as {{patient}}')
        return patterns

    @cached_property
    def _ignored(self) -> set[str]:
        return set(map(label_key, self.ignore))

    def study_name(self, label: str) -> str | None:
        """What the study calls one of the site's labels. None when the site ignores it."""
        key = label_key(label)
        if key not in self._ignored and key not in self.labels:
            key = as_whole_number(key)
        return None if key in self._ignored else self.labels.get(key, label)


def is_settings(path: Path) -> bool:
    return path.name.lower().removesuffix(".txt") == SETTINGS_FILE  # Notepad adds .txt, and Explorer hides it.


def read_settings(folder: Path, study: Study) -> DomainSettings:
    path = next(filter(is_settings, visible(folder)), None)
    if path is None:
        return DomainSettings()
    try:
        table = tomllib.loads(decode(read_bytes(path, MAX_SETTINGS_MIB)))
        require_format(str(path), table.get("format", SETTINGS_FORMAT), SETTINGS_FORMAT)
        settings = DomainSettings.model_validate(table)
    except ValidationError as error:
        raise InputError("settings_invalid", f"{path} is not valid: {describe(error.errors())}.", _REMEDY) from None
    except (ValueError, RecursionError) as error:
        raise InputError("settings_invalid", f"{path} is not TOML: {error}.", _REMEDY) from None
    roles = [*study.inputs, "label", "patient", "split", "mask", *RECORD_KEYWORDS]
    files = [*study.inputs, "mask"]
    for section, known in {"columns": roles, "paths": files, "series": files}.items():
        unknown = {label_key(name) for name in table.get(section, ())}.difference(known)
        if unknown:
            cause = f'{path} has "{min(unknown)}" under [{section}], which takes {", ".join(known)}.'
            raise InputError("settings_invalid", cause, _REMEDY)
    return settings
