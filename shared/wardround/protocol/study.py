"""One classification task, as `study.toml` declares it."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StringConstraints, ValidationError, field_validator, model_validator

from wardround.errors import InputError
from wardround.protocol.base import Frozen, Name, describe
from wardround.protocol.labels import MAX_LABELS, NewLabel
from wardround.protocol.recipe import DrdnRecipe, Recipe

DEFAULT_BACKBONE = "timm/vit_base_patch16_224.augreg_in21k"
NO_BACKBONE = "none"
NO_BACKBONE_SHA256 = "0" * 64
MAX_PATCHES_PER_SIDE = 24
MIN_PATIENTS_PER_CLASS = 5
MAX_STUDY_FILE_BYTES = 1 << 20

InputName = Annotated[str, StringConstraints(to_lower=True, pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,31}$")]
_RESERVED_COLUMNS = {"label", "patient", "split", "mask"}


class Study(Frozen):
    name: Name
    kind: Literal["image", "volume"]
    modality: str | None = Field(default=None, pattern=r"^(photo|[A-Z]{2,8})$")
    inputs: tuple[InputName, ...] = Field(default=("path",), min_length=1, max_length=8)
    mask: bool = False
    may_mirror: bool = False
    window_hu: tuple[float, float] | None = None
    field_of_view_mm: float | None = Field(default=None, gt=0, le=2500)
    size_px: int = Field(default_factory=lambda study: 112 if study.get("kind") == "volume" else 224, ge=16, le=518)
    slices_per_plane: int = Field(default_factory=lambda study: 1 if study.get("mask") else 3, ge=1, le=16)
    backbone: str = Field(default=DEFAULT_BACKBONE, min_length=1, max_length=1024)
    method: Literal["dk-ddil", "drdn"] = "dk-ddil"
    seed: int = Field(default=0, ge=0, lt=2**32)
    recipe: Recipe = Recipe()
    drdn: DrdnRecipe | None = Field(default=None, description="Set exactly when the method is drdn")
    labels: tuple[NewLabel, ...] = Field(default=(), max_length=MAX_LABELS, description="The first labels")

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_method(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("method") == "drdn":
            return {"backbone": NO_BACKBONE, **fields, "drdn": fields.get("drdn") or {}}
        return fields

    @field_validator("kind", mode="before")
    @classmethod
    def _kind_in_any_case(cls, kind: Any) -> Any:
        return kind.strip().lower() if isinstance(kind, str) else kind

    @field_validator("modality", mode="before")
    @classmethod
    def _modality_as_dicom_writes_it(cls, modality: Any) -> Any:
        if not isinstance(modality, str):
            return modality
        code = modality.strip().upper()
        return {"PHOTO": "photo", "MRI": "MR", "PET": "PT"}.get(code, code)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(set(self.inputs) - _RESERVED_COLUMNS) != len(self.inputs):
            raise ValueError(f"inputs need distinct names other than {', '.join(sorted(_RESERVED_COLUMNS))}")
        if self.window_hu and self.window_hu[0] >= self.window_hu[1]:
            raise ValueError("window_hu is [lowest, highest] in Hounsfield units")
        if self.kind == "image" and (self.mask or self.field_of_view_mm):
            raise ValueError('mask and field_of_view_mm need kind = "volume"')
        keys = [key for label in self.labels for key in label.keys]
        if len(set(keys)) != len(keys):
            raise ValueError("two labels share a name or an alias")
        return self

    @model_validator(mode="after")
    def _fits_the_method(self) -> Self:
        if not self.drdn:
            if self.backbone == NO_BACKBONE:
                raise ValueError('only method = "drdn" learns without a backbone')
            return self
        if self.method != "drdn":
            raise ValueError('[drdn] needs method = "drdn"')
        if self.backbone != NO_BACKBONE:
            raise ValueError("DRDN learns from scratch, so leave backbone out")
        if self.recipe != Recipe(prior_weight=self.recipe.prior_weight):
            raise ValueError("DRDN reads only prior_weight from [recipe]; its other settings go under [drdn]")
        side, rest = divmod(self.size_px, self.drdn.patch_px)
        if rest or not 2 <= side <= MAX_PATCHES_PER_SIDE:
            raise ValueError(f"size_px must be a multiple of drdn.patch_px, from 2 to {MAX_PATCHES_PER_SIDE} times")
        return self

    @property
    def views(self) -> int:
        """How many 2D pictures stand for one input of a case."""
        return 3 * self.slices_per_plane if self.kind == "volume" else 1


def read_study(path: Path) -> Study:
    remedy = "Correct the file; docs/studies.md lists every setting."
    try:
        if path.stat().st_size > MAX_STUDY_FILE_BYTES:
            raise InputError("study_invalid", f"{path} is over 1 MiB, too large for a study file.", remedy)
        study = Study.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
        beside = path.parent / Path(study.backbone).expanduser()
        is_beside = not study.drdn and beside.is_dir()
        return study.model_copy(update={"backbone": str(beside.resolve())}) if is_beside else study
    except OSError as error:
        raise InputError("study_missing", f"Cannot open {path}: {error.strerror}.", "Check the path.") from None
    except ValidationError as error:
        raise InputError("study_invalid", f"{path} is no valid study: {describe(error.errors())}.", remedy) from None
    except (ValueError, RecursionError) as error:
        raise InputError("study_invalid", f"{path} is not TOML saved as UTF-8: {error}.", remedy) from None
