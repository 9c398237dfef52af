"""The coordinator's REST API, as one typed method for each route."""

import hashlib
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from pydantic import TypeAdapter, ValidationError
from tenacity import retry, retry_if_exception_type, stop_after_attempt, stop_after_delay, wait_exponential, wait_fixed

from wardround.errors import InputError, MismatchError, Unreachable
from wardround.files import StrPath, atomic_folder, new_folder, write_atomically
from wardround.interface import Inputs, Picks, rules_of, sources_of
from wardround.protocol.base import describe
from wardround.protocol.domains import Confirmation, DomainOffer
from wardround.protocol.enrolment import Enrolled, Enrolment
from wardround.protocol.evaluations import EvaluationView
from wardround.protocol.labels import Label, NewLabel
from wardround.protocol.results import Prediction
from wardround.protocol.study import BACKBONE_FOLDER, NO_BACKBONE, Study
from wardround.protocol.tasks import StudyState
from wardround.protocol.views import (
    AuditEntry,
    BackboneFile,
    Confirmed,
    DailyCounts,
    DomainView,
    InvitationView,
    IssuedToken,
    OpenInvitation,
    Pruned,
    Revocation,
    RoundView,
    SiteView,
    StudyView,
    TokenView,
    Tombstone,
    VersionView,
    Withdrawal,
)
from wardround.rest.connection import Connection, OnBytes

if TYPE_CHECKING:
    from wardround.imaging.upload import Upload
    from wardround.prediction.result import Result

Answer = TypeVar("Answer")

_PAGE = 200
_POLL_S = 0.3
_JSON = {"Content-Type": "application/json"}
# Only for requests that change nothing, since one that got no answer may still have had its effect.
_NO_ANSWER = retry_if_exception_type(Unreachable)
_outlasting_a_drop = retry(retry=_NO_ANSWER, wait=wait_exponential(), stop=stop_after_attempt(4), reraise=True)
_outlasting_a_restart = retry(retry=_NO_ANSWER, wait=wait_fixed(1), stop=stop_after_delay(60), reraise=True)
_outlasting_both = retry(
    retry=_NO_ANSWER, wait=wait_fixed(2), stop=stop_after_attempt(4) & stop_after_delay(60), reraise=True
)
_reader: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


class Client:
    """A coordinator, as `wardround.connect` opens it. Any number of threads may use it at once.

    Answers are frozen models from `wardround.protocol`, without the fields that a newer coordinator adds. Every
    failure is a `WardroundError`. The token's role decides which methods are allowed.
    """

    def __init__(self, connection: Connection) -> None:
        self.url = connection.url
        self._connection = connection
        self._settings: dict[str, Study] = {}

    def __repr__(self) -> str:
        return f"<wardround.Client: {self.url}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    # Studies and labels

    def studies(self, archived: bool = False) -> list[StudyView]:
        """With `archived`, those too."""
        return self._ask(list[StudyView], "GET", route("studies"), params={"archived": True} if archived else {})

    def archive_study(self, name: str, archived: bool = True) -> StudyView:
        return self._ask(StudyView, "PUT", route("studies", name, "archive"), json={"archived": archived})

    def study(self, name: str) -> StudyView:
        return self._ask(StudyView, "GET", route("studies", name))

    def create_study(self, settings: Study) -> StudyView:
        return self._ask(StudyView, "POST", route("studies"), json=settings.model_dump(mode="json"))

    @_outlasting_a_drop
    def labels(self, study: str) -> list[Label]:
        return self._ask(list[Label], "GET", route("studies", study, "labels"))

    def add_labels(self, study: str, labels: Sequence[NewLabel | str]) -> list[Label]:
        """The whole list afterwards. A name that is already there gains the new aliases and code."""
        fields = set(NewLabel.model_fields)
        new = [label if isinstance(label, str) else label.model_dump(include=fields) for label in labels]
        return self._ask(list[Label], "POST", route("studies", study, "labels"), json={"labels": new})

    def correct_label(self, study: str, label_id: int, label: NewLabel) -> list[Label]:
        """Replaces the label's name, aliases and code. After a new name, every site must approve again."""
        body = label.model_dump(include=set(NewLabel.model_fields))
        return self._ask(list[Label], "PUT", route("studies", study, "labels", label_id), json=body)

    # Sites and their domains

    def sites(self) -> list[SiteView]:
        return self._ask(list[SiteView], "GET", route("sites"))

    def invite(self, site: str, days: float = 7) -> InvitationView:
        return self._ask(InvitationView, "POST", route("invitations"), json={"site": site, "expires_in_days": days})

    def invitations(self) -> list[OpenInvitation]:
        return self._ask(list[OpenInvitation], "GET", route("invitations"))

    def cancel_invitation(self, site: str) -> OpenInvitation:
        return self._ask(OpenInvitation, "DELETE", route("invitations", site))

    def revoke_site(self, site: str) -> Revocation:
        return self._ask(Revocation, "DELETE", route("sites", site))

    def confirm_site(self, site: str, confirmation: Confirmation | None = None) -> Confirmed:
        """Says what the site has withdrawn; by default, nothing. After a restore, rounds wait for this."""
        content = body_of(confirmation or Confirmation())
        return self._ask(Confirmed, "POST", route("sites", site, "confirm"), content=content, headers=_JSON)

    def domains(self, study: str) -> list[DomainView]:
        return self._ask(list[DomainView], "GET", route("studies", study, "domains"))

    def withdraw(self, study: str, site: str, domain: str | None = None) -> Withdrawal:
        """Takes one domain of `site` out of the model, or all of them. This cannot be undone."""
        body = {"site": site, "domain": domain}
        return self._ask(Withdrawal, "POST", route("studies", study, "withdrawals"), json=body)

    # A site's own calls

    def enrol(self, enrolment: Enrolment) -> Enrolled:
        return self._ask(Enrolled, "POST", route("sites"), content=body_of(enrolment), headers=_JSON)

    def study_to_approve(self, name: str) -> StudyState:
        """The study, refused if it has a setting that this release does not know: nobody can consent to that."""
        view = self._ask(dict[str, object], "GET", route("studies", name))
        try:
            return StudyState.model_validate({field: view.get(field) for field in StudyState.model_fields})
        except ValidationError as error:
            raise _unreadable(f"the study {name}", error) from None

    def offer_domain(self, study: str, offer: DomainOffer) -> DomainView:
        path = route("studies", study, "domains", offer.name)
        return self._ask(DomainView, "PUT", path, content=body_of(offer), headers=_JSON)

    def withdraw_own_domain(self, study: str, name: str) -> Withdrawal:
        return self._ask(Withdrawal, "DELETE", route("studies", study, "domains", name))

    # Rounds

    def rounds(self, study: str) -> list[RoundView]:
        return self._every(list[RoundView], route("studies", study, "rounds"), "number")

    def round(self, study: str, number: int) -> RoundView:
        return self._ask(RoundView, "GET", route("studies", study, "rounds", number))

    def start_round(self, study: str, domains: Sequence[str], key: str | None = None) -> RoundView:
        """Queues a round in which `domains`, each as SITE/DOMAIN, arrive. The same `key` again starts no second one."""
        headers = {"Idempotency-Key": key.strip().encode("unicode_escape").decode()} if key else None
        body = {"domains": list(domains)}
        return self._ask(RoundView, "POST", route("studies", study, "rounds"), json=body, headers=headers)

    def start_rebuild(self, study: str) -> RoundView:
        return self._ask(RoundView, "POST", route("studies", study, "rebuilds"))

    def start_thresholds(
        self, study: str, sensitivities: Mapping[str, float | None] | None = None, sets_by_class: bool | None = None
    ) -> RoundView:
        """Queues a round that fits operating points, such as {"melanoma": 0.95}. None removes one."""
        body = {"sensitivities": dict(sensitivities or {}), "sets_by_class": sets_by_class}
        return self._ask(RoundView, "POST", route("studies", study, "thresholds"), json=body)

    def start_evaluation(self, study: str, number: int, domains: Sequence[str] = ()) -> RoundView:
        """Queues a round that scores a version at these `domains`, or else at its own and earlier validators."""
        body = {"domains": list(domains)}
        return self._ask(RoundView, "POST", route("studies", study, "models", number, "evaluation"), json=body)

    def cancel_round(self, study: str, number: int) -> RoundView:
        return self._ask(RoundView, "POST", route("studies", study, "rounds", number, "cancel"))

    def follow_round(self, study: str, number: int) -> Iterator[RoundView]:
        """The round as it stands, three times a second, and last as it ended. Outlasts a coordinator's restart."""
        round_ = self.round(study, number)
        look_again = _outlasting_a_restart(self.round)
        while not round_.has_ended:
            yield round_
            time.sleep(_POLL_S)
            round_ = look_again(study, number)
        yield round_

    def wait_for_round(self, study: str, number: int) -> RoundView:
        """The round once it has ended, in whichever state."""
        return next(round_ for round_ in self.follow_round(study, number) if round_.has_ended)

    # Model versions

    def versions(self, study: str) -> list[VersionView | Tombstone]:
        return self._every(list[VersionView | Tombstone], route("studies", study, "models"), "version")

    def version(self, study: str, number: int | None = None) -> VersionView:
        """Without a `number`, the published version."""
        number = number or self.study(study).published_version
        if not number:
            cause = f"The study {study} has no published version."
            raise InputError("no_published_model", cause, f"Name one from `wardround model list {study}`.")
        return self._ask(VersionView, "GET", route("studies", study, "models", number))

    def evaluation(self, study: str, number: int) -> EvaluationView:
        return self._ask(EvaluationView, "GET", route("studies", study, "models", number, "evaluation"))

    def download_report(self, study: str, number: int, file: StrPath) -> None:
        """Saves a version's card as one web page that needs nothing else. A file of that name is replaced."""
        page = self._connection.read(route("studies", study, "models", number, "card"))
        try:
            write_atomically(Path(file).expanduser(), page)
        except OSError as error:
            cause = f"Cannot write the report to {file}: {error.strerror}."
            raise InputError("file_unwritable", cause, "Name another file with --to.") from None

    def publish(self, study: str, number: int, override_reason: str | None = None) -> VersionView:
        """A rejected version needs an `override_reason`, which goes into the audit log."""
        path = route("studies", study, "models", number, "publish")
        return self._ask(VersionView, "POST", path, json={"override_reason": override_reason})

    def purge(self, study: str, number: int) -> Tombstone:
        return self._ask(Tombstone, "POST", route("studies", study, "models", number, "purge"))

    def prune(self, study: str, keep: int = 5, days: int = 30, dry_run: bool = False) -> list[int]:
        """Purges the versions over `days` old, but for those in use and the `keep` last published before them."""
        rule = {"keep": keep, "days": days, "dry_run": dry_run}
        return self._ask(Pruned, "POST", route("studies", study, "prunings"), json=rule).versions

    def download(
        self, study: str, folder: StrPath, number: int | None = None, *, with_backbone: bool = False
    ) -> VersionView:
        """Saves a version in the new `folder`, whole or not at all, for `wardround.load`.

        `with_backbone` makes a folder that predicts on a machine with no internet.
        """
        version = self.version(study, number)
        with new_folder(folder) as partial:
            self._download_files(study, version.version, partial)
            _require_hash(partial / "model.safetensors", version.weights_sha256)
            if with_backbone and version.study.settings.backbone != NO_BACKBONE:
                self.download_backbone(version.study, partial / BACKBONE_FOLDER)
        return version

    @_outlasting_both
    def download_backbone(self, study: StudyState, folder: Path, on_bytes: OnBytes | None = None) -> None:
        """Saves the backbone in the new `folder`, if it has the hash that the `study` pins."""
        from wardround.model.vit.backbone import holds_backbone

        path = route("studies", study.settings.name, "backbone")
        with atomic_folder(folder) as partial:
            for name in self._ask(list[BackboneFile], "GET", path):
                self._connection.download(f"{path}/{name}", partial / name, on_bytes)
            if not holds_backbone(partial, study.backbone_sha256):
                raise MismatchError(
                    "backbone_mismatch",
                    f"The coordinator sent another backbone than the study's (SHA-256 {study.backbone_sha256[:12]}).",
                    "Try again. If it happens again, tell the coordinator.",
                )

    def download_for_site(self, study: str, folder: StrPath) -> None:
        """The published version. A site may have its files, and no more, once it has offered a domain to the study."""
        number = self.study(study).published_version
        if not number:
            cause = f"The study {study} has no published version."
            raise InputError("no_published_model", cause, "Try again when its coordinator has run a round.")
        with new_folder(folder) as partial:
            self._download_files(study, number, partial)

    def _download_files(self, study: str, number: int, folder: Path) -> None:
        for name in ("manifest.json", "model.safetensors"):
            self._connection.download(route("studies", study, "models", number, "files", name), folder / name)

    # Predictions

    def predict(
        self,
        study: str,
        inputs: Inputs,
        *,
        mask: StrPath | None = None,
        heat_map: bool = False,
        pick: Picks | None = None,
    ) -> Prediction:
        """One case, given as to `Model.predict`. Its pixels and geometry are sent, and no name or header."""
        from wardround.imaging.upload import for_upload

        if study not in self._settings:
            self._settings[study] = _outlasting_a_drop(self.study)(study).settings
        settings = self._settings[study]
        sources, rules = sources_of(settings, inputs), rules_of(settings, pick)
        upload = for_upload(settings, sources, None if mask is None else Path(mask), rules)
        return self.predict_upload(study, upload, heat_map=heat_map)

    def predict_many(
        self, study: str, cases: StrPath, *, jobs: int | None = None, pick: Picks | None = None
    ) -> list["Result"]:
        """A result for each case of a folder or a sheet, as from `Model.predict_many`."""
        from wardround.prediction.batch import predict_many
        from wardround.prediction.classifiers import Online

        return predict_many(Online(self, study), Path(cases).expanduser(), pick or {}, jobs)

    @_outlasting_a_drop
    def predict_upload(self, study: str, upload: "Upload", *, heat_map: bool = False) -> Prediction:
        """One case that `for_upload` has read."""
        path = route("studies", study, "predictions")
        answer = self._ask(Prediction, "POST", path, files=upload.files, params={"heat_map": True} if heat_map else {})
        return answer.model_copy(update={"notes": (*upload.notes, *answer.notes)})

    def unfamiliar(self, study: str, days: int = 90) -> list[DailyCounts]:
        """How many cases were classified, and how many of them were unfamiliar, for each day and version."""
        return self._ask(list[DailyCounts], "GET", route("studies", study, "unfamiliar"), params={"days": days})

    # Tokens and the audit log

    def tokens(self) -> list[TokenView]:
        return self._ask(list[TokenView], "GET", route("tokens"))

    def create_token(self, name: str, role: str, study: str | None = None, days: float = 365) -> IssuedToken:
        """`role` is clinician, coordinator or admin. With a `study`, the token works for that one alone."""
        body = {"name": name, "role": role, "study": study, "expires_in_days": days}
        return self._ask(IssuedToken, "POST", route("tokens"), json=body)

    def revoke_token(self, token_id: int) -> TokenView:
        return self._ask(TokenView, "DELETE", route("tokens", token_id))

    def audit(self, after: int = 0) -> list[AuditEntry]:
        """The entries with an id above `after`, oldest first."""
        return self._every(list[AuditEntry], route("audit"), "id", after)

    def _ask(self, kind: type[Answer], method: str, path: str, **options: Any) -> Answer:
        content = self._connection.request(method, path, **options)
        try:
            return _reader(kind).validate_python(content, extra="ignore")
        except ValidationError as error:
            raise _unreadable(f"the coordinator's answer to {path}", error) from None

    def _every(self, kind: type[list[Answer]], path: str, order: str, after: int = 0) -> list[Answer]:
        """All of a list that comes in pages, sorted by its field `order`."""
        items: list[Answer] = []
        while True:
            page = self._ask(kind, "GET", path, params={"after": after, "limit": _PAGE})
            items += page
            if len(page) < _PAGE:
                return items
            after = getattr(page[-1], order)


def route(*parts: object) -> str:
    """`route("studies", name)` is `/v1/studies/NAME`. A typed name cannot lead to another route."""
    for part in map(str, parts):
        if not re.fullmatch(r"\w[\w.-]*", part, re.ASCII):
            remedy = "A name has only letters, digits, dots, hyphens and underscores."
            raise InputError("name_invalid", f'"{part}" is not a name.', remedy)
    return "/v1/" + "/".join(map(str, parts))


def body_of(message: Enrolment | DomainOffer | Confirmation) -> bytes:
    """The exact bytes in which a site's message travels, which the site logs before they leave."""
    return message.model_dump_json(exclude_defaults=isinstance(message, DomainOffer)).encode()


def _unreadable(what: str, error: ValidationError) -> MismatchError:
    cause = f"This release cannot read {what}: {describe(error.errors())}."
    return MismatchError("protocol_mismatch", cause, "Install the coordinator's wardround release.")


def _require_hash(weights: Path, sha256: str) -> None:
    if hashlib.sha256(weights.read_bytes()).hexdigest() != sha256:
        raise MismatchError(
            "model_damaged",
            "The downloaded weights do not match the hash in their manifest.",
            "Try again. If it happens again, ask the coordinator to restore the version from a backup.",
        )
