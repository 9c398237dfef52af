"""The published version's answers for a domain's own cases, from the embeddings that its rounds have kept."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from wardround.learning.familiarity import is_unfamiliar
from wardround.model.prototypes import Head
from wardround.model.version import read_manifest, read_model
from wardround.protocol.replies import Progress
from wardround_client.backbones import fetch_backbone
from wardround_client.dataset.domain import Domain
from wardround_client.state import Offered, SiteState
from wardround_client.work.worker import Worker


def published_answers(
    site: SiteState,
    offered: Offered,
    domain: Domain,
    splits: Sequence[str],
    model: Path,
    on_progress: Callable[[str, Progress], None],
) -> dict[int, dict[str, Any]]:
    """By a case's index, for those in the `splits`."""
    manifest = read_manifest(model)
    weights, prototypes, familiar = read_model(model, manifest)
    head, study = Head.from_message(prototypes), manifest.study
    report = partial(on_progress, offered.name)
    fetch_backbone(site, study, report)
    embeddings = Worker(site.root, site.find_folder).embeddings_of(study, offered.name, domain, report)
    embeddings.keep(weights)
    answers = {}
    for split in splits:
        sample = embeddings.tested(weights.digest, head, split)
        probabilities, columns = head.logits(sample.embeddings).softmax(dim=1).max(dim=1)
        unfamiliar = is_unfamiliar(sample.embeddings, familiar, sample.appearances)
        rows = embeddings.splits[split], head.label_ids[columns].tolist(), probabilities.tolist(), unfamiliar.tolist()
        for index, label, probability, is_strange in zip(*rows, strict=True):
            given = {} if is_strange else {"answer": study.labels[label].name, "probability": probability}
            answers[index] = {"version": manifest.version, "unfamiliar": is_strange, **given}
    if not site.is_offered(offered.study, offered.name):
        # It was withdrawn meanwhile, and this work has made new copies of its cases.
        site.delete_unused_copies()
    return answers
