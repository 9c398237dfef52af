"""The curve of accuracy against exposure, on the frozen backbone: from a strict limit to none, and under epsilon."""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest.mock import patch

from benchmarks import options
from benchmarks.cohorts import untrained
from benchmarks.figures import HEADLINES, mean_figures
from benchmarks.membership import Membership
from benchmarks.predictions import OURS, OWN_MODELS, Design
from benchmarks.tables import number, table, with_spread
from wardround.learning.exposure import Protection, auc_at
from wardround_cli.simulation.data_folder import read_data_folder
from wardround_cli.simulation.federation import Simulation
from wardround_cli.simulation.replay import cohorts_of
from wardround_client.consent.policy import MAX_AUC, Policy

# No site can choose these. They show what lies between `standard` and `trusting`.
LOOSER_LIMITS = (0.75, 0.85, 0.95)
EPSILONS = (1.0, 4.0, 8.0)


def curve(design: Design, repeats: int, attacks: int | None) -> Iterator[dict]:
    """The sites arrive in turn. A point's `limit` is the AUC that its noise is meant, or proven, to keep under."""
    membership = Membership(design.cohorts)

    def point(name: str, policy: Policy, limit: float | None) -> dict:
        runs, _ = design.replays(policy, repeats if limit or design.folds else 1)
        figures = {method: mean_figures(design.truth, each) for method, each in runs.items()}
        exposure = membership.measure(policy, attacks)
        return {"name": name, "epsilon": policy.epsilon, "limit": limit, "methods": figures, "membership": exposure}

    for level in sorted(MAX_AUC, key=MAX_AUC.get):
        yield point(level, Policy(level=level), MAX_AUC[level])
    for limit in LOOSER_LIMITS:
        with patch.dict(MAX_AUC, standard=limit):
            looser = point(f"limit {limit:g}", Policy(), limit)
        yield looser
    yield point("trusting", Policy(level="trusting"), None)
    for epsilon in EPSILONS:
        policy = Policy(epsilon=epsilon)
        yield point(options.policy_name(policy), policy, auc_at(Protection.at_epsilon(epsilon).limit))


def curve_table(points: Sequence[dict]) -> str:
    headings = [
        "Policy",
        "Limit (AUC)",
        "Measured AUC",
        "Found at 1% false alarms (%)",
        "Accuracy",
        "Balanced accuracy",
    ]
    rows = []
    for point in points:
        exposure, ours, own = point["membership"], point["methods"][OURS], point["methods"][OWN_MODELS]
        measured = [number(point["limit"], 2), number(exposure["worst_auc"], 2), number(exposure["found_percent"], 1)]
        own_models = " / ".join(f"{own[name]:.1f}" for name in HEADLINES)
        rows.append([point["name"], *measured, *(with_spread(ours, name) for name in HEADLINES), own_models])
    return table([*headings, "The hospitals' own models"], rows)


def plot(points: Sequence[dict], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for title, is_proven in (("Measured noise", False), ("Differential privacy", True)):
        shown = [each for each in points if bool(each["epsilon"]) == is_proven and each["membership"]["worst_auc"]]
        exposures = [each["membership"]["worst_auc"] for each in shown]
        accuracies = [each["methods"][OURS]["balanced_accuracy"] for each in shown]
        axes.plot(exposures, accuracies, marker="o", label=title)
        for point, place in zip(shown, zip(exposures, accuracies, strict=True), strict=True):
            offset, side = ((-4, 4), "right") if is_proven else ((4, -10), "left")
            axes.annotate(point["name"], place, xytext=offset, textcoords="offset points", ha=side, fontsize="small")
    axes.set(xlabel="Membership AUC in the worst band (0.5 is a guess)", ylabel="Balanced accuracy (%)")
    axes.margins(0.14)
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    options.add_design(parser)
    given = parser.parse_args()
    simulation = Simulation(read_data_folder(given.data, given.study), given.state)
    design = Design([untrained(each) for each in cohorts_of(simulation)], given.folds)
    points = list(curve(design, given.repeats, given.attacks))
    print(json.dumps(points, indent=2) if given.json else curve_table(points))
    if given.plot:
        plot(points, given.plot)


if __name__ == "__main__":
    main()
