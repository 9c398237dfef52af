"""The one release of a domain under differential privacy."""

import torch

from wardround.learning.privacy import private_means
from wardround.learning.statistics import Sample
from wardround.model.vit.pooling import embedding_parts
from wardround.protocol.replies import Means
from wardround.protocol.tasks import Weights
from wardround_client.work.embeddings import Embeddings, OnProgress


def draw(embeddings: Embeddings, sent: Weights, epsilon: float, min_patients: int, on_progress: OnProgress) -> Means:
    """Each call draws fresh noise, so the guard lets only the first result leave.

    The B that was `sent` is not used: it may have been trained on these very patients.
    """
    frozen = embeddings.keep_frozen(sent)
    train, val = (embeddings.sample(frozen, split, on_progress) for split in ("train", "val"))
    everyone = Sample(
        torch.cat([train.embeddings, val.embeddings]),
        torch.cat([train.labels, val.labels]),
        torch.cat([train.patients, val.patients]),
    )
    study = embeddings.study
    return private_means(everyone, len(study.labels), embedding_parts(study.settings), epsilon, min_patients)
