"""How the limit of a domain's held-out and `test` patients is shared out among the sums that they are in.

A patient is in sums over everyone, and in sums over their own class. Classes share no sums, so each has its part whole.
"""

import math
from dataclasses import dataclass

from wardround.learning.exposure import NoisySum
from wardround_client.consent.account import USUAL_SHARE, Account, Release
from wardround_client.work.releases import Releases

_TEST_CLASS_SHARE = 0.5
# Kept for thresholds, which a study may come to want only after many rounds.
_JUDGING_CLASS_SHARE = 0.3
_JUDGES = "judges"


@dataclass(frozen=True)
class Allowance:
    """The sums over these `patients` may expose them by `limit` in all."""

    account: Account
    patients: str
    limit: float

    @property
    def is_protected(self) -> bool:
        return math.isfinite(self.limit)

    def spend(self, statistic: bytes, release: Release, share: float = USUAL_SHARE) -> NoisySum:
        return self.account.spend(self.patients, self.limit, statistic, release, share)


def of_test_patients(releases: Releases) -> Allowance:
    return Allowance(releases.account, "test", (1 - _TEST_CLASS_SHARE) * releases.limit)


def of_test_class(releases: Releases, label: int) -> Allowance:
    return Allowance(releases.account, f"test {label}", _TEST_CLASS_SHARE * releases.limit)


def of_judges(releases: Releases) -> Allowance:
    """Before protocol 3 nothing was kept for a class. A domain that spent more then draws on one rest for both."""
    account, limit = releases.account, (1 - _JUDGING_CLASS_SHARE) * releases.judging_limit
    if account.spent(_JUDGES) > limit:
        labels = releases.embeddings.labels.unique().tolist()
        limit = releases.judging_limit - max(account.spent(f"{_JUDGES} {label}") for label in labels)
    return Allowance(account, _JUDGES, limit)


def of_judging_class(releases: Releases, label: int) -> Allowance:
    unspent = releases.judging_limit - releases.account.spent(_JUDGES)
    return Allowance(
        releases.account, f"{_JUDGES} {label}", min(_JUDGING_CLASS_SHARE * releases.judging_limit, unspent)
    )
