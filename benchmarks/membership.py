"""The membership test: can anyone tell a site's patients from others like them, by all that the site ever sent?

The study is run again and again, each time with the site's patients dealt afresh into its real splits, and with fresh
noise. Each run ends with thresholds and an evaluation.

A member is only ever compared with others of the same class and site. The weights that join the scores are
learnt on the other repeats, so no figure is the luckiest of many.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import nnls
from scipy.stats import rankdata

from benchmarks.cohorts import untrained
from benchmarks.evaluation import Halved, finish
from benchmarks.evidence import PUBLISHED, SENT_BY_THE_SITE, SENT_TO_SITES, ScoreTables, Statistics, Target, Verdicts
from benchmarks.tallies import Tallies
from wardround.protocol.replies import Evaluation, Histograms, Summary
from wardround.protocol.results import Aims
from wardround_cli.simulation.replay import Cohort, Replay, deal
from wardround_client.consent.policy import Policy

BANDS = {"up to 20": 20, "21 to 60": 60, "over 60": np.inf}
RELEASES = (*SENT_BY_THE_SITE, *SENT_TO_SITES, *PUBLISHED)
COORDINATOR = "the coordinator"
VIEWS = {
    COORDINATOR: (*SENT_BY_THE_SITE, "bases", *PUBLISHED),
    "other sites": (*SENT_TO_SITES, *PUBLISHED),
    "published models": PUBLISHED,
}
ROLES = {"train": "teaching", "val": "judging", "test": "test"}
FALSE_ALARMS = 0.01
STANDARD_ERROR = 0.015
_LEAST_REPEATS = 12
_MOST_REPEATS = 120
# Over all repeats, which bounds the time that a large set takes.
_MOST_PATIENTS = 80_000
# Those who are not members are candidates one fold at a time, while the tester holds the rest.
_FOLDS = 3
# Of a site's test patients, this share stays outside the study, to be compared with the rest.
_OUTSIDE_SHARE = 1 / 3
_SHRINKAGE = 0.02
_LEAST_DEVIATION = 1e-9


@dataclass(frozen=True)
class Lineup:
    """Members and others of one class at one site, as one tester scored them.

    `members` is [candidates], and each release's `evidence` is [candidates, variants]. `weight` is the number of
    members that the lineup stands for.
    """

    role: str
    band: str
    repeat: int
    weight: float
    members: np.ndarray
    evidence: dict[str, np.ndarray]


class Membership:
    """The test for some sites' frozen embeddings. What it learns of the sites serves for any number of policies."""

    def __init__(self, cohorts: Sequence[Cohort]) -> None:
        cohorts = [Halved.from_cohort(untrained(each)) for each in cohorts]
        span = torch.linalg.qr(torch.cat([each.sample.embeddings for each in cohorts]).T).Q
        labels = len(cohorts[-1].study.labels)
        self._targets = [
            Target(cohort, [each for each in cohorts if each is not cohort], span, labels) for cohort in cohorts
        ]

    def measure(self, policy: Policy, most_repeats: int | None = None) -> dict:
        """Repeats until each of the coordinator's figures has `STANDARD_ERROR`, or `most_repeats` times."""
        patients = sum(len(each.cohort.classes) for each in self._targets)
        most_repeats = most_repeats or int(np.clip(_MOST_PATIENTS // patients, _LEAST_REPEATS, _MOST_REPEATS))
        lineups: list[Lineup] = []
        for repeats in range(1, most_repeats + 1):
            lineups.extend(self.lineups(policy, repeats))
            if repeats % _LEAST_REPEATS == 0 and _is_precise(lineups):
                break
        return {"repeats": repeats, **summarise(lineups)}

    def lineups(self, policy: Policy, repeat: int) -> Iterator[Lineup]:
        random = np.random.default_rng(repeat)
        cohorts = [each.cohort.with_splits(_dealt(each.cohort, random), str(repeat)) for each in self._targets]
        with Replay(cohorts, policy, repeat) as replay:
            finish(replay, _aims(replay))
            senders = {task.domain.name for task, reply in replay.exchanges if isinstance(reply, Summary)}
            for target in self._targets:
                if target.cohort.name in senders:
                    yield from _lineups_at(target, replay, repeat, random)


def _aims(replay: Replay) -> Aims:
    """As much as a study may ask: thresholds for every class's label sets, and an operating point for the first."""
    model = replay.published[-1]
    return Aims(sensitivities={int(model.head.label_ids[0]): 0.8} if model else {}, sets_by_class=True)


def _dealt(cohort: Cohort, random: np.random.Generator) -> np.ndarray:
    """[patients]: the site's own splits, shuffled within each class. Some test patients are left outside."""
    splits = cohort.splits
    for label in np.unique(cohort.classes):
        patients = np.flatnonzero(cohort.classes == label)
        dealt = splits[patients]
        tested = np.flatnonzero(dealt == "test")
        dealt[tested[: round(_OUTSIDE_SHARE * len(tested))]] = None
        splits[patients] = random.permutation(dealt)
    return splits


def _roles(target: Target, replay: Replay) -> np.ndarray:
    """[patients]: the split that each ended up in, now that the site has held some out."""
    site, roles = replay.sites[target.cohort.name], np.full(len(target.cohort.classes), "outside", dtype=object)
    cohort = target.cohort
    patient_of = dict(zip((case.index for case in cohort.cases), cohort.sample.patients.tolist(), strict=True))
    for split, places in site.splits.items():
        # Under differential privacy nobody judges, and the held-out patients teach too.
        role = "train" if split == "val" and replay.policy.epsilon else split
        roles[[patient_of[site.domain.cases[place].index] for place in places]] = role
    return roles


def _lineups_at(target: Target, replay: Replay, repeat: int, random: np.random.Generator) -> Iterator[Lineup]:
    roles, classes = _roles(target, replay), target.cohort.classes
    teaching = roles[target.rows.patients.numpy()] == "train"
    sizes = np.bincount(target.rows.labels.numpy()[teaching], minlength=target.label_count)
    verdicts = [Verdicts(target, replay), Tallies(target, replay, Histograms)]
    sources = {
        "train": [Statistics(target, replay), *([] if (roles == "val").any() else verdicts)],
        "val": verdicts,
        "test": [ScoreTables(target, replay), Tallies(target, replay, Evaluation)],
    }
    for role, its_sources in sources.items():
        members = roles == role
        # A model treats those who taught it differently, so they cannot stand beside judges or test patients.
        others = ~members & (roles != "train")
        folds = np.full(len(roles), -1)
        folds[others] = deal(classes[others], _FOLDS, random)
        for fold in np.unique(folds[others]) if members.any() else ():
            chosen = members | (folds == fold)
            known, candidates = torch.from_numpy(others & ~chosen), torch.from_numpy(chosen)
            evidence = {
                name: each for source in its_sources for name, each in source.evidence(known, candidates).items()
            }
            for label in np.intersect1d(classes[members], classes[folds == fold]):
                rows, in_class = classes[chosen] == label, classes == label
                weight = (members & in_class).sum() * np.mean(folds[others & in_class] == fold)
                band = next(name for name, most in BANDS.items() if sizes[label] <= most)
                scores = {name: each.numpy()[rows] for name, each in evidence.items()}
                yield Lineup(ROLES[role], band, repeat, weight, members[chosen][rows], scores)


class _Table:
    """Lineups side by side. In each, the members together weigh as much as the others, so its class tells nothing."""

    def __init__(self, lineups: Sequence[Lineup]) -> None:
        self._lineups = lineups
        sizes = [len(each.members) for each in lineups]
        self._groups = np.repeat(np.arange(len(lineups)), sizes)
        self._starts = np.cumsum(sizes) - sizes
        self._repeats = np.unique([each.repeat for each in lineups], return_inverse=True)[1]
        self._lineup_weights = np.array([each.weight for each in lineups])
        self.members = np.concatenate([each.members for each in lineups])
        self._member_counts = np.bincount(self._groups, self.members)
        self._other_counts = np.array(sizes) - self._member_counts
        alike = np.where(self.members, self._member_counts[self._groups], self._other_counts[self._groups])
        self.weights = self._lineup_weights[self._groups] / alike
        self.releases = [name for name in RELEASES if any(name in each.evidence for each in lineups)]

    def scores(self, releases: Sequence[str]) -> np.ndarray:
        """[candidates]: the `releases`' evidence, joined by weights that were learnt on the other repeats."""
        columns = [self._columns(name) for name in releases if name in self.releases]
        scores = np.zeros(len(self.members))
        if not columns:
            return scores
        points = np.concatenate(columns, axis=1)
        centres = np.add.reduceat(points, self._starts) / np.bincount(self._groups)[:, None]
        centred = points - centres[self._groups]
        scales = np.where(centred.std(axis=0) > _LEAST_DEVIATION, centred.std(axis=0), np.inf)
        points, centred = points / scales, centred / scales
        repeats = [self._repeats[self._groups] == each for each in range(self._repeats.max() + 1)]
        weighted, signs = centred * self.weights[:, None], np.where(self.members, 1.0, -1.0)
        moments = np.array([weighted[rows].T @ centred[rows] for rows in repeats])
        gaps = np.array([signs[rows] @ weighted[rows] for rows in repeats])
        for rows, moment, gap in zip(repeats, moments, gaps, strict=True):
            ridge = _SHRINKAGE * self.weights.sum() * np.eye(len(gap))
            factor = np.linalg.cholesky(moments.sum(axis=0) - moment + ridge)
            weights, _ = nnls(factor.T, np.linalg.solve(factor, gaps.sum(axis=0) - gap), maxiter=100 * len(gap))
            scores[rows] = points[rows] @ weights
        return scores

    def auc(self, scores: np.ndarray) -> tuple[float, float]:
        """Within lineups, and its standard error between repeats."""
        ranks = rankdata(self._groups * (len(scores) + 1) + rankdata(scores, "dense"))
        ranks -= self._starts[self._groups]
        wins = np.bincount(self._groups, ranks * self.members) - self._member_counts * (self._member_counts + 1) / 2
        aucs = wins / (self._member_counts * self._other_counts)
        auc = np.average(aucs, weights=self._lineup_weights)
        errors = np.bincount(self._repeats, (aucs - auc) * self._lineup_weights) / self._lineup_weights.sum()
        return float(auc), float(np.sqrt(np.square(errors).sum() * len(errors) / max(len(errors) - 1, 1)))

    def _columns(self, release: str) -> np.ndarray:
        width = max(each.evidence[release].shape[1] for each in self._lineups if release in each.evidence)
        blocks = []
        for lineup in self._lineups:
            block = lineup.evidence.get(release, np.zeros((len(lineup.members), 0))).astype(float)
            blocks.append(np.pad(block, ((0, 0), (0, width - block.shape[1]))))
        return np.concatenate(blocks)


def found_percent(scores: np.ndarray, members: np.ndarray, weights: np.ndarray) -> float:
    """The members above the threshold that `FALSE_ALARMS` of the others pass."""
    threshold = np.quantile(scores[~members], 1 - FALSE_ALARMS, weights=weights[~members], method="inverted_cdf")
    return 100 * float(np.average(scores[members] > threshold, weights=weights[members]))


def summarise(lineups: Sequence[Lineup]) -> dict:
    """`worst_auc` and `found_percent` are the coordinator's, who sees all. The latter is over all bands of a role."""
    rows, found = [], {}
    for role in ROLES.values():
        judged = []
        for band, table in _tables(lineups, role):
            scores = {view: table.scores(releases) for view, releases in VIEWS.items()}
            judged.append((scores[COORDINATOR], table.members, table.weights))
            row = {"patients": role, "band": band, "standard_error": table.auc(scores[COORDINATOR])[1]}
            row["auc"] = {view: table.auc(each)[0] for view, each in scores.items()}
            row["found_percent"] = found_percent(*judged[-1])
            row["by_release"] = {name: table.auc(table.scores([name]))[0] for name in table.releases}
            rows.append(row)
        if judged:
            found[role] = found_percent(*(np.concatenate(each) for each in zip(*judged, strict=True)))
    worst = max(rows, key=lambda row: row["auc"][COORDINATOR], default=None)
    return {
        "worst_auc": worst and worst["auc"][COORDINATOR],
        "worst_band": worst and {name: worst[name] for name in ("patients", "band", "standard_error")},
        "found_percent": max(found.values(), default=None),
        "found_percent_by_role": found,
        "bands": rows,
    }


def _tables(lineups: Sequence[Lineup], role: str) -> Iterator[tuple[str, _Table]]:
    for band in BANDS:
        chosen = [each for each in lineups if (each.role, each.band) == (role, band)]
        if chosen:
            yield band, _Table(chosen)


def _is_precise(lineups: Sequence[Lineup]) -> bool:
    tables = [table for role in ROLES.values() for _, table in _tables(lineups, role)]
    return all(table.auc(table.scores(VIEWS[COORDINATOR]))[1] <= STANDARD_ERROR for table in tables)
