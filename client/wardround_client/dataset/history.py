"""What a site's past decides about a folder. The reader asks, and so needs neither the site's key nor its ledger."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from wardround_client.dataset.splits import Case, EarlierSplit


@dataclass(frozen=True)
class History:
    """`splits` answers for those of some patients that the site has approved before.

    Only a folder that is added to a domain has `is_added`, which says of each case whether it belongs to the addition.
    """

    splits: Callable[[Sequence[str]], Mapping[str, EarlierSplit]] = lambda patients: {}
    is_added: Callable[[Sequence[Case]], list[bool]] | None = None


NO_HISTORY = History()
