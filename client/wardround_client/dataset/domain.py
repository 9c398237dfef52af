"""One labelled folder, as a round uses it."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from wardround.cases.listing import Listing, open_listing
from wardround.errors import InputError
from wardround.protocol.domains import DomainOffer
from wardround.protocol.labels import Label, label_key
from wardround.protocol.study import MIN_PATIENTS_PER_CLASS, Study
from wardround_client.dataset.history import NO_HISTORY, History
from wardround_client.dataset.loader import Loader
from wardround_client.dataset.splits import Case
from wardround_client.dataset.survey import survey, unknown_label

__all__ = ["Case", "Domain", "label_names", "open_domain"]

OnProgress = Callable[[int, int], None]


class Domain:
    """Building one surveys the folder; `open_domain` also refuses one that a round cannot use."""

    def __init__(
        self,
        listing: Listing,
        loader: Loader,
        labels: Sequence[Label],
        on_row: Callable[[int], None],
        patients_per_class: int = MIN_PATIENTS_PER_CLASS,
        history: History = NO_HISTORY,
        validates: bool = False,
    ) -> None:
        found = survey(listing, loader, labels, on_row, patients_per_class, history, validates)
        self.validates = validates
        self.patients_per_class = patients_per_class
        self.cases: Sequence[Case] = found.cases
        self.unused: Sequence[Case] = found.unused
        self.patients_splits = found.splits
        self.problems = found.problems
        self.left_out = found.left_out
        self.refusal = found.refusal
        self.cache = loader.cache
        self._traits = [label_key(name) for name in listing.traits]
        self._names = {label.id: label_key(label.name) for label in labels}

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for case in self.cases:
            digest.update(case.content)
            digest.update(json.dumps([self._names[case.label], case.patient, case.split]).encode())
        return digest.hexdigest()

    @cached_property
    def secret(self) -> str:
        """Only someone who holds every case can know it. The `digest` stands in a simulated model's manifest."""
        return hashlib.sha256(b"".join(case.content for case in self.cases)).hexdigest()

    def column(self, name: str, cases: Sequence[Case] | None = None) -> list[str]:
        """Each case's cell in a column that the listing carried. It is empty where the folder has none.

        The `digest` leaves these out, so that a site can add or correct them without a second release.
        """
        place = self._traits.index(label_key(name))
        return [case.traits[place] if case.traits else "" for case in (self.cases if cases is None else cases)]

    def offer(self, name: str) -> DomainOffer:
        """All that an approved offer could say. The site's terms decide how much of it leaves."""
        counted = [case.label for case in self.cases if case.split == "train" or self.validates]
        figures = {"digest": self.digest, "classes": dict(sorted(Counter(counted).items())), "left_out": self.left_out}
        return DomainOffer(name=name, approved=True, refreshes=True, validates=self.validates, **figures)

    def pixels(self, indices: Sequence[int]) -> np.ndarray:
        return self.pixels_of([self.cases[index] for index in indices])

    def pixels_of(self, cases: Sequence[Case]) -> np.ndarray:
        """uint8 [cases, inputs, views, 3, size_px, size_px]"""
        batch = np.empty((len(cases), *self.cache.shape), np.uint8)
        for case, pixels in zip(cases, batch, strict=True):
            self.cache.read_into(case.entry, case.content, pixels)
        return batch


def open_domain(
    folder: Path,
    study: Study,
    labels: Sequence[Label],
    cache: Path,
    on_progress: OnProgress | None = None,
    patients_per_class: int = MIN_PATIENTS_PER_CLASS,
    history: History = NO_HISTORY,
    validates: bool = False,
) -> Domain:
    listing = open_listing(folder, study)
    listing.expect(labels)
    total, counts = listing.count()
    error = label_refusal(counts, labels)
    if error:
        raise error
    report = on_progress or (lambda done, total: None)
    loader = Loader(listing, study, cache)
    domain = Domain(listing, loader, labels, lambda done: report(done, total), patients_per_class, history, validates)
    report(total, total)
    error = domain.refusal
    if error:
        raise InputError(error.code, f"{folder}: {error.cause}", error.remedy)
    loader.cache.drop_unused()
    return domain


def label_names(folder: Path, study: Study, known: Sequence[Label] = ()) -> list[str]:
    """The labels that the folder uses, after the site's own mapping. "1.0" is the `known` label "1"."""
    listing = open_listing(folder, study)
    listing.expect(known or study.labels)
    return list(listing.count()[1])


def label_refusal(counts: dict[str, int], labels: Sequence[Label]) -> InputError | None:
    known = {key for label in labels for key in label.keys}
    unknown = [name for name in counts if label_key(name) not in known]
    if not unknown:
        return None
    cause, remedy = unknown_label(unknown[0], labels)
    others = ", ".join(f'"{name}"' for name in unknown[1:10])
    return InputError("unknown_label", f"{cause} Also unknown: {others}." if others else cause, remedy)
