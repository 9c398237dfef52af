"""Predictions from one model version: one pass through the encoder, however many sites taught it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from wardround.imaging.heat_map import heat_views
from wardround.imaging.prepare import PreparedCase, prepare_case
from wardround.imaging.series_rules import SeriesRule
from wardround.learning.familiarity import is_unfamiliar
from wardround.model.batching import MODEL_THREAD, Batcher
from wardround.model.drdn.appearance import describe
from wardround.model.embedder import Embedder, open_embedder
from wardround.model.prototypes import Head
from wardround.model.version import read_manifest, read_model
from wardround.model.vit.backbone import require_backbone, use_copy
from wardround.protocol.methods import method_of
from wardround.protocol.results import ClassScore, Flag, HeatView, OperatingPoint, Prediction
from wardround.protocol.study import BACKBONE_FOLDER
from wardround.protocol.tasks import Familiar
from wardround.protocol.versions import Versions

_UNFAMILIAR = "unfamiliar image: it is unlike those that the study learnt from, so its probabilities mean nothing."
_CANNOT_TELL = "This model version cannot tell when an image is unlike those that it learnt from."
_SELDOM_TELLS = "This model learnt from scratch, and misses many images that are unlike those that it learnt from."
_NOT_LEARNT = "This version has not learnt {}. It gives such a case another label."
_UNCALIBRATED = "No site could judge this version, so the probabilities are not calibrated, and no class is ruled out."


@dataclass(frozen=True)
class _Judgement:
    probabilities: list[float]
    cosines: list[float]
    unfamiliar: bool


class Predictor:
    def __init__(self, folder: Path) -> None:
        self.manifest = read_manifest(folder)
        # A model outlives the protocol that made it, but not the preprocessing that it was taught on.
        Versions(preprocessing=self.manifest.versions.preprocessing).require_same("The model")
        study = self.manifest.study
        weights, prototypes, familiar = read_model(folder, self.manifest)
        use_copy(folder / BACKBONE_FOLDER, study.backbone_sha256)
        # A download must not hold up the thread that other models share.
        require_backbone(study.settings.backbone, study.backbone_sha256)
        self._network = MODEL_THREAD.submit(open_embedder, study.settings, study.backbone_sha256, weights).result()
        self._head = MODEL_THREAD.submit(Head.from_message, prototypes).result()
        # Format 1 knew no appearances, and a network from scratch embeds strange images among its own.
        self._seldom_tells = not method_of(study.settings).has_backbone and familiar.whitenings is None
        judge = partial(_judge, self._network, self._head, familiar)
        self._judge = Batcher(judge, self._network.cases_per_batch(study.settings))

    def warm_up(self) -> None:
        """Does now what would make the first prediction seconds slower."""
        settings = self.manifest.study.settings
        shape = len(settings.inputs), settings.views, 3, settings.size_px, settings.size_px
        self._judge(torch.from_numpy(np.zeros(shape, np.uint8)))

    def predict(
        self,
        sources: Mapping[str, Path],
        mask: Path | None = None,
        heat_map: bool = False,
        series: Mapping[str, SeriesRule] | None = None,
    ) -> Prediction:
        """`sources` has a file, folder or zip for each input of the study. Any number of threads may call this."""
        return self.predict_prepared(prepare_case(self.manifest.study.settings, sources, mask, series), heat_map)

    def predict_prepared(self, case: PreparedCase, heat_map: bool = False) -> Prediction:
        study, trust = self.manifest.study, self.manifest.trust
        judgement = self._judge(torch.from_numpy(case.pixels))
        classes = self._scores(judgement)
        unfamiliar = judgement.unfamiliar
        not_learnt = self.manifest.not_learnt
        least = {study.labels[label].name: probability for label, probability in trust.min_probabilities.items()}
        possible = [classes[0], *(each for each in classes[1:] if each.probability >= least[each.label])]
        warnings = {
            _UNFAMILIAR: unfamiliar,
            _CANNOT_TELL: not trust.max_distance,
            _SELDOM_TELLS: bool(trust.max_distance and self._seldom_tells and not unfamiliar),
            _UNCALIBRATED: not trust.held_out_cases,
            _NOT_LEARNT.format(", ".join(not_learnt)): bool(not_learnt),
        }
        return Prediction(
            label=None if unfamiliar else classes[0].label,
            unfamiliar=unfamiliar,
            label_set=() if unfamiliar else tuple(each.label for each in possible),
            classes=classes,
            study=study.settings.name,
            model_version=self.manifest.version,
            flags=tuple(self._flag(point, classes, unfamiliar) for point in trust.operating_points),
            not_learnt=not_learnt,
            warnings=tuple(text for text, holds in warnings.items() if holds),
            notes=case.notes,
            heat_map=self._heat_map(case, judgement) if heat_map else None,
        )

    def _scores(self, judgement: _Judgement) -> tuple[ClassScore, ...]:
        scores = (
            ClassScore(
                label=self.manifest.study.labels[support.label_id].name,
                probability=probability,
                similarity=cosine,
                patients=support.patients,
                sites=support.sites,
            )
            for support, probability, cosine in zip(
                self.manifest.trust.support, judgement.probabilities, judgement.cosines, strict=True
            )
        )
        return tuple(sorted(scores, key=lambda score: -score.probability))

    def _flag(self, point: OperatingPoint, classes: tuple[ClassScore, ...], unfamiliar: bool) -> Flag:
        label, threshold = self.manifest.study.labels[point.label_id].name, point.threshold
        flagged = None
        if threshold is not None and not unfamiliar:
            flagged = any(each.label == label and each.probability >= threshold for each in classes)
        return Flag(label=label, flagged=flagged, threshold=threshold, sensitivity=point.sensitivity)

    def _heat_map(self, case: PreparedCase, judgement: _Judgement) -> tuple[HeatView, ...]:
        column = int(np.argmax(judgement.probabilities))
        pixels = torch.from_numpy(case.pixels)
        evidence = MODEL_THREAD.submit(self._network.evidence, self._head, pixels, column).result()
        return heat_views(self.manifest.study.settings, case, evidence.numpy())


def _judge(network: Embedder, head: Head, familiar: Familiar, pixels: Tensor) -> list[_Judgement]:
    embeddings = network.embed(pixels)
    for row in network.close_calls(head, embeddings):
        embeddings[row] = network.embed_exactly(pixels[row][None])[0]
    # One by one, since a product's rounding depends on how many rows it has.
    return [
        _Judgement(
            head.logits(each)[0].softmax(dim=0).tolist(),
            head.cosines(each)[0].tolist(),
            bool(is_unfamiliar(each, familiar, None if familiar.whitenings is None else describe(case))),
        )
        for each, case in zip(embeddings.split(1), pixels.split(1), strict=True)
    ]
