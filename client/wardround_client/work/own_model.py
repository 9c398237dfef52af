"""A hospital's own model, as a folder like any version's. Nothing of it leaves the site."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from wardround.evaluation.confusion import confusion_matrix
from wardround.files import write_atomically
from wardround.learning.familiarity import familiar_regions
from wardround.learning.own_model import OwnClassifier, alone, exact_summary, own_classifier
from wardround.learning.statistics import Sample
from wardround.model.prototypes import Head
from wardround.model.version import MANIFEST_FILE, WEIGHTS_FILE, pack_weights, read_manifest, read_model
from wardround.protocol.domains import DomainRef
from wardround.protocol.results import MODEL_FORMAT, Contender, DomainResult, Manifest, OwnModel, Support, Trust
from wardround.protocol.tasks import Familiar, StudyState
from wardround_client.work.embeddings import Embeddings
from wardround_client.work.scores import answer

_NOT_SCORES = {"domain", "cases", "left_out", "mean_rank", "policy", "epsilon"}


@dataclass(frozen=True)
class Made:
    """`answers` has a table [labels, labels + 1] of the `test` cases, for the own model and those that it joins."""

    manifest: Manifest
    weights: bytes
    answers: dict[str, np.ndarray]

    def write(self, folder: Path) -> None:
        write_atomically(folder / WEIGHTS_FILE, self.weights)
        write_atomically(folder / MANIFEST_FILE, self.manifest.model_dump_json(indent=2).encode())


def own_model(embeddings: Embeddings, published: Path, domain: DomainRef) -> Made:
    """Joins the version in the folder `published` with the cases of `embeddings`, which are those of `domain`."""
    manifest, study = read_manifest(published), embeddings.study
    weights, prototypes, their_regions = read_model(published, manifest)
    theirs, labels, prior_weight = Head.from_message(prototypes), len(study.labels), study.settings.recipe.prior_weight
    embeddings.keep(weights)
    taught, held_out = (embeddings.sample(weights.digest, split) for split in ("train", "val"))
    everyone = taught.joined(held_out)
    own = own_classifier(theirs, taught, held_out, labels, prior_weight)
    parts = embeddings.shape(weights.digest).parts
    regions = _joined(their_regions, familiar_regions([exact_summary(everyone, labels)], parts))

    def table(adapter: str, head: Head, familiar: Familiar) -> np.ndarray:
        tested = embeddings.tested(adapter, head)
        return confusion_matrix(tested.labels.numpy(), answer(head, familiar, tested, labels).numpy(), labels)

    frozen = embeddings.frozen()
    by_itself = alone(embeddings.sample(frozen, "train", "val"), labels, prior_weight)
    answers = {
        "own": table(weights.digest, own.head, regions),
        "published": table(weights.digest, theirs, their_regions),
        "alone": table(frozen, by_itself, Familiar(centres=regions.centres[:0], radii=regions.radii[:0])),
    }
    packed = pack_weights(weights, own.head.to_message(), regions)
    result = DomainResult(
        domain=domain,
        cases=len(everyone.labels),
        left_out=embeddings.domain.left_out,
        mean_rank=None,
        confusion=answers["own"][:, :-1].tolist(),
        unfamiliar=answers["own"][:, -1].tolist(),
    )
    changes = {
        "format": MODEL_FORMAT,
        "study": study,
        "weights_sha256": hashlib.sha256(packed).hexdigest(),
        "domains": (*(_unscored(each) for each in manifest.domains if each.domain.id != domain.id), result),
        "trust": _trust(manifest, own, everyone, regions),
        "own": _described(study, domain, own.head, answers),
    }
    return Made(manifest.model_copy(update=changes), packed, answers)


def _joined(published: Familiar, own: Familiar) -> Familiar:
    """A version with no regions finds every case familiar, and so then must this one."""
    if not published.radii.size:
        return published
    return Familiar(
        centres=np.concatenate([published.centres, own.centres]), radii=np.concatenate([published.radii, own.radii])
    )


def _unscored(result: DomainResult) -> DomainResult:
    """Another domain's scores are those of the published version."""
    return DomainResult(confusion=None, **result.model_dump(include=_NOT_SCORES))


def _trust(published: Manifest, own: OwnClassifier, everyone: Sample, regions: Familiar) -> Trust:
    """The published support counts this site already if it has taught, so the larger of the two counts stands."""
    known = {each.label_id: each for each in published.trust.support}
    patients = torch.bincount(everyone.by_patient().labels, minlength=int(own.head.label_ids.max()) + 1).tolist()
    support = []
    for label in own.head.label_ids.tolist():
        theirs = known.get(label, Support(label_id=label, patients=0, sites=1))
        support.append(theirs.model_copy(update={"patients": max(theirs.patients, patients[label])}))
    return Trust(
        min_probability=own.min_probability,
        held_out_cases=own.judges,
        sharpness=own.sharpness,
        max_distance=max(regions.radii.tolist(), default=None),
        support=support,
    )


def _described(study: StudyState, domain: DomainRef, head: Head, answers: dict[str, np.ndarray]) -> OwnModel:
    titles = {"own": "This model", "published": "The published version", "alone": "This site alone"}
    tested = {name: table for name, table in answers.items() if table.any()}
    return OwnModel(
        domain=domain.id,
        lacking=[study.labels[label].name for label in head.label_ids[head.counts == 0].tolist()],
        test_cases=int(answers["own"].sum()),
        contenders=[Contender.of(titles[name], table) for name, table in tested.items()],
    )
