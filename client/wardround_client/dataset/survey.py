"""Accounts for every row: it becomes a case, or a problem that says why not."""

import difflib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import combinations, compress, groupby

from wardround.cases.listing import Listing
from wardround.cases.rows import NO_VALUE, Problem, Row, Split, as_whole_number
from wardround.cases.settings import SETTINGS_FILE
from wardround.errors import ImageError, InputError
from wardround.protocol.labels import Label, label_key
from wardround_client.dataset.cache import CacheError
from wardround_client.dataset.history import History
from wardround_client.dataset.loader import Loaded, Loader
from wardround_client.dataset.splits import Case, deal_splits, settle_splits, split_by_hash

MAX_BAD_SHARE = 0.1
SPREADSHEET_DIGITS = 15
_NO_PATIENT = {*NO_VALUE, "none", "unknown", "missing"}
# Shares of letters in common: of two labels, and of each of their words.
NEAR_SPELLING = 0.8
NEAR_WORD = 0.7
_SMALL_BUT_TELLING = re.compile(
    r"\d+[a-z]?\b|\d+|\b[ivx]+[abc]?\b|\b\w\b|[<>]|[-+]$|\b(?:hyp(?:o|er)|m[ia]cro|int(?:ra|er))"
)
# They leave cases out, but show no fault in the data.
_HARMLESS = {"ignored", "duplicate", "class_too_small"}


@dataclass(frozen=True)
class Survey:
    """`unused` cases could be read. `splits` has the side of each patient, unused or not."""

    cases: list[Case]
    unused: list[Case]
    splits: dict[str, Split]
    problems: list[Problem]
    patients_per_class: int
    validates: bool

    @property
    def left_out(self) -> int:
        return sum(problem.left_out for problem in self.problems)

    @property
    def refusal(self) -> InputError | None:
        """Why a round cannot use the folder, unknown labels aside."""
        bad = [problem for problem in self.problems if problem.left_out and problem.kind not in _HARMLESS]
        total = len(self.cases) + sum(each.left_out for each in self.problems if each.kind != "ignored")
        total += sum(case.problem.kind == "not_new" for case in self.unused if case.problem)
        if len(bad) > MAX_BAD_SHARE * total:
            return InputError(
                "too_many_bad_cases",
                f"{len(bad)} of {total} cases cannot be used, which is over {MAX_BAD_SHARE:.0%}. "
                + " ".join(problem.located for problem in bad[:3]),
                f"{bad[0].remedy} `wardround site check` lists them all.",
            )
        if not self.validates and not any(case.split == "train" for case in self.cases):
            small = [problem.cause for problem in self.problems if problem.kind in ("not_new", "class_too_small")]
            return InputError(
                "no_usable_class",
                " ".join([f"No class has {self.patients_per_class} training patients.", *small[:3]]),
                "Add labelled cases, and check the patient and split columns with `wardround site check`.",
            )
        return None


def survey(
    listing: Listing,
    loader: Loader,
    labels: Sequence[Label],
    on_row: Callable[[int], None],
    patients_per_class: int,
    history: History,
    validates: bool,
) -> Survey:
    """Every case of a folder that only `validates` is a test case, whatever its sheet says."""
    problems = [_no_column(name) for name in listing.lacking]
    read, given = _load(listing, loader, labels, on_row, problems)
    is_used = _added_only(read, history, problems)
    cases, given = list(compress(read, is_used)), list(compress(given, is_used))
    if validates:
        given = [True] * len(cases)
        for case in cases:
            case.split = "test"
    clashes = settle_splits(cases, given)
    _deal(cases, given, listing.settings.test_share, patients_per_class, history)
    settled = [case for case, clash in zip(cases, clashes, strict=True) if not clash]
    # To validate one study does not keep a patient from teaching another.
    splits = {} if validates else {case.patient: case.split for case in settled}
    names = {label.id: label.name for label in labels}
    cases = _without_leaks(cases, clashes, _conflicts(cases), names, problems)
    cases = _without_small_classes(_without_duplicates(cases, problems), patients_per_class, names, problems)
    problems.sort(key=lambda problem: (problem.row is None, problem.row))
    return Survey(cases, [case for case in read if case.problem], splits, problems, patients_per_class, validates)


def unknown_label(name: str, labels: Sequence[Label]) -> tuple[str, str]:
    """A cause and a remedy."""
    known = {key: label.name for label in labels for key in label.keys}
    nearest = _near_spelling(label_key(name), known)
    hint = f' The nearest known one is "{known[nearest]}".' if nearest else "" if known else " It has no labels yet."
    return (
        f'The study has no label "{name}".{hint}',
        f"Ask the coordinator to add it, correct it, or in {SETTINGS_FILE} either map it under [labels] "
        f'("{name}" = "{known[nearest] if nearest else "NAME"}") or skip it (ignore = ["{name}"]).',
    )


def similar_labels(counts: dict[str, int]) -> Iterator[Problem]:
    """Likely typing errors, for a study with no list of labels to check against."""
    for rare, common in combinations(sorted(counts, key=counts.__getitem__), 2):
        if _near_spelling(label_key(rare), [label_key(common)]):
            cause = f'"{rare}" ({counts[rare]}) and "{common}" ({counts[common]}) count as two classes.'
            yield Problem("similar_labels", None, None, cause, "If they are one, correct the spelling.")


def _near_spelling(key: str, others: Iterable[str]) -> str | None:
    """The one of `others` that `key` may be a slip for. Another grade, or an opposite, is no slip."""
    alike = [other for other in others if _meaning(other) == _meaning(key) and _are_words_alike(key, other)]
    return next(iter(difflib.get_close_matches(key, alike, n=1, cutoff=NEAR_SPELLING)), None)


def _meaning(key: str) -> list[str]:
    return _SMALL_BUT_TELLING.findall(key)


def _are_words_alike(one: str, other: str) -> bool:
    """Unlike "typical" and "atypical", or "left knee joint" and "right knee joint"."""
    ours, theirs = (re.findall(r"[^\W_]+", key) for key in (one, other))
    if len(ours) != len(theirs):
        return "".join(ours) == "".join(theirs)
    pairs = [sorted(pair, key=len) for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1]]
    return all(
        not long.endswith(short) and difflib.SequenceMatcher(None, short, long).ratio() >= NEAR_WORD
        for short, long in pairs
    )


def _load(
    listing: Listing,
    loader: Loader,
    labels: Sequence[Label],
    on_row: Callable[[int], None],
    problems: list[Problem],
) -> tuple[list[Case], list[bool]]:
    """The readable cases with known labels, and whether the folder gave each one's split."""
    ids = {key: label.id for label in labels for key in label.keys}
    read: list[tuple[Row, Loaded]] = []
    explain = cache(partial(unknown_label, labels=labels))
    for done, row in enumerate(listing.rows()):
        on_row(done)
        if isinstance(row, Problem):
            problems.append(row)
        elif label_key(row.label) not in ids:
            problems.append(Problem("unknown_label", row.number, row.shown, *explain(row.label), 1))
        else:
            loaded = _try_load(loader, row, problems)
            read += [(row, loaded)] if loaded else []
    typed = Counter(label_key(row.patient) for row, _ in read)
    cases, nameless = [], []
    for row, loaded in read:
        patient_id = row.patient
        patient = label_key(patient_id)
        # One "NA" is a patient like any other. Several are not one patient.
        if not patient or (patient in _NO_PATIENT and typed[patient] > 1):
            patient_id = loaded.patient_id or ""
            patient = label_key(patient_id)
        own = patient or loaded.path
        split = row.split or split_by_hash(own, listing.settings.test_share)
        label = ids[label_key(row.label)]
        case = Case(label, own, split, row.number, loaded.path, loaded.entry, loaded.content, patient_id, row.traits)
        cases.append(case)
        if not patient:
            nameless.append(cases[-1])
    if nameless:
        problems.append(_no_patient(nameless))
    problems += _rewritten_ids(typed)
    return cases, [row.split is not None for row, _ in read]


def _added_only(cases: list[Case], history: History, problems: list[Problem]) -> list[bool]:
    """Whether each case takes part. The others are not counted as left out, since that number leaves the site."""
    is_used = history.is_added(cases) if history.is_added else [True] * len(cases)
    others = [case for case, used in zip(cases, is_used, strict=True) if not used]
    if others:
        reason = "The patient was approved before, or is left for a later addition."
        cause = f"{len(others)} case(s), such as {_place(others[0])}, are not in this addition. {reason}"
        remedy = "Nothing to do. A patient is sent only once, so an earlier label stands."
        problems.append(Problem("not_new", None, None, cause, remedy))
        for case in others:
            case.problem = Problem("not_new", case.row, case.path, reason, remedy)
    return is_used


def _deal(cases: list[Case], given: list[bool], test_share: float, patients_per_class: int, history: History) -> None:
    if history.is_added:
        # Cases that were picked for being answered wrongly would make the test figures too bad.
        deal_splits(cases, given, {}, 0, by_hash=False)
    elif not patients_per_class:
        # Under differential privacy, one patient more or fewer must move nobody else.
        deal_splits(cases, given, {}, test_share, by_hash=True)
    elif not all(given):
        earlier = history.splits(list({case.patient for case in cases}))
        deal_splits(cases, given, earlier, test_share, by_hash=False)


def _rewritten_ids(patients: Iterable[str]) -> Iterator[Problem]:
    """Signs that a spreadsheet has taken patient ids for numbers, which no single row shows."""
    remedy = "Get the ids again from their source, into a column that is formatted as text."
    spellings: dict[str, list[str]] = {}
    for patient in patients:
        digits = as_whole_number(patient)
        if digits.isdecimal():
            spellings.setdefault(digits.lstrip("0"), []).append(patient)
    twins = [each for each in spellings.values() if len(each) > 1]
    if twins:
        cause = f'{len(twins)} number(s) count as several patients each, such as "{twins[0][0]}" and "{twins[0][1]}".'
        yield Problem("rewritten_ids", None, None, cause, f"If they are one, they may be in two splits. {remedy}")
    pointed = [each[0] for each in spellings.values() if each[0] != as_whole_number(each[0])]
    if pointed and not twins:
        cause = f'Patient ids such as "{pointed[0]}" have become decimals, which may move them to another split.'
        yield Problem("rewritten_ids", None, None, cause, remedy)
    long = [digits for digits in spellings if len(digits) > SPREADSHEET_DIGITS]
    if len(long) > 2 and not any(digits[SPREADSHEET_DIGITS:].strip("0") for digits in long):
        cause = f"The long patient ids all end in zeros, as {long[0]} does: they have lost their last digits."
        yield Problem("rewritten_ids", None, None, cause, remedy)


def _try_load(loader: Loader, row: Row, problems: list[Problem]) -> Loaded | None:
    try:
        loaded = loader.load(row)
    except CacheError:
        raise
    except InputError as error:
        kind = "unreadable" if isinstance(error, ImageError) else error.code
        problems.append(Problem(kind, row.number, row.shown, error.cause, error.remedy, left_out=1))
        return None
    remedy = "Look at it with `wardround inspect`, if that is a surprise."
    problems += (Problem("image_note", row.number, loaded.path, note, remedy) for note in loaded.notes)
    return loaded


def _no_column(name: str) -> Problem:
    cause = f'The folder has no column "{name}", so its cases count as unknown in results by {name}.'
    remedy = f'Add it to the sheet, or say in {SETTINGS_FILE}, under [subgroups]: "{name}".column = "YOUR NAME".'
    return Problem("no_subgroup_column", None, None, cause, remedy)


def _no_patient(cases: list[Case]) -> Problem:
    return Problem(
        "no_patient",
        None,
        None,
        f"{len(cases)} cases, such as {_place(cases[0])}, have no patient id: each is its own patient.",
        "If a patient has several cases, give the sheet a patient column, or test figures will be too good.",
    )


def _conflicts(cases: list[Case]) -> dict[bytes, list[Case]]:
    """For each content with more than one label, a case of each."""
    groups = (list({case.label: case for case in group}.values()) for group in _by_content(cases))
    return {group[0].content: group for group in groups if len(group) > 1}


def _without_leaks(
    cases: list[Case],
    clashes: list[Case | None],
    conflicts: dict[bytes, list[Case]],
    names: dict[int, str],
    problems: list[Problem],
) -> list[Case]:
    kept = []
    for case, clash in zip(cases, clashes, strict=True):
        rival = next((each for each in conflicts.get(case.content, ()) if each.label != case.label), None)
        if rival:
            cause = f'The same image is "{names[case.label]}" here and "{names[rival.label]}" at {_place(rival)}.'
            problems.append(_leave_out(case, "conflicting_labels", cause, "Keep the one that is right."))
        elif clash:
            is_shared = not set(case.images).isdisjoint(clash.images)
            what = "image" if is_shared else "patient (by id, or through a shared image)"
            cause = f"The same {what} is in {case.split} here and in {clash.split} at {_place(clash)}."
            remedy = "Give all of a patient's cases one split, or leave the split empty."
            problems.append(_leave_out(case, "split_leak", cause, remedy))
        else:
            kept.append(case)
    return kept


def _without_duplicates(cases: list[Case], problems: list[Problem]) -> list[Case]:
    """In the order of their content, which neither the order of rows nor a file's name can change."""
    kept = []
    for first, *copies in _by_content(cases):
        kept.append(first)
        cause = f"The same image is at {_place(first)}, and is used once."
        problems += (_leave_out(copy, "duplicate", cause, "Remove one of them.") for copy in copies)
    return kept


def _without_small_classes(
    cases: list[Case], needed: int, names: dict[int, str], problems: list[Problem]
) -> list[Case]:
    patients: dict[int, set[str]] = {case.label: set() for case in cases}
    for case in cases:
        if case.split == "train" and len(patients[case.label]) < needed:
            patients[case.label].add(case.patient)
    small = {label: len(ids) for label, ids in patients.items() if len(ids) < needed}
    lost = Counter(case.label for case in cases if case.label in small and case.split != "test")
    reasons = {}
    for label in sorted(small):
        cause = (
            f'"{names[label]}" has {small[label]} training patients and needs {needed}, '
            f"so its {lost[label]} train and val cases are left out."
        )
        remedy = "Add patients. If the files carry one id for everybody, give the sheet a patient column."
        reasons[label] = Problem("class_too_small", None, None, cause, remedy, lost[label])
    problems += reasons.values()
    for case in cases:
        case.problem = None if case.split == "test" else reasons.get(case.label)
    return [case for case in cases if not case.problem]


def _by_content(cases: Iterable[Case]) -> Iterator[list[Case]]:
    def content(case: Case) -> bytes:
        return case.content

    return (list(group) for _, group in groupby(sorted(cases, key=content), key=content))


def _leave_out(case: Case, kind: str, cause: str, remedy: str) -> Problem:
    case.problem = Problem(kind, case.row, case.path, cause, remedy, left_out=1)
    return case.problem


def _place(case: Case) -> str:
    return f"row {case.row}" if case.row else case.path
