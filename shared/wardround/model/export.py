"""A model version as one ONNX file, from prepared pixels to probabilities, with a description beside it."""

import hashlib
import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from wardround.files import new_folder
from wardround.imaging.prepare import preprocessing_settings
from wardround.learning.familiarity import is_unfamiliar
from wardround.model.embedder import open_embedder
from wardround.model.prototypes import Head
from wardround.model.version import read_manifest, read_model
from wardround.model.vit.backbone import use_copy
from wardround.protocol.results import Manifest
from wardround.protocol.study import BACKBONE_FOLDER, Study
from wardround.protocol.versions import Versions

ONNX_FILE = "model.onnx"
DESCRIPTION_FILE = "model.json"
DESCRIPTION_FORMAT = 1
_OPSET = 20
_PICTURE_STEPS = (
    "Turn the picture as its EXIF orientation says, convert it to 8-bit RGB, and resize all of it to {0} x {0} with "
    "Pillow's bicubic filter. Do not crop or normalise it. "
)
_ANY_STEPS = "For any file that wardround reads, wardround.load(FOLDER).prepare(PATH) gives one case's pixels."
_RESEARCH = "Research software, and no medical device."
_CANNOT_TELL = "This file cannot tell when an image is unlike those that the study learnt from."
_UNCALIBRATED = "No site could judge this version, so its probabilities are not calibrated."


def export_onnx(model: Path, folder: Path) -> None:
    """Saves the version in `model` in the new `folder`, whole or not at all."""
    manifest = read_manifest(model)
    Versions(preprocessing=manifest.versions.preprocessing).require_same("The model")
    with new_folder(folder) as partial:
        classifier = Classifier(model, manifest)
        _save_graph(classifier, partial / ONNX_FILE)
        with (partial / ONNX_FILE).open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        description = _describe(manifest, sha256, classifier.tells_unfamiliar)
        (partial / DESCRIPTION_FILE).write_text(json.dumps(description, indent=2, ensure_ascii=False), "utf-8")


class Classifier(nn.Module):
    """A whole version in plain floats: the very modules that train, so that the file cannot differ from them."""

    def __init__(self, model: Path, manifest: Manifest) -> None:
        super().__init__()
        weights, prototypes, self._familiar = read_model(model, manifest)
        self.case_shape = _case_shape(manifest.study.settings)
        use_copy(model / BACKBONE_FOLDER, manifest.study.backbone_sha256)
        self._embedder = open_embedder(manifest.study.settings, manifest.study.backbone_sha256, weights)
        self._head = Head.from_message(prototypes)
        # Regions of appearance need operators that ONNX lacks.
        self.tells_unfamiliar = bool(self._familiar.radii.size) and self._familiar.whitenings is None

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """[cases, inputs, views, 3, size, size] to the probabilities [cases, classes], and any unfamiliar [cases]."""
        embeddings = self._embedder.embed_plainly(pixels)
        probabilities = self._head.logits(embeddings).softmax(dim=1)
        if not self.tells_unfamiliar:
            return (probabilities,)
        return probabilities, is_unfamiliar(embeddings, self._familiar)


def _case_shape(study: Study) -> tuple[int, ...]:
    return len(study.inputs), study.views, 3, study.size_px, study.size_px


def _save_graph(classifier: Classifier, path: Path) -> None:
    # The exporter's remarks are about torch, and none is the user's to act on.
    for name in ("torch.onnx", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            classifier.eval(),
            (torch.zeros(2, *classifier.case_shape, dtype=torch.uint8),),
            input_names=["pixels"],
            output_names=["probabilities", "unfamiliar"] if classifier.tells_unfamiliar else ["probabilities"],
            dynamic_shapes=({0: "cases"},),
            opset_version=_OPSET,
            verbose=False,
        )
    assert program is not None
    # These hold stack traces, with this machine's paths.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    program.save(path)


def _describe(manifest: Manifest, sha256: str, tells_unfamiliar: bool) -> dict[str, Any]:
    study, trust = manifest.study.settings, manifest.trust
    labels = [manifest.study.labels[support.label_id] for support in trust.support]
    thresholds = {point.label_id: point.threshold for point in trust.operating_points}
    notices = [_RESEARCH, *(manifest.own.warnings if manifest.own else [])]
    if not tells_unfamiliar:
        notices.append(_CANNOT_TELL)
    if not trust.held_out_cases:
        notices.append(_UNCALIBRATED)
    return {
        "format": DESCRIPTION_FORMAT,
        "study": study.name,
        "model_version": manifest.version,
        "onnx_sha256": sha256,
        "labels": [
            {
                "name": label.name,
                "code": label.code,
                "min_probability": trust.min_probabilities[label.id],
                "flag_from": thresholds.get(label.id),
            }
            for label in labels
        ],
        "not_learnt": manifest.not_learnt,
        "pixels": {
            "type": "uint8",
            "axes": ["cases", "inputs", "views", "RGB", "rows", "columns"],
            "shape": [None, *_case_shape(study)],
        },
        "preprocessing": {
            "version": manifest.versions.preprocessing,
            "steps": (_PICTURE_STEPS.format(study.size_px) if study.kind == "image" else "") + _ANY_STEPS,
            **preprocessing_settings(study),
        },
        "warnings": notices,
    }
