"""Puts the cases of labelled folders to a model."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from wardround.cases.listing import Listing, open_listing
from wardround.cases.rows import Problem, Row, Split
from wardround.cases.settings import SETTINGS_FILE
from wardround.errors import InputError
from wardround.imaging.prepare import PreparedCase
from wardround.model.predictor import Predictor
from wardround.protocol.results import Manifest, Prediction
from wardround_client.dataset.domain import Case, Domain, label_refusal
from wardround_client.dataset.history import History
from wardround_client.dataset.loader import Loader
from wardround_client.history import history_of
from wardround_client.state import SiteState

# Takes a folder's name, the activity, and how many of how many cases are done.
OnProgress = Callable[[str, str, int, int], None]

# So many cases are in hand at once, which lets the model take them in batches.
_AT_ONCE = {"image": 16, "volume": 2}


@dataclass(frozen=True)
class LabelledFolder:
    """The `cases` to judge, and the `problems` that cost others their place.

    It `may_have_taught` if something shows that its rows outside `test` are for training.
    """

    path: Path
    listing: Listing
    domain: Domain
    cases: Sequence[Case]
    problems: Sequence[Problem]
    may_have_taught: bool

    @property
    def name(self) -> str:
        return self.path.resolve().name


def read_folder(
    path: Path,
    manifest: Manifest,
    site: SiteState,
    split: Split | None,
    columns: Sequence[str],
    on_progress: OnProgress,
) -> LabelledFolder:
    """As a round reads it, but a class may be of any size. Each case has its cells in `columns` as its traits."""
    study, name = manifest.study, path.resolve().name
    listing = open_listing(path, study.settings)
    listing.expect(study.labels)
    listing.carry(columns)
    total, counts = listing.count()
    unknown = label_refusal(counts, study.labels)
    if unknown:
        remedy = f"In {SETTINGS_FILE}, map it to a label of the model under [labels], or skip it with `ignore`."
        raise InputError(unknown.code, f"{path}: {unknown.cause}", remedy)
    loader, history = Loader(listing, study.settings, site.cache), history_of(site)
    domain = Domain(
        listing, loader, study.labels, lambda done: on_progress(name, "reading", done, total), history=history
    )
    if domain.refusal and domain.refusal.code != "no_usable_class":
        raise InputError(domain.refusal.code, f"{path}: {domain.refusal.cause}", domain.refusal.remedy)
    loader.cache.drop_unused()
    in_small_classes = [case for case in domain.unused if case.problem and case.problem.kind == "class_too_small"]
    cases = [case for case in (*domain.cases, *in_small_classes) if split in (None, case.split)]
    if not cases:
        cause = f"{path} has no usable case{f' in the split {split}' if split else ''}."
        raise InputError("no_cases", cause, "`wardround site check` accounts for every row.")
    problems = [each for each in domain.problems if each.left_out and each.kind != "class_too_small"]
    has_taught = any(result.domain.name == name for result in manifest.domains) or _is_split(listing, history, cases)
    cases.sort(key=lambda case: (case.row or 0, case.path))
    return LabelledFolder(
        path, listing, domain, cases, problems, has_taught and any(case.split != "test" for case in cases)
    )


def predictions(predictor: Predictor, folder: LabelledFolder, on_progress: OnProgress) -> Iterator[Prediction]:
    """For each of its cases, what `wardround predict` would answer."""

    def predict(case: Case) -> Prediction:
        return predictor.predict_prepared(PreparedCase(folder.domain.pixels_of([case])[0], (), None))

    threads = ThreadPoolExecutor(_AT_ONCE[predictor.manifest.study.settings.kind])
    try:
        for done, prediction in enumerate(threads.map(predict, folder.cases), start=1):
            on_progress(folder.name, "answering", done, len(folder.cases))
            yield prediction
    finally:
        threads.shutdown(cancel_futures=True)


def _is_split(listing: Listing, history: History, cases: Sequence[Case]) -> bool:
    """By its own sheet, or by an approval at this site."""
    is_given = any(isinstance(row, Row) and row.split for row in listing.rows())
    return is_given or bool(history.splits([case.patient for case in cases]))
