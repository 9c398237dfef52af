"""Predictions from one model version: one pass through the encoder, however many sites taught it."""

import os
import threading
from collections.abc import Mapping
from pathlib import Path

import torch

from wardround.imaging.prepare import prepare_case
from wardround.model.adapter import fold
from wardround.model.backbone import load_backbone
from wardround.model.embedding import embed
from wardround.model.prototypes import Head
from wardround.model.version import read_manifest, read_weights
from wardround.protocol.results import ClassScore, Prediction
from wardround.protocol.versions import Versions

# A small file can decode to gigabytes, so only as many are read at once as there are cores to do it.
_READING = threading.Semaphore(os.cpu_count() or 1)


class Predictor:
    def __init__(self, folder: Path) -> None:
        self.manifest = read_manifest(folder)
        # A model outlives the protocol that made it, but not the preprocessing that it was taught on.
        Versions(preprocessing=self.manifest.versions.preprocessing).require_same("The model")
        study = self.manifest.study
        adapter, prototypes = read_weights(folder, self.manifest)
        backbone = load_backbone(study.settings.backbone, study.backbone_sha256)
        self._encoder = fold(backbone, torch.tensor(adapter.a), torch.tensor(adapter.b))
        self._head = Head.from_message(prototypes)

    def predict(self, sources: Mapping[str, Path], mask: Path | None = None) -> Prediction:
        """`sources` has a file, folder or zip for each input of the study."""
        study = self.manifest.study
        with _READING:
            case = prepare_case(study.settings, sources, mask)
        embedding = embed(self._encoder, torch.tensor(case.pixels[None]))
        probabilities, cosines = (
            self._head.logits(embedding)[0].softmax(dim=0),
            self._head.cosines(embedding)[0],
        )
        classes = tuple(
            ClassScore(
                label=study.labels[self._head.label_ids[column]].name,
                probability=float(probabilities[column]),
                similarity=float(cosines[column]),
            )
            for column in probabilities.argsort(descending=True, stable=True)
        )
        return Prediction(
            label=classes[0].label,
            classes=classes,
            study=study.settings.name,
            model_version=self.manifest.version,
            notes=case.notes,
        )
