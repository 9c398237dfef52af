"""The accuracy benchmark's results as Markdown tables and a plot."""

from collections.abc import Iterable, Sequence
from pathlib import Path

COLUMNS = {
    "average_accuracy": ("Average accuracy", 1),
    "auc": ("AUC", 3),
    "forgetting": ("Forgetting", 1),
    "calibration_error": ("Calibration error", 3),
    "calibration_error_by_chance": ("By chance alone", 3),
    "unfamiliar_percent": ("Unfamiliar (%)", 1),
}


def tables(results: dict) -> str:
    methods = results["methods"]
    headings = ["Method", "Accuracy", "Balanced accuracy", *(title for title, _ in COLUMNS.values())]
    recalls = ([name, *(f"{recall:.0f}" for recall in each["recalls"])] for name, each in methods.items())
    parts = [
        f"Policy: {results['policy']}. After ± is the standard deviation between runs. In brackets is a 95% interval "
        "over patients, and below the first row that of the difference from it.",
        table(headings, ([name, *_method(each)] for name, each in methods.items())),
        table(["Recall", *results["labels"]], recalls),
        f"Rounds held back: {results['held_back_percent']:.0f}%",
    ]
    if any(results["ranks"].values()):
        parts.append(table(["Site", "Mean rank"], ([name, number(rank, 1)] for name, rank in results["ranks"].items())))
    if "floats" in methods:
        parts.append(f"Labels that are the same in floats: {methods['floats']['same_label']:.1f}%")
    if results["membership"]:
        parts.append(membership_tables(results["membership"]))
    return "\n\n".join(parts)


def membership_tables(membership: dict) -> str:
    bands = membership["bands"]
    if not bands:
        return "No site sent anything."
    names = [f"{each['patients']}, {each['band']}" for each in bands]
    rows = [[view, *(number(each["auc"][view], 2) for each in bands)] for view in bands[0]["auc"]]
    rows.append(["standard error", *(number(each["standard_error"], 3) for each in bands)])
    rows.append(["found at 1% false alarms", *(f"{each['found_percent']:.1f}%" for each in bands)])
    for release in dict.fromkeys(name for each in bands for name in each["by_release"]):
        rows.append([f"{release} alone", *(number(each["by_release"].get(release), 2) for each in bands)])
    found = ", ".join(f"{role} {percent:.1f}%" for role, percent in membership["found_percent_by_role"].items())
    adapter = membership.get("adapter_auc")
    return (
        f"{table(['Membership AUC, by patients and class size', *names], rows)}\n\n"
        f"Members found at 1% false alarms, over {membership['repeats']} repeats: {found}"
    ) + (f"\n\nA loss test on the sites' B matrices alone: AUC {adapter:.2f}" if adapter else "")


def with_spread(figures: dict, name: str) -> str:
    return f"{figures[name]:.1f}" + (f" ± {figures['spread'][name]:.1f}" if "spread" in figures else "")


def _method(figures: dict) -> Iterable[str]:
    for name in ("accuracy", "balanced_accuracy"):
        if "interval" in figures:
            yield "{} ({:.1f} to {:.1f})".format(with_spread(figures, name), *figures["interval"][name])
        else:
            yield "{} ({:+.1f} to {:+.1f})".format(with_spread(figures, name), *figures["difference_interval"][name])
    for name, (_, digits) in COLUMNS.items():
        yield number(figures.get(name), digits)


def number(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, ["---"] * len(headings), *rows))


def plot(results: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, figures in results["methods"].items():
        if "accuracy_by_round" in figures:
            rounds = range(1, len(figures["accuracy_by_round"]) + 1)
            axes.set_xticks(rounds)
            axes.plot(rounds, figures["accuracy_by_round"], marker="o", label=name)
    axes.set(xlabel="Round", ylabel="Accuracy on all sites so far (%)")
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)
