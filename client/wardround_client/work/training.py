"""A domain's training of its B."""

import hashlib
from functools import partial

import torch

from wardround.learning.statistics import folds_of
from wardround.learning.training import Inheritance, Training, TrainingSet
from wardround.model.prototypes import Head
from wardround.model.vit.adapter import active_factors, max_update_norms
from wardround.protocol import wire
from wardround.protocol.replies import FOLDS, Factors, Reply
from wardround.protocol.tasks import Classifier, TrainAdapter
from wardround_client.work import checkpoints
from wardround_client.work.embeddings import Embeddings


def train_adapter(request: TrainAdapter, embeddings: Embeddings) -> Reply:
    key = hashlib.sha256(wire.encode(request) + wire.encode(embeddings.study.settings)).hexdigest()
    path = embeddings.folder(request.classifier.adapter) / f"factors-{key}"
    begin = partial(begin_training, request.classifier, embeddings)
    return checkpoints.train_once(path, begin, partial(_factors, embeddings), embeddings.on_progress)


def begin_training(classifier: Classifier, embeddings: Embeddings) -> Training:
    """A domain with no held-out patients keeps its first fold out, so that those can judge the result."""
    sample = embeddings.sample(classifier.adapter, "train")
    used = (folds_of(sample, FOLDS) > 0) | bool(embeddings.splits["val"])
    indices = torch.tensor(embeddings.splits["train"])[used].tolist()
    settings = embeddings.study.settings
    cases = TrainingSet(partial(embeddings.read, indices), sample.labels[used], settings, sample.embeddings[used])
    a, b = (torch.tensor(array).float() for _, array in embeddings.weights(classifier.adapter))
    inherited = Inheritance(a, b, Head.from_message(classifier.prototypes))
    return Training(embeddings.backbone, inherited, cases, settings.recipe, embeddings.seed)


def _factors(embeddings: Embeddings, training: Training) -> Factors:
    mask, u_columns, v_rows = active_factors(training.adapter.cpu(), max_update_norms(embeddings.backbone))
    return Factors(mask=mask.numpy(), u_columns=u_columns.numpy(), v_rows=v_rows.numpy())
