"""`wardround simulate`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wardround_cli.terminal import AsJson, Level, PolicyOption, note, print_json, say

if TYPE_CHECKING:
    from wardround.protocol.results import Manifest
    from wardround_cli.simulation.federation import Simulation, Version

_SHOWN_PROBLEMS = 5


def simulate(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="One subfolder per site, in order of arrival.")],
    study: Annotated[Path | None, typer.Option(help="A study file. Default: study.toml in DIR.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**32 - 1, help="Replaces the study's seed.")] = None,
    one_site: Annotated[bool, typer.Option("--one-site", help="The subfolders are domains of one site.")] = False,
    policy: PolicyOption = Level.standard,
    state: Annotated[Path, typer.Option(help="Keeps models and caches, so that a run resumes.")] = Path(
        "~/.cache/wardround/simulations"
    ),
    as_json: AsJson = False,
) -> None:
    """Run a study's rounds in one process, with no network."""
    from dataclasses import replace

    from wardround_cli.bars import Bars
    from wardround_cli.simulation.data_folder import read_data_folder

    data = read_data_folder(folder, study)
    if data.defaults_note:
        note(data.defaults_note)
    if seed is not None:
        data = replace(data, study=data.study.model_copy(update={"seed": seed}))

    from wardround_cli.simulation.federation import Simulation
    from wardround_cli.simulation.report import print_results
    from wardround_client.consent.policy import Policy

    state = state.expanduser().absolute()
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    with Bars("Reading") as bars:
        simulation = Simulation(
            data,
            state,
            Policy(level=policy.value),
            one_site,
            lambda name, now: bars.advance_domain(name, now.activity, now.done, now.total),
        )
        _note_problems(simulation)
        _note_forecast(simulation)
        versions = []
        bars.retitle("Round 1")
        for version in simulation.run():
            versions.append(version)
            bars.retitle(f"Round {len(versions) + 1}" if len(versions) < len(data.sites) else "Scoring")
        published = [version for version in versions if version.manifest.verdict.accepted][-1]
        manifests = [simulation.with_exact_scores(version) for version in versions]
        summary = _summary(simulation, manifests, published) if as_json else None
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
    text = forecast(
        [patients_by_class(cases, split_cases(cases)["train"], names) for cases in folders], simulation.policy.level
    )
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
