"""`wardround simulate`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wardround_cli.terminal import AsJson, Level, PolicyOption, note, print_json, say

if TYPE_CHECKING:
    from wardround.protocol.replies import Progress
    from wardround.protocol.results import Manifest
    from wardround_cli.bars import Bars
    from wardround_cli.simulation.federation import Simulation, Version
    from wardround_cli.simulation.trials import Trial

_SHOWN_PROBLEMS = 5


def simulate(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="One subfolder per site, in order of arrival.")],
    study: Annotated[
        list[Path] | None, typer.Option(show_default="study.toml in DIR", help="A study file. Give several to compare.")
    ] = None,
    folds: Annotated[
        int | None, typer.Option(min=2, max=20, help="Cross-validate: test every patient in one of so many runs.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, max=100, help="Deal the folds and draw the noise so often.")] = 1,
    seed: Annotated[int | None, typer.Option(min=0, max=2**32 - 1, help="Replaces the study's seed.")] = None,
    one_site: Annotated[bool, typer.Option("--one-site", help="The subfolders are domains of one site.")] = False,
    policy: PolicyOption = Level.standard,
    state: Annotated[Path, typer.Option(help="Keeps models and caches, so that a run resumes.")] = Path(
        "~/.cache/wardround/simulations"
    ),
    as_json: AsJson = False,
) -> None:
    """Run a study's rounds in one process, with no network. Or cross-validate it, or compare study files."""
    from wardround_cli.simulation.data_folder import read_data_folder

    if repeats > 1 and not folds:
        raise typer.BadParameter("It goes with --folds.", param_hint="--repeats")
    files: list[Path | None] = [*study] if study else [None]
    studies = {str(file or ""): read_data_folder(folder, file).with_seed(seed) for file in files}
    for data in studies.values():
        if data.defaults_note:
            note(data.defaults_note)

    from wardround_cli.bars import Bars
    from wardround_cli.simulation.federation import Simulation
    from wardround_cli.simulation.report import print_trials
    from wardround_client.consent.policy import Policy

    state = state.expanduser().absolute()
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    with Bars("Reading") as bars:

        def report(name: str, now: "Progress") -> None:
            bars.advance_domain(name, now.activity, now.done, now.total)

        simulations = {
            file or data.study.name: Simulation(data, state, Policy(level=policy.value), one_site, report)
            for file, data in studies.items()
        }
        first = next(iter(simulations.values()))
        _note_problems(first)
        _note_forecast(first)
        if folds or len(simulations) > 1:
            trials = {title: _trial(title, each, folds, repeats, bars) for title, each in simulations.items()}
            bars.stop()
            print_trials(trials, policy.value, folds, repeats, as_json)
        else:
            _run(first, bars, as_json)


def _trial(title: str, simulation: "Simulation", folds: int | None, repeats: int, bars: "Bars") -> "Trial":
    from wardround_cli.simulation.trials import Trial

    bars.retitle(title)
    if not folds:
        return Trial.on_test_rows(simulation)
    runs = folds * repeats
    return Trial.in_folds(simulation, folds, repeats, lambda done: bars.advance_domain("folds", "running", done, runs))


def _run(simulation: "Simulation", bars: "Bars", as_json: bool) -> None:
    from wardround_cli.simulation.report import print_results

    versions = []
    bars.retitle("Round 1")
    for version in simulation.run():
        versions.append(version)
        bars.retitle(f"Round {len(versions) + 1}" if len(versions) < len(simulation.arrivals) else "Scoring")
    published = [version for version in versions if version.manifest.verdict.accepted][-1]
    manifests = [simulation.with_exact_scores(version) for version in versions]
    summary = _summary(simulation, manifests, published) if as_json else None
    bars.stop()
    if summary:
        print_json(summary)
    else:
        print_results(manifests)
        say(f"The model is in {published.folder}")


def _note_problems(simulation: "Simulation") -> None:
    for arrival in simulation.arrivals:
        if arrival.domain.left_out:
            note(f"{arrival.ref.name}: {arrival.domain.left_out} left out; `wardround site check` lists all.")
            for problem in arrival.domain.problems[:_SHOWN_PROBLEMS]:
                note(f"  {problem.cause} {problem.remedy}")


def _note_forecast(simulation: "Simulation") -> None:
    from wardround_client.consent.trade import forecast
    from wardround_client.work.holdout import patients_by_class, split_cases

    study = simulation.arrivals[-1].study
    names, folders = [label.name for label in study.labels], [each.domain.cases for each in simulation.arrivals]
    domains = [patients_by_class(cases, split_cases(cases)["train"], names) for cases in folders]
    text = forecast(domains, simulation.policy.level, study.settings.measurements)
    if text and simulation.policy.protects(study.settings):
        note(text)


def _summary(simulation: "Simulation", manifests: "list[Manifest]", published: "Version") -> dict[str, Any]:
    from wardround_cli.simulation.report import figures, figures_of

    rounds = [
        {
            "round": manifest.version,
            **figures(manifest.domains),
            "verdict": manifest.verdict.model_dump(),
            "domains": {
                result.domain.name: {**figures([result]), **result.model_dump(exclude={"domain", "absent"})}
                for result in manifest.domains
            },
        }
        for manifest in manifests
    ]
    return {
        **figures_of(simulation.answers(published, simulation.arrivals).values()),
        "policy": simulation.policy.level,
        "labels": [label.name for label in simulation.arrivals[-1].study.labels],
        "model": str(published.folder),
        "rounds": rounds,
    }
