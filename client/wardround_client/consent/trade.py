"""What a policy costs a class of some size. It needs only the sizes, so it can be said before anything is computed."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping

from wardround.protocol.replies import PolicyName
from wardround_client.consent.policy import MAX_AUC

# The precision of a mean's noise, over that of its sampling error, for one patient and an exposure of 1.
_PRECISION_OF_NOISE = 0.01
# A class that is worth fewer patients than this is hardly learnt.
_LITTLE_PATIENTS = 10
_WAYS_OUT = (
    "Partners under a contract can do without the noise, with `--policy trusting`. And under any policy "
    "`wardround site model` gives each hospital a model of its own, from its exact statistics."
)


def exposure_limit(level: PolicyName) -> float:
    return 2 * statistics.NormalDist().inv_cdf(MAX_AUC[level]) ** 2


def worth(patients: int, level: PolicyName) -> float:
    """Roughly how many patients without noise would teach as much as a class of these `patients` at one domain."""
    if level == "trusting" or not patients:
        return patients
    return patients / (1 + 1 / (_PRECISION_OF_NOISE * patients * exposure_limit(level)))


def _learns_little(domains: Iterable[Mapping[str, int]], level: PolicyName) -> bool:
    """Whether noise leaves little of half the classes or more. Each of the `domains` has its patients by label."""
    worths: dict[str, float] = defaultdict(float)
    for patients in domains:
        for label, count in patients.items():
            worths[label] += worth(count, level)
    return level != "trusting" and statistics.median_low(worths.values()) < _LITTLE_PATIENTS


def forecast(domains: list[dict[str, int]], level: PolicyName, has_measurements: bool = False) -> str | None:
    """In words, that a study of these `domains` will learn little, if that is so."""
    if not _learns_little(domains, level):
        return None
    sizes = [count for patients in domains for count in patients.values()]
    little = "little beyond sizes, shapes and clear spots" if has_measurements else "little"
    return (
        f"Under the policy {level}, a study of only these patients will learn {little}. Their classes are small, and "
        f"a small class needs much noise: as a rough guide, these {sum(sizes):,} patients are worth "
        f"{in_words(sum(worth(count, level) for count in sizes))} without noise. {_WAYS_OUT}"
    )


def in_words(patients: float) -> str:
    return "under 1" if patients < 1 else f"about {patients:,.0f}"
