"""What is asked of the PACS: how many images each series has (C-FIND), and to store a report (C-STORE)."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pydicom import Dataset
from pydicom.uid import UID, ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pynetdicom import AE
from pynetdicom.association import Association
from pynetdicom.status import STATUS_PENDING, STATUS_SUCCESS, STATUS_WARNING, code_to_category

from wardround.imaging.dicom.selection import LOCALISER_NAME
from wardround.imaging.series_rules import SeriesRule
from wardround_server.push.settings import Archive, PushSettings
from wardround_server.refusals import Unavailable

STUDY_ROOT_FIND = UID("1.2.840.10008.5.1.4.1.2.2.1")
_CONNECT_S = 10
_ANSWER_S = 60
_MAX_SERIES = 1000
_WITHOUT_SCANS = {"SR", "PR", "KO", "DOC", "REG", "SEG", "RTSTRUCT", "RTPLAN", "RTDOSE"}
_ASKED_FOR = ("NumberOfSeriesRelatedInstances", "SeriesDescription", "ProtocolName", "Modality", "SeriesNumber")


@dataclass(frozen=True)
class ListedSeries:
    answer: Dataset

    @property
    def uid(self) -> str:
        return str(self.answer.get("SeriesInstanceUID"))

    @property
    def images(self) -> int | None:
        return self._number("NumberOfSeriesRelatedInstances")

    def may_match(self, rule: SeriesRule) -> bool:
        """A PACS need not give every attribute, and one that it leaves out rules nothing out."""
        wanted = {"SeriesDescription": rule.description, "ProtocolName": rule.protocol, "Modality": rule.modality}
        description, protocol, modality = (str(self.answer.get(name, text) or "") for name, text in wanted.items())
        number = self._number("SeriesNumber") if "SeriesNumber" in self.answer else rule.number
        if modality in _WITHOUT_SCANS or LOCALISER_NAME.search(description):
            return False
        return rule.matches(description, protocol, modality, number)

    def _number(self, keyword: str) -> int | None:
        value = self.answer.get(keyword)
        return int(value) if isinstance(value, int) else None


def list_series(settings: PushSettings, study_uid: str, series_uid: str) -> list[ListedSeries]:
    """With no `series_uid`, all of the examination."""
    query = Dataset()
    query.QueryRetrieveLevel = "SERIES"
    query.StudyInstanceUID = study_uid
    query.SeriesInstanceUID = series_uid
    for keyword in _ASKED_FOR:
        setattr(query, keyword, None)
    listed: list[ListedSeries] = []
    with _association(settings, STUDY_ROOT_FIND, "queries (C-FIND)") as association:
        for status, answer in association.send_c_find(query, STUDY_ROOT_FIND):
            if _category(status) == STATUS_SUCCESS:
                return listed
            if _category(status) != STATUS_PENDING or answer is None or len(listed) >= _MAX_SERIES:
                break
            # pydicom parses a value only when it is read, and a bad one must fail here.
            answer.decode()
            listed.append(ListedSeries(answer))
    raise _failed(settings.pacs, f"did not finish a query ({_described(status)})")


def store(settings: PushSettings, report: Dataset) -> None:
    with _association(settings, report.SOPClassUID, "structured reports") as association:
        status = association.send_c_store(report)
    if _category(status) not in (STATUS_SUCCESS, STATUS_WARNING):
        raise _failed(settings.pacs, f"did not store the report ({_described(status)})")


@contextmanager
def _association(settings: PushSettings, service: UID, what: str) -> Iterator[Association]:
    pacs = settings.pacs
    entity = AE(settings.ae_title)
    entity.connection_timeout = entity.acse_timeout = _CONNECT_S
    entity.dimse_timeout = entity.network_timeout = _ANSWER_S
    entity.add_requested_context(service, [ExplicitVRLittleEndian, ImplicitVRLittleEndian])
    try:
        association = entity.associate(pacs.host, pacs.port, ae_title=pacs.ae_title)
    except OSError as error:
        raise _failed(pacs, f"cannot be reached ({error.strerror})") from None
    if not association.is_established:
        is_refused = association.is_rejected or association.rejected_contexts
        raise _failed(pacs, f"takes no {what} from {settings.ae_title}" if is_refused else "cannot be reached")
    try:
        yield association
    except Exception as error:
        # Its text may quote a patient's data.
        raise _failed(pacs, f"and this node do not understand each other ({type(error).__name__})") from None
    finally:
        association.release()


def _category(status: Dataset) -> str | None:
    return code_to_category(status.Status) if "Status" in status else None


def _described(status: Dataset) -> str:
    return f"status 0x{status.Status:04X}" if "Status" in status else "it broke off or fell silent"


def _failed(pacs: Archive, what: str) -> Unavailable:
    cause = f"The PACS {pacs.ae_title} at {pacs.host} port {pacs.port} {what}."
    return Unavailable("pacs_failed", cause, "Check [pacs], and that the PACS lets this node query and store.")
