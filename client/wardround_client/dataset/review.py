"""All that `site check` says of a folder: the survey that a round makes, and what only a person needs."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from wardround.errors import InputError
from wardround.protocol.labels import NewLabel, numbered
from wardround.protocol.study import Study
from wardround_client.dataset.domain import Domain, OnProgress, label_refusal
from wardround_client.dataset.listing import Listing, open_listing
from wardround_client.dataset.loader import Loader
from wardround_client.dataset.records import Problem
from wardround_client.dataset.survey import similar_labels
from wardround_client.dataset.unlisted import unlisted_images


@dataclass(frozen=True)
class Review:
    listing: Listing
    domain: Domain
    names: dict[int, str]
    problems: list[Problem]
    refusal: InputError | None  # what a round would stop with

    @property
    def counts(self) -> dict[str, Counter[str]]:
        """Usable cases by label and split."""
        counts: dict[str, Counter[str]] = {name: Counter() for name in sorted(self.names.values())}
        for case in self.domain.cases:
            counts[self.names[case.label]][case.split] += 1
        return {name: splits for name, splits in counts.items() if splits}


def review(folder: Path, study: Study, cache: Path, on_progress: OnProgress) -> Review:
    """When the study lists no labels, every name in the folder is one."""
    listing = open_listing(folder, study)
    total, counts = listing.count()
    known = study.labels or [NewLabel(name=name) for name in counts]
    labels = numbered(known)
    loader = Loader(listing, study, cache)
    domain = Domain(listing, loader, labels, lambda done: on_progress(done, total))
    refusal = label_refusal(counts, labels) or domain.refusal
    problems = [*domain.problems, *(() if study.labels else similar_labels(counts))]
    problems += unlisted_images(listing, loader)
    if refusal is None:
        loader.cache.drop_unused()
        if not any(case.split == "test" for case in domain.cases):
            cause = "No usable case is in the test split, so this domain will have no test figures."
            problems.append(Problem("no_test_cases", None, None, cause, "Mark some patients as test."))
    return Review(listing, domain, {label.id: label.name for label in labels}, problems, refusal)
