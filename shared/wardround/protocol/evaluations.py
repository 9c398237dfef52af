"""A version's evaluation: what the coordinator keeps of each domain, and the figures that it makes of them."""

from pydantic import Field

from wardround.evaluation.intervals import Estimate
from wardround.protocol.base import Frozen
from wardround.protocol.counts import Rate
from wardround.protocol.domains import DomainRef
from wardround.protocol.replies import Evaluation
from wardround.protocol.results import DomainResult
from wardround.protocol.tallies import Cohort


class DomainEvaluation(Frozen):
    """What a domain sent in an evaluation `round`. One that only validates has its scores in `external`."""

    domain: DomainRef
    round: int
    sent: Evaluation
    external: DomainResult | None = None


class Evaluated(Frozen):
    """How an evaluation round ended. `absences` says why each other domain did not answer."""

    domains: tuple[DomainEvaluation, ...]
    absences: tuple[str, ...]


class ClassFigures(Frozen):
    """How well a class's probability tells its cases from all others."""

    label: str
    positives: int
    negatives: int
    auc: Estimate | None = Field(description="Null for too few cases")
    is_smoothed: bool = Field(description="Protected sites sent a few noisy sums in place of exact bins")
    roc: tuple[tuple[float, float], ...] = Field(description="Points of 1 - specificity and sensitivity")


class FlagFigures(Frozen):
    """An operating point's results. An unfamiliar case counts as wrong."""

    label: str
    aim: float = Field(description="The sensitivity that the threshold was fitted for, on held-out patients")
    threshold: float
    sensitivity: Rate | None
    specificity: Rate | None
    positive_predictive_value: Rate | None
    negative_predictive_value: Rate | None


class Figures(Frozen):
    """Of some test cases: a domain's, a subgroup's, or all. A figure is null for too few cases, or if none was sent."""

    name: str
    cases: int
    accuracy: Rate | None
    auc: Estimate | None = Field(description="The mean over the classes that have one")
    classes: tuple[ClassFigures, ...]
    flags: tuple[FlagFigures, ...]


class Validation(Frozen):
    pooled: Figures
    domains: tuple[Figures, ...]
    subgroups: dict[str, tuple[Figures, ...]] = Field(description="By column, over the domains that sent them")
    coverage: Rate | None = Field(description="How often the label set holds the truth")
    coverage_by_class: dict[str, Rate | None]


class GainFigures(Frozen):
    """The version against a domain alone, on the same cases, both choosing among the domain's own classes."""

    domain: str
    cases: int
    better: int = Field(description="Cases that only the version gets right")
    worse: int = Field(description="Cases that only the domain alone gets right")
    gain: Estimate | None = Field(description="In accuracy, with a paired interval")
    has_noise: bool
    beyond: int = Field(description="Further test cases, of classes that the domain could not have learnt alone")
    has_own_adapter: bool = Field(description="Alone, it trained an adapter that helped")


class EvaluationView(Frozen):
    study: str
    version: int
    internal: Validation | None = Field(description="On the `test` rows of the domains that taught the version")
    external: Validation | None = Field(description="At the domains that only validate")
    gains: tuple[GainFigures, ...]
    cohorts: dict[str, Cohort] = Field(description="By domain")
    notes: tuple[str, ...] = Field(description="What a reader of these figures must know")
