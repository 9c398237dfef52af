"""A model version on disk: `manifest.json` and `model.safetensors`."""

import hashlib
import json
from pathlib import Path
from typing import TypeVar

import numpy as np
import safetensors.numpy

from wardround.errors import InputError
from wardround.protocol.base import Frozen
from wardround.protocol.methods import method_of
from wardround.protocol.results import MODEL_FORMAT, Manifest
from wardround.protocol.tasks import Familiar, Prototypes, Weights
from wardround.protocol.versions import require_format

MANIFEST_FILE = "manifest.json"
WEIGHTS_FILE = "model.safetensors"

T = TypeVar("T", bound=Frozen)


def pack_weights(weights: Weights, prototypes: Prototypes, familiar: Familiar) -> bytes:
    arrays = (*weights, *prototypes, *familiar)
    return safetensors.numpy.save({name: array.copy() for name, array in arrays if array is not None})


def read_manifest(folder: Path) -> Manifest:
    try:
        stored = json.loads((folder / MANIFEST_FILE).read_bytes())
        require_format(f"The model in {folder}", stored["format"], MODEL_FORMAT)
        return Manifest.model_validate(stored)
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise _unusable(folder, MANIFEST_FILE) from error


def read_weights(folder: Path, manifest: Manifest) -> tuple[Weights, Prototypes]:
    return read_model(folder, manifest)[:2]


def read_model(folder: Path, manifest: Manifest) -> tuple[Weights, Prototypes, Familiar]:
    try:
        content = (folder / WEIGHTS_FILE).read_bytes()
    except OSError as error:
        raise _unusable(folder, WEIGHTS_FILE) from error
    if hashlib.sha256(content).hexdigest() != manifest.weights_sha256:
        raise _unusable(folder, WEIGHTS_FILE)
    arrays = safetensors.numpy.load(content)
    if manifest.format == 1:
        arrays |= _regions_of_format_1(arrays["class_means"], manifest.trust.max_distance)
    weights = method_of(manifest.study.settings).weights
    return _from_arrays(weights, arrays), _from_arrays(Prototypes, arrays), _from_arrays(Familiar, arrays)


def _from_arrays(kind: type[T], arrays: dict[str, np.ndarray]) -> T:
    return kind(**{name: arrays[name] for name in kind.model_fields if name in arrays})


def _regions_of_format_1(class_means: np.ndarray, max_distance: float | None) -> dict[str, np.ndarray]:
    """That format had one radius around every class mean."""
    centres = class_means if max_distance else class_means[:0]
    return {"centres": centres, "radii": np.full(len(centres), max_distance or 0.0)}


def _unusable(folder: Path, file: str) -> InputError:
    return InputError(
        "model_unusable",
        f"{folder} is not a whole model version: its {file} is missing or damaged.",
        "Check the path, or fetch the version again with `wardround model download`.",
    )
