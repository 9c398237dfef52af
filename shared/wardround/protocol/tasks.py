"""What the coordinator asks of a domain: one task for each step of a round."""

import hashlib
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from wardround.protocol.base import Frozen, Sha256
from wardround.protocol.domains import DomainRef
from wardround.protocol.labels import Label
from wardround.protocol.study import Study
from wardround.protocol.versions import Versions
from wardround.protocol.whole_network import WholeNetwork
from wardround.protocol.wire import Array


class StudyState(Frozen):
    """A study as it stands. `labels` is the whole list, in order of id."""

    settings: Study
    labels: tuple[Label, ...]
    backbone_sha256: Sha256


class Adapter(Frozen):
    """`a` is [depth, 2, rank, width], for the inputs of QKV and the projection; `b` is [depth, 4, width, rank]."""

    a: Array
    b: Array

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.a.tobytes() + self.b.tobytes()).hexdigest()


Weights = Adapter | WholeNetwork


class Prototypes(Frozen):
    """The classes that have a prototype. `wardround.model.prototypes.Head` gives the shapes."""

    label_ids: Array
    counts: Array
    centre: Array
    projection: Array
    prototypes: Array
    scale: Array
    log_prior: Array


class Classifier(Frozen):
    adapter: Sha256
    prototypes: Prototypes


class Embed(Frozen):
    """Embed the training cases under `weights`. Later steps name them, as `adapter`, by their digest."""

    step: Literal["embed"] = "embed"
    weights: Weights


class Solve(Frozen):
    """`targets` [labels, features] are the centred pooled means; `between` is a factor of the between-site scatter."""

    step: Literal["solve"] = "solve"
    adapter: Sha256
    targets: Array
    between: Array


class Project(Frozen):
    """`basis` is [features, width]."""

    step: Literal["project"] = "project"
    adapter: Sha256
    basis: Array


class Calibrate(Frozen):
    step: Literal["calibrate"] = "calibrate"
    classifier: Classifier


class TrainAdapter(Frozen):
    step: Literal["train"] = "train"
    classifier: Classifier


class TrainNetwork(Frozen):
    """DRDN's training. Without `weights` and their flat `decoder` it starts from nothing.

    `is_open` says that the last task began in this round. `replay` names the site's own earlier domains.
    """

    step: Literal["teach"] = "teach"
    weights: WholeNetwork | None = None
    decoder: Array | None = None
    is_open: bool = False
    replay: tuple[DomainRef, ...] = ()


class Compare(Frozen):
    step: Literal["compare"] = "compare"
    previous: Classifier
    classifier: Classifier


class CountHistograms(Frozen):
    """`class_means` is [classes, features], pooled over the domains."""

    step: Literal["gauge"] = "gauge"
    classifier: Classifier
    class_means: Array


class Score(Frozen):
    step: Literal["score"] = "score"
    classifier: Classifier


Request = Annotated[
    Embed | Solve | Project | Calibrate | TrainAdapter | TrainNetwork | Compare | CountHistograms | Score,
    Field(discriminator="step"),
]


class Task(Frozen):
    versions: Versions = Versions()
    study: StudyState
    round: int
    domain: DomainRef
    request: Request


TASK = TypeAdapter(Task)
