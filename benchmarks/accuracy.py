"""Accuracy, forgetting, calibration and membership of one simulated study, beside frozen baselines."""

import argparse
import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks import options
from benchmarks.adapter_loss import adapter_auc
from benchmarks.baselines import BASELINES, CEILING, Baseline, Lesson, class_means, ridge_discriminant
from benchmarks.cohorts import join, with_recipe
from benchmarks.figures import HEADLINES, Answers, Predictions, Truth, bootstrap, interval, mean_figures
from benchmarks.membership import Membership
from benchmarks.predictions import OURS, Design, Methods, Outcome, answers_of, files_of
from benchmarks.tables import plot, tables
from benchmarks.variants import VARIANTS, Variants
from wardround.imaging.reader import read_volume
from wardround.learning.balance import balancing_weights, part_spreads
from wardround.learning.own_model import alone
from wardround.learning.statistics import Sample
from wardround_cli.simulation.data_folder import DataFolder, read_data_folder
from wardround_cli.simulation.federation import Arrival, Simulation
from wardround_cli.simulation.replay import Cohort, cohorts_of
from wardround_client.consent.policy import DEFAULT_POLICY, Policy

ALONE = "Each site alone, frozen"
SIZE_ALONE = "The mask's size alone"
# Their scores are no probabilities, so their calibration says nothing.
_UNCALIBRATED = (*BASELINES, CEILING, SIZE_ALONE, "paper")


def measure(
    data: DataFolder,
    state: Path,
    policy: Policy = DEFAULT_POLICY,
    folds: int | None = None,
    repeats: int = options.REPEATS,
    attacks: int | None = None,
    variants: Collection[str] = (),
    skip: Collection[str] = (),
) -> dict:
    """With neither noise nor `folds` there is one run, which is `simulate`'s own and goes on where it was stopped."""
    simulation = Simulation(data, state, Policy(level=policy.level))
    design = Design(cohorts_of(simulation), folds)
    is_single = not (folds or policy.protects(data.study))
    if is_single:
        versions = list(simulation.run())
        runs = {name: [each] for name, each in Outcome.of(simulation, versions).methods().items()}
        manifests = [each.manifest for each in versions]
    else:
        runs, manifests = design.replays(policy, repeats)
    if "baselines" not in skip:
        sizes = [_log_sizes(data, each) for each in simulation.arrivals] if data.study.mask else None
        runs |= design.runs(partial(_baselines, sizes), repeats if folds else 1)
    runs |= {name: [Variants(data, state, simulation).predictions(name)] for name in variants}
    membership = None
    if "membership" not in skip:
        membership = Membership(design.cohorts).measure(policy, attacks)
        membership["adapter_auc"] = adapter_auc(simulation, versions[-1]) if is_single else None
    verdicts = [each.verdict.model_dump() for each in manifests]
    return {
        "policy": options.policy_name(policy),
        "labels": [label.name for label in simulation.arrivals[-1].study.labels],
        "methods": _compare(design.truth, runs),
        "ranks": {result.domain.name: result.mean_rank for each in manifests[-1:] for result in each.domains},
        "verdicts": verdicts,
        "held_back_percent": 100 * sum(not each["accepted"] for each in verdicts) / max(len(verdicts), 1),
        "membership": membership,
    }


def _baselines(sizes: Sequence[Tensor] | None, cohorts: Sequence[Cohort], seed: int) -> Methods:
    """They learn from the held-out patients too, since they have no gate to feed, and they add no noise."""
    study = cohorts[-1].study
    label_count, prior_weight = len(study.labels), study.settings.recipe.prior_weight

    def answered(baseline: Baseline, sites: Sequence[Cohort]) -> Answers:
        taught = join([_cases(each, tested=False) for each in sites])
        weights = balancing_weights(part_spreads(taught), taught.embeddings.shape[1], taught.measurements)
        lesson = Lesson(replace(taught, embeddings=weights * taught.embeddings), label_count, prior_weight)
        queries = join([_cases(each, tested=True) for each in sites]).embeddings
        return Answers.always_given(baseline(lesson, weights * queries).numpy())

    def by_itself(site: Cohort) -> Answers:
        head = alone(_cases(site, tested=False), label_count, prior_weight)
        return answers_of(head, _cases(site, tested=True).embeddings, label_count)

    methods = {ALONE: [Answers.joined([by_itself(each) for each in cohorts])]}
    for name, baseline in BASELINES.items():
        methods[name] = [answered(baseline, cohorts[:count]) for count in range(1, len(cohorts) + 1)]
    methods[CEILING] = [answered(ridge_discriminant, cohorts)]
    if sizes:
        methods[SIZE_ALONE] = [_by_size(cohorts, sizes, label_count)]
    return methods


def _by_size(cohorts: Sequence[Cohort], sizes: Sequence[Tensor], label_count: int) -> Answers:
    sized = [replace(cohort, frozen=each) for cohort, each in zip(cohorts, sizes, strict=True)]
    taught, tested = (join([_cases(each, is_tested) for each in sized]) for is_tested in (False, True))
    return Answers.always_given(class_means(Lesson(taught, label_count, prior_weight=0), tested.embeddings).numpy())


def _cases(cohort: Cohort, tested: bool) -> Sample:
    return cohort.sample.where(cohort.tested == tested)


def _log_sizes(data: DataFolder, arrival: Arrival) -> Tensor:
    """[cases, 1]: of each mask's volume."""
    masks = (read_volume(Path(paths[-1])) for _, _, paths in files_of(data, arrival))
    return torch.tensor([[np.count_nonzero(mask.voxels) * mask.spacing_mm.prod()] for mask in masks]).float().log()


def _compare(truth: Truth, methods: dict[str, list[Predictions]]) -> dict:
    ours = bootstrap(truth, methods[OURS])
    results = {}
    for name, runs in methods.items():
        results[name] = mean_figures(truth, runs)
        resampled = ours if name == OURS else bootstrap(truth, runs) - ours
        key = "interval" if name == OURS else "difference_interval"
        results[name][key] = dict(zip(HEADLINES, map(interval, resampled.T), strict=True))
        results[name]["same_label"] = 100 * float(np.mean(runs[0][-1].labels == methods[OURS][0][-1].labels))
        if name in _UNCALIBRATED:
            del results[name]["calibration_error"], results[name]["calibration_error_by_chance"]
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    options.add_design(parser)
    options.add_policy(parser)
    parser.add_argument("--epochs", type=int, help="in place of the study's; 0 keeps the backbone frozen")
    parser.add_argument("--skip", choices=["membership", "baselines"], action="append", default=[])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=[], help="each is one more whole run")
    given = parser.parse_args()
    if given.variants and (given.folds or given.epsilon or given.policy != "trusting"):
        parser.error("a variant is one run, which noise would drown: use --policy trusting, and no --folds")
    data = read_data_folder(given.data, given.study)
    if given.epochs is not None:
        data = replace(data, study=with_recipe(data.study, epochs=given.epochs))
    policy = Policy(level=given.policy, epsilon=given.epsilon)
    results = measure(data, given.state, policy, given.folds, given.repeats, given.attacks, given.variants, given.skip)
    print(json.dumps(results, indent=2) if given.json else tables(results))
    if given.plot:
        plot(results, given.plot)


if __name__ == "__main__":
    main()
