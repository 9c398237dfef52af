"""`wardround model flag`, `label-sets`, `evaluate` and `report`."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wardround.errors import InputError, RoundError
from wardround_cli.coordinator.connection import StudyName, connected
from wardround_cli.coordinator.round import Watch, follow, watch_round
from wardround_cli.terminal import AsJson, note, print_json, print_table, say

if TYPE_CHECKING:
    from wardround.evaluation.intervals import Estimate
    from wardround.protocol.counts import Rate
    from wardround.protocol.evaluations import EvaluationView, Figures, Validation
    from wardround.protocol.results import Manifest
    from wardround.rest.client import Client

Version = Annotated[int | None, typer.Argument(min=1, show_default="the published one")]


@connected
def flag(
    client: "Client",
    study: StudyName,
    label: Annotated[str, typer.Argument(help="The class that must not be missed.")],
    sensitivity: Annotated[
        str, typer.Option(metavar="PERCENT|off", help="The share of its cases to flag, from 50 to 99.9.")
    ],
    watch: Watch = True,
) -> None:
    """Set an operating point. A round fits its threshold on held-out patients, and publishes it as a new version."""
    _fit(client, study, client.start_thresholds(study, {label: _share(sensitivity)}).number, watch)


@connected
def label_sets(
    client: "Client",
    study: StudyName,
    by_class: Annotated[
        bool, typer.Option("--by-class/--overall", help="Hold the truth 90% of the time for each class, or on average.")
    ],
    watch: Watch = True,
) -> None:
    """Choose what label sets promise. A round fits them on held-out patients, and publishes a new version."""
    _fit(client, study, client.start_thresholds(study, sets_by_class=by_class).number, watch)


@connected
def evaluate(
    client: "Client",
    study: StudyName,
    version: Version = None,
    at: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SITE/DOMAIN",
            show_default="the version's domains, and those that have validated before",
            help="Ask only these. A domain that only validates is sent the model, so name it the first time.",
        ),
    ] = None,
    watch: Watch = True,
    as_json: AsJson = False,
) -> None:
    """Have the sites score a version on their test cases: AUCs, operating points, subgroups and external results."""
    number = client.version(study, version).version
    round_ = client.start_evaluation(study, number, at or ())
    note(f"Queued round {round_.number} of {study}, which evaluates version {number}.")
    for domain in () if at else client.domains(study):
        if domain.validates and domain.id not in round_.domains:
            note(f"{domain.id} offers to validate. To send it the model, repeat this with --at {domain.id}")
    if watch:
        round_ = watch_round(client, study, round_.number)
        if round_.error:
            raise RoundError(round_.error.code, round_.error.cause, round_.error.remedy)
        note(round_.note or "")
    if as_json:
        print_json(client.evaluation(study, number) if watch else round_)
    elif watch:
        print_evaluation(client.evaluation(study, number))
        say(f"For the whole report: wardround model report {study} {number}")


@connected
def report(
    client: "Client",
    study: StudyName,
    version: Version = None,
    to: Annotated[
        Path | None, typer.Option(metavar="FILE", show_default="STUDY-vVERSION-report.html", help="It is replaced.")
    ] = None,
) -> None:
    """Save a version's report: one web page that needs nothing else, and prints well."""
    number = client.version(study, version).version
    file = to or Path(f"{study}-v{number}-report.html")
    client.download_report(study, number, file)
    say(f"Saved the report on version {number} of {study} in {file}")
    if not client.evaluation(study, number).cohorts:
        say(f"It has no ROC curves, subgroups or external results yet. Run: wardround model evaluate {study} {number}")


def print_thresholds(version: "Manifest") -> None:
    for point in version.trust.operating_points:
        aim = f"{version.study.labels[point.label_id].name} at {100 * point.sensitivity:g}% sensitivity"
        patients = f"{point.patients} held-out patient(s)"
        if point.threshold is None:
            say(f"Operating point: {aim}. It has no threshold, and flags nothing: {patients} are too few.")
        else:
            say(f"Operating point: {aim}. Flagged from a probability of {100 * point.threshold:.3g}%, by {patients}.")
    if version.trust.class_thresholds is not None:
        always = [
            version.study.labels[each].name for each, least in version.trust.class_thresholds.items() if not least
        ]
        say("Label sets hold for each class." + f" Too few patients to rule out: {', '.join(always)}." * bool(always))


def print_evaluation(evaluation: "EvaluationView") -> None:
    for title, validation in ("Internal", evaluation.internal), ("External", evaluation.external):
        if validation:
            _print_validation(title, validation)
    if evaluation.gains:
        say("")
        rows = [
            [each.domain, each.cases, each.better, each.worse, _interval(each.gain, "+.1%")]
            for each in evaluation.gains
        ]
        print_table(["Against the site alone", "Cases", "Right only together", "Right only alone", "Gain"], rows)
    for text in evaluation.notes:
        say(text)


def _print_validation(title: str, validation: "Validation") -> None:
    named = [(each.name, each) for each in validation.domains]
    named += [(validation.pooled.name, validation.pooled)] * (len(named) > 1)
    named += [(f"{column}: {each.name}", each) for column, groups in validation.subgroups.items() for each in groups]
    say("")
    rows = [[name, each.cases, in_words(each.accuracy), _interval(each.auc, ".3f")] for name, each in named]
    print_table([f"{title} test", "Cases", "Accuracy (95% interval)", "Mean AUC"], rows)
    classes = [f"{each.label} {_interval(each.auc, '.3f')}" for each in validation.pooled.classes]
    say(f"AUC by class: {'; '.join(classes)}")
    for place, point in enumerate(validation.pooled.flags):
        say("")
        headings = [f"{point.label}, aiming at {100 * point.aim:g}%", "Sensitivity", "Specificity"]
        print_table(headings, _flag_rows(named, place))


def _flag_rows(named: Iterable[tuple[str, "Figures"]], place: int) -> list[list[str]]:
    return [
        [name, in_words(each.flags[place].sensitivity), in_words(each.flags[place].specificity)] for name, each in named
    ]


def in_words(rate: "Rate | None") -> str:
    return f"{'about ' if rate and rate.has_noise else ''}{_interval(rate, '.1%')}"


def _interval(estimate: "Estimate | None", form: str) -> str:
    return f"{estimate.value:{form}} ({estimate.low:{form}} to {estimate.high:{form}})" if estimate else "not given"


def _fit(client: "Client", study: str, number: int, watch: bool) -> None:
    say(f"Queued round {number} of {study}, which fits thresholds on the sites' held-out patients.")
    if watch:
        follow(client, study, number)
        print_thresholds(client.version(study, number))


def _share(percent: str) -> float | None:
    """0.95, 95 and 95% say the same, since no sensitivity is under 50%."""
    if percent.strip().lower() == "off":
        return None
    with suppress(ValueError):
        number = float(percent.strip().removesuffix("%").replace(",", "."))
        share = round(number / 100 if number > 1 else number, 6)
        if 0.5 <= share <= 0.999:
            return share
    cause = f'"{percent}" is no sensitivity.'
    raise InputError("sensitivity_invalid", cause, "Give a percentage from 50 to 99.9, or off.")
