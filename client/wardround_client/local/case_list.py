"""What became of each row of a site's offers, and whether a given patient was used."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from wardround.cases.listing import open_listing
from wardround.cases.rows import Problem, Row
from wardround.errors import InputError, WardroundError
from wardround.protocol.labels import label_key
from wardround.protocol.replies import Progress
from wardround.protocol.tasks import StudyState
from wardround_client import coordinator
from wardround_client.dataset.domain import Case, Domain, open_domain
from wardround_client.history import history_of, image_marks, patient_marks
from wardround_client.state import Offered, SiteState
from wardround_client.work.holdout import split_cases

Use = Literal["teaches", "judges", "test", "left out"]
OnProgress = Callable[[str, Progress], None]

_USES: dict[str, Use] = {"train": "teaches", "val": "judges", "test": "test"}


@dataclass(frozen=True)
class ListedCase:
    """A row, its `use` or `why` it has none, and the `answer` of the published `version`, if that could be had."""

    study: str
    domain: str
    row: int | None
    path: str | None
    patient: str
    label: str
    use: Use
    why: str | None = None
    version: int | None = None
    answer: str | None = None
    probability: float | None = None
    unfamiliar: bool | None = None


@dataclass(frozen=True)
class Participation:
    """A patient's part in one approved release. It `was_sent` if the site has answered any question about it."""

    study: str
    domain: str
    use: Use
    was_sent: bool
    is_in_force: bool


class CaseList:
    """The rows of the offers that it has read, or one `patient`'s. `notes` say what is missing or in doubt."""

    def __init__(self, site: SiteState, patient: str | None, with_answers: bool, on_progress: OnProgress) -> None:
        self.cases: list[ListedCase] = []
        self.notes: list[str] = []
        self._site, self._with_answers, self._on_progress = site, with_answers, on_progress
        self._patient = None if patient is None else label_key(patient)
        if self._patient == "":
            raise InputError("no_patient", "The patient's id is empty.", "Give it as the folder's sheet has it.")
        self._patients_cases: list[Case] = []

    def read(self, offered: Offered) -> None:
        """A folder that cannot be read costs a note, since the ledger may still know the patient."""
        try:
            study = offered.terms.study if offered.terms else coordinator.fetch_study(self._site, offered.study)
            domain = self._open(offered, study)
        except WardroundError as error:
            self.notes.append(f"{offered.name} is not listed. {error}")
            return
        if not offered.terms:
            self.notes.append(f"{offered.name} is not approved, so none of its cases has been used as listed yet.")
        elif offered.terms.cases_sha256 != domain.digest:
            self.notes.append(f"{offered.name} has changed since it was approved. This lists it as it is now.")
        listed = [*self._used(offered, study, domain), *self._unused(offered, study, domain)]
        self.cases += sorted(listed, key=lambda case: (case.row or 0, case.path or ""))

    def approvals(self) -> list[Participation]:
        """The patient's, in every study, by the ledger. It outlasts their rows, and a withdrawal."""
        site, cases = self._site, self._patients_cases
        patients = set(patient_marks(site, {self._patient or "", *(case.patient for case in cases)}))
        images = set(image_marks(site, cases))
        in_force = {each.terms.digest for each in site.offers() if each.terms}
        approvals = []
        with site.ledger() as ledger:
            for release in ledger.releases():
                groups = {each.group for each in release.members if each.patient in patients or each.image in images}
                was_sent = bool(ledger.answered([release.digest]))
                for use in sorted({_USES.get(group, "teaches") for group in groups}):
                    approvals.append(
                        Participation(release.study, release.name, use, was_sent, release.digest in in_force)
                    )
        return approvals

    def _open(self, offered: Offered, study: StudyState) -> Domain:
        def report(done: int, total: int) -> None:
            self._on_progress(offered.name, Progress(activity="reading", done=done, total=total))

        site = self._site
        policy, history = site.policy_for(offered), history_of(site, offered)
        domain = open_domain(
            offered.folder,
            study.settings,
            study.labels,
            site.cache,
            report,
            policy.exact_minimum,
            history,
            policy.validates,
        )
        if self._patient:
            self._patients_cases += [case for case in (*domain.cases, *domain.unused) if self._is_wanted(case)]
        return domain

    def _is_wanted(self, case: Case) -> bool:
        return self._patient in (None, case.patient, label_key(case.patient_id))

    def _used(self, offered: Offered, study: StudyState, domain: Domain) -> Iterator[ListedCase]:
        splits = split_cases(domain.cases, domain.patients_per_class)
        wanted = {split: [each for each in splits[split] if self._is_wanted(domain.cases[each])] for split in splits}
        answers = self._answers(offered, domain, [split for split in splits if wanted[split]])
        for split, indices in wanted.items():
            # Under differential privacy nobody judges.
            use = "teaches" if split == "val" and not domain.patients_per_class else _USES[split]
            for index in indices:
                yield replace(_listed(offered, study, domain.cases[index], use), **answers.get(index, {}))

    def _unused(self, offered: Offered, study: StudyState, domain: Domain) -> Iterator[ListedCase]:
        for case in filter(self._is_wanted, domain.unused):
            yield _listed(offered, study, case, "left out")
        explained = {case.problem for case in domain.unused}
        unread = [each for each in domain.problems if each.left_out and each not in explained]
        rows = _rows_of(offered.folder, study, unread)
        for problem in unread:
            row = rows.get((problem.row, problem.path))
            patient, label = (row.patient, row.label) if row else ("", "")
            if self._patient in (None, label_key(patient)):
                place = offered.study, offered.name, problem.row, problem.path
                yield ListedCase(*place, patient, label, "left out", problem.cause)

    def _answers(self, offered: Offered, domain: Domain, splits: Sequence[str]) -> dict[int, dict]:
        if not (self._with_answers and splits):
            return {}
        # They need torch, which takes seconds to load.
        from wardround_client.local.published import published_answers

        try:
            with tempfile.TemporaryDirectory(dir=self._site.root) as scratch:
                folder = Path(scratch) / "published"
                coordinator.download_published(self._site, offered.study, folder)
                return published_answers(self._site, offered, domain, splits, folder, self._on_progress)
        except WardroundError as error:
            self.notes.append(f"{offered.name} is listed without answers. {error.cause}")
            return {}


def _listed(offered: Offered, study: StudyState, case: Case, use: Use) -> ListedCase:
    label, why = study.labels[case.label].name, case.problem.cause if case.problem else None
    return ListedCase(offered.study, offered.name, case.row, case.path, case.patient_id, label, use, why)


def _rows_of(folder: Path, study: StudyState, problems: Sequence[Problem]) -> dict[tuple[int | None, str | None], Row]:
    """The rows that never became cases still name a patient and a label."""
    places = {(problem.row, problem.path) for problem in problems}
    rows = open_listing(folder, study.settings).typed_rows() if places else ()
    return {(row.number, row.shown): row for row in rows if isinstance(row, Row) and (row.number, row.shown) in places}
