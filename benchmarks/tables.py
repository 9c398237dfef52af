"""The accuracy benchmark's results as Markdown tables and a plot."""

from collections.abc import Iterable, Sequence
from pathlib import Path


def tables(results: dict) -> str:
    methods = results["methods"]
    headings = ["Method", "Accuracy", "Balanced accuracy", "Average accuracy", "AUC", "Forgetting", "Calibration error"]
    recalls = ([name, *(f"{recall:.0f}" for recall in each["recalls"])] for name, each in methods.items())
    parts = [
        table(headings, ([name, *_method(each)] for name, each in methods.items())),
        table(["Recall", *results["labels"]], recalls),
        table(["Site", "Mean rank"], ([name, _number(rank, 1)] for name, rank in results["ranks"].items())),
    ]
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
    rows = [[view, *(_number(each["auc"][view], 2) for each in bands)] for view in bands[0]["auc"]]
    rows.append(["standard error", *(_number(each["standard_error"], 3) for each in bands)])
    rows.append(["found at 1% false alarms", *(f"{each['found_percent']:.1f}%" for each in bands)])
    for release in dict.fromkeys(name for each in bands for name in each["by_release"]):
        rows.append([f"{release} alone", *(_number(each["by_release"].get(release), 2) for each in bands)])
    found = ", ".join(f"{role} {percent:.1f}%" for role, percent in membership["found_percent_by_role"].items())
    return (
        f"{table(['Membership AUC, by patients and class size', *names], rows)}\n\n"
        f"Members found at 1% false alarms, over {membership['repeats']} repeats: {found}"
    )


def _method(figures: dict) -> Iterable[str]:
    for name in ("accuracy", "balanced_accuracy"):
        if "interval" in figures:
            yield "{:.1f} ({:.1f} to {:.1f})".format(figures[name], *figures["interval"][name])
        else:
            yield "{:.1f} ({:+.1f} to {:+.1f})".format(figures[name], *figures["difference_interval"][name])
    for name, digits in (("average_accuracy", 1), ("auc", 3), ("forgetting", 1), ("calibration_error", 3)):
        yield _number(figures.get(name), digits)


def _number(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, ["---"] * len(headings), *rows))


def plot(results: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    rounds = range(1, len(results["verdicts"]) + 1)
    for name, figures in results["methods"].items():
        if "accuracy_by_round" in figures:
            axes.plot(rounds, figures["accuracy_by_round"], marker="o", label=name)
    axes.set(xlabel="Round", ylabel="Accuracy on all sites so far (%)", xticks=rounds)
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)
