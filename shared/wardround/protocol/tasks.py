"""What the coordinator asks of a domain: one task for each step of a round."""

import hashlib
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, TypeAdapter

from wardround.protocol.base import Frozen, Sha256
from wardround.protocol.domains import DomainRef
from wardround.protocol.labels import Label, NewLabel
from wardround.protocol.replies import Projection, Summary
from wardround.protocol.study import Study
from wardround.protocol.versions import Versions
from wardround.protocol.whole_network import WholeNetwork
from wardround.protocol.wire import Array


class StudyState(Frozen):
    """A study as it stands. `labels` is the whole list, in order of id."""

    settings: Study
    labels: tuple[Label, ...]
    backbone_sha256: Sha256

    def as_declared(self) -> Study:
        """Its settings with all its labels so far, as a study file would have them."""
        labels = tuple(NewLabel(**label.model_dump(exclude={"id"})) for label in self.labels)
        return self.settings.model_copy(update={"labels": labels})


class Adapter(Frozen):
    """The merged update, as the product of `b` [depth, 4, width, rank] and `a` [depth, 2, rank, width].

    Q, K and V share the first of a block's two `a`, and the projection has the second.
    """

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


class Statistics(Frozen):
    """All that a classifier takes from one domain."""

    summary: Summary
    projection: Projection | None = None


class Classifier(Frozen):
    """`adapter` is the digest of weights that the round has sent. `sharpness` is the factor that calibration gave.

    A domain with no held-out patients judges by leaving its patients out in turn, and makes a classifier of the rest
    and of the `others`. If it `has_trained` the adapter, only the patients that it kept out of that training judge.
    """

    adapter: Sha256
    prototypes: Prototypes
    sharpness: PositiveFloat = 1
    others: tuple[Statistics, ...] | None = None
    has_trained: bool = False


class Familiar(Frozen):
    """An embedding is familiar within `radii` [regions] of one of the `centres` [regions, features].

    With `whitenings` [regions, features, features], each region is a domain's `Appearance`, and no embedding counts.
    """

    centres: Array
    radii: Array
    whitenings: Array | None = None


class Summarise(Frozen):
    """Later steps name `weights` by their digest. `centre` [features] is near the embeddings, if one is known."""

    step: Literal["summarise"] = "summarise"
    weights: Weights
    centre: Array | None = None


class Project(Frozen):
    """`basis` is [width, features], and about whitens a class. `centre` is [features]."""

    step: Literal["project"] = "project"
    basis: Array
    centre: Array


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


class Cover(Frozen):
    """Asks how often label sets of each size would hold the truth."""

    step: Literal["cover"] = "cover"
    classifier: Classifier


class Score(Frozen):
    step: Literal["score"] = "score"
    classifier: Classifier
    familiar: Familiar


class Rank(Frozen):
    """Asks what probability the held-out patients of each of these classes give their own class."""

    step: Literal["rank"] = "rank"
    weights: Weights
    classifier: Classifier
    label_ids: tuple[int, ...]


class Evaluate(Frozen):
    """Asks for the tallies of a finished version on the `test` rows.

    By label id, `thresholds` are its operating points, and `min_probabilities` admit a class to a label set.
    """

    step: Literal["evaluate"] = "evaluate"
    weights: Weights
    classifier: Classifier
    familiar: Familiar
    thresholds: dict[int, float]
    min_probabilities: dict[int, float]


Request = Annotated[
    Summarise | Project | Calibrate | TrainAdapter | TrainNetwork | Compare | Cover | Score | Rank | Evaluate,
    Field(discriminator="step"),
]


class Task(Frozen):
    versions: Versions = Versions()
    study: StudyState
    round: int
    domain: DomainRef
    request: Request


TASK = TypeAdapter(Task)
