"""A model version on disk: `manifest.json` and `model.safetensors`."""

import hashlib
import json
from pathlib import Path

import numpy as np
import safetensors.numpy

from wardround.errors import InputError
from wardround.protocol.results import MODEL_FORMAT, Manifest
from wardround.protocol.tasks import Adapter, Prototypes, Weights
from wardround.protocol.versions import require_format
from wardround.protocol.whole_network import WholeNetwork

MANIFEST_FILE = "manifest.json"
WEIGHTS_FILE = "model.safetensors"


def pack_weights(weights: Weights, prototypes: Prototypes, class_means: np.ndarray) -> bytes:
    arrays = (*weights, *prototypes, ("class_means", class_means))
    return safetensors.numpy.save({name: array.copy() for name, array in arrays})


def read_manifest(folder: Path) -> Manifest:
    try:
        stored = json.loads((folder / MANIFEST_FILE).read_bytes())
        require_format(f"The model in {folder}", stored["format"], MODEL_FORMAT)
        return Manifest.model_validate(stored)
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise _unusable(folder, MANIFEST_FILE) from error


def read_weights(folder: Path, manifest: Manifest) -> tuple[Weights, Prototypes]:
    return read_model(folder, manifest)[:2]


def read_model(folder: Path, manifest: Manifest) -> tuple[Weights, Prototypes, np.ndarray]:
    """With the class means [classes, features], pooled over the domains."""
    try:
        content = (folder / WEIGHTS_FILE).read_bytes()
    except OSError as error:
        raise _unusable(folder, WEIGHTS_FILE) from error
    if hashlib.sha256(content).hexdigest() != manifest.weights_sha256:
        raise _unusable(folder, WEIGHTS_FILE)
    arrays, kind = safetensors.numpy.load(content), WholeNetwork if manifest.study.settings.drdn else Adapter
    weights = kind(**{name: arrays[name] for name in kind.model_fields})
    return weights, Prototypes(**{name: arrays[name] for name in Prototypes.model_fields}), arrays["class_means"]


def _unusable(folder: Path, file: str) -> InputError:
    return InputError(
        "model_unusable",
        f"{folder} is not a whole model version: its {file} is missing or damaged.",
        "Check the path, or fetch the version again with `wardround model download`.",
    )
