"""What a version's card shows of its evaluation: the figures, their plots, and the external domains' own results."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from markupsafe import Markup

from wardround.evaluation.calibration import Calibration
from wardround.evaluation.plots import calibration_plot, roc_plot
from wardround.evaluation.pooling import evaluation_of, score_counts
from wardround.protocol.counts import MIN_CASES
from wardround.protocol.evaluations import DomainEvaluation
from wardround.protocol.labels import Label
from wardround.protocol.results import Manifest
from wardround.protocol.tallies import MIDDLES, Tally
from wardround_server.console.figures import Results

# With more, nobody could tell their lines apart. The tables still have every domain.
_MAX_DOMAINS_IN_A_PLOT = 5
_INTERNAL, _EXTERNAL = "Internal", "External"


class Report:
    """`labels` are the study's today, since a domain that validates may have classes that came after the version."""

    def __init__(self, manifest: Manifest, evaluations: Sequence[DomainEvaluation], labels: Sequence[Label]) -> None:
        self.labels = labels
        self.figures = evaluation_of(manifest, evaluations)
        self.validators = [each.external for each in evaluations if each.external]
        self.external = Results(manifest, self.validators, labels) if self.validators else None
        validations = {_INTERNAL: self.figures.internal, _EXTERNAL: self.figures.external}
        self.validations = {name: each for name, each in validations.items() if each}
        self._classes = [manifest.study.labels[each.label_id] for each in manifest.trust.support]
        self._tallies = {
            _INTERNAL: {each.domain.id: each.sent.overall for each in evaluations if not each.external},
            _EXTERNAL: {each.domain.id: each.sent.overall for each in evaluations if each.external},
        }

    def roc_plots(self) -> Iterator[Markup]:
        for label in self._classes:
            curves = {name: score_counts(tallies, label.id) for name, tallies in self._lines()}
            drawn = {name: counts for name, counts in curves.items() if counts}
            if drawn:
                yield Markup(roc_plot(label.name, drawn, dict(self._marks(label))))

    def calibration_plots(self) -> Iterator[Markup]:
        for label in self._classes:
            curves = {
                name: score_counts(list(tallies.values()), label.id, by_patient=False)
                for name, tallies in self._tallies.items()
            }
            drawn = {
                name: _without_thin_bands(Calibration.of(counts, MIDDLES)) for name, counts in curves.items() if counts
            }
            drawn = {name: bands for name, bands in drawn.items() if len(bands.cases)}
            if drawn:
                yield Markup(calibration_plot(label.name, drawn))

    def _lines(self) -> Iterator[tuple[str, list[Tally]]]:
        for name, tallies in self._tallies.items():
            yield f"{name}, {next(iter(tallies)) if len(tallies) == 1 else 'pooled'}", list(tallies.values())
        for tallies in self._tallies.values():
            if 1 < len(tallies) <= _MAX_DOMAINS_IN_A_PLOT:
                yield from ((domain, [tally]) for domain, tally in tallies.items())

    def _marks(self, label: Label) -> Iterator[tuple[str, tuple[float, float]]]:
        for name, validation in self.validations.items():
            for flag in validation.pooled.flags:
                if flag.label == label.name and flag.sensitivity and flag.specificity:
                    point = flag.sensitivity.value, flag.specificity.value
                    yield f"{name}: sensitivity {point[0]:.0%}, specificity {point[1]:.0%}", point


def _without_thin_bands(bands: Calibration) -> Calibration:
    shown = bands.cases.round() >= MIN_CASES
    return replace(bands, cases=bands.cases[shown], predicted=bands.predicted[shown], observed=bands.observed[shown])
