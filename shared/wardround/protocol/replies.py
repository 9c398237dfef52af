"""All that a domain ever sends during a round: the fields of a contribution, progress, or a failure's code."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, TypeAdapter

from wardround.protocol.base import Frozen
from wardround.protocol.whole_network import WholeNetwork
from wardround.protocol.wire import Array

FailureCode = Literal[
    "site_offline",
    "site_stuck",
    "protocol_mismatch",
    "preprocessing_mismatch",
    "backbone_mismatch",
    "backbone_missing",
    "domain_not_offered",
    "domain_changed",
    "data_unusable",
    "message_invalid",
    "contribution_invalid",
    "not_approved",
    "refresh_declined",
    "budget_spent",
    "policy_refused",
    "disk_full",
    "site_error",
]


class Failure(Frozen):
    """Only a code, because an exception's text can name a file or a patient."""

    step: Literal["failure"] = "failure"
    code: FailureCode


class Progress(Frozen):
    step: Literal["progress"] = "progress"
    activity: Literal["reading", "embedding", "training"]
    done: NonNegativeInt
    total: NonNegativeInt


class Noise(Frozen):
    """The differential privacy of a release. `deviation` is that of each coordinate of a class's sum."""

    epsilon: PositiveFloat
    delta: PositiveFloat
    deviation: PositiveFloat


class Means(Frozen):
    """`counts` is [labels] and `means` is [labels, features]; both are zero for a class that the site lacks.

    With `noise` they come from the frozen backbone, and are all that the domain ever sends.
    """

    step: Literal["means"] = "means"
    counts: Array
    means: Array
    left_out: NonNegativeInt
    noise: Noise | None = None


class Directions(Frozen):
    """[labels, features], or None from a domain too small to send them."""

    step: Literal["directions"] = "directions"
    directions: Array | None


class Scatter(Frozen):
    """The within-class covariance in the basis, [width, width]. A small domain sends only its mean variance."""

    step: Literal["scatter"] = "scatter"
    scatter: Array | None
    mean_variance: NonNegativeFloat


class Losses(Frozen):
    """The held-out cases' summed cross-entropy at each scale of the fixed grid. No cases means it abstains."""

    step: Literal["losses"] = "losses"
    cases: NonNegativeInt
    sums: Array


class Factors(Frozen):
    """B: its rank `mask` [depth, 4, rank], U's columns [active, width] and V's rows [active, rank]."""

    step: Literal["factors"] = "factors"
    mask: Array
    u_columns: Array
    v_rows: Array


class TrainedNetwork(Frozen):
    """The whole network and its flat decoder, after a domain's training. Only a DRDN study has this reply."""

    step: Literal["network"] = "network"
    weights: WholeNetwork
    decoder: Array


class Comparison(Frozen):
    """Of the held-out `patients` in classes that the previous version knew, how many fare better and worse."""

    step: Literal["comparison"] = "comparison"
    patients: NonNegativeInt
    better: NonNegativeInt
    worse: NonNegativeInt
    taken_for_new: NonNegativeInt


class Histograms(Frozen):
    """Counts on fixed grids: of held-out cases by how unlikely their true class was held to be, and of training cases
    by their distance to the nearest class mean (in DRDN, of held-out cases). `patients` counts the training patients
    by label id.
    """

    step: Literal["histograms"] = "histograms"
    surprises: Array
    distances: Array
    patients: Array


class Scores(Frozen):
    """`confusion[true, predicted]` counts the `test` cases by label id.

    `right_alone` counts those that the domain's own prototypes get right on the frozen backbone; 0 in DRDN.
    """

    step: Literal["scores"] = "scores"
    confusion: Array
    right_alone: NonNegativeInt


Reply = Annotated[
    Means | Directions | Scatter | Losses | Factors | TrainedNetwork | Comparison | Histograms | Scores | Failure,
    Field(discriminator="step"),
]
REPLY: TypeAdapter[Reply] = TypeAdapter(Reply)
