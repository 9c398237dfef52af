"""What a round and a prediction report to users."""

from typing import Literal

from wardround.protocol.base import Frozen
from wardround.protocol.domains import DomainRef
from wardround.protocol.replies import Comparison, FailureCode
from wardround.protocol.tasks import StudyState
from wardround.protocol.versions import Versions

MODEL_FORMAT = 1


class DomainResult(Frozen):
    """`confusion[true][predicted]` counts `test` cases by label id.

    It is None if `absent` says why, and for a domain with an `epsilon` of differential privacy.
    """

    domain: DomainRef
    cases: int
    left_out: int
    mean_rank: float | None
    confusion: tuple[tuple[int, ...], ...] | None
    absent: FailureCode | None = None
    epsilon: float | None = None


class Verdict(Frozen):
    """The gate's decision. A version that is not `accepted` is kept but not published."""

    accepted: bool
    candidate: Literal["merged", "statistics"]
    reason: str
    comparison: Comparison | None = None


class Manifest(Frozen):
    """`manifest.json` of a model version. A version has the number of the round that made it."""

    format: int = MODEL_FORMAT
    versions: Versions = Versions()
    version: int
    parent: int | None
    study: StudyState
    weights_sha256: str
    domains: tuple[DomainResult, ...]
    verdict: Verdict


class ClassScore(Frozen):
    label: str
    probability: float
    similarity: float


class Prediction(Frozen):
    """`classes` has the likeliest first. `notes` says what the reader left out or changed."""

    label: str
    classes: tuple[ClassScore, ...]
    study: str
    model_version: int
    notes: tuple[str, ...] = ()
