"""The DICOM node: answers C-ECHO and C-STORE, from named callers only."""

import logging
import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import IPv6Address, ip_address
from typing import Any

from pydicom import Dataset
from pydicom.uid import ExplicitVRLittleEndian
from pynetdicom import (
    AE,
    ALL_TRANSFER_SYNTAXES,
    AllStoragePresentationContexts,
    VerificationPresentationContexts,
    build_context,
    evt,
)
from pynetdicom.events import Event
from pynetdicom.transport import AssociationServer

from wardround.errors import ImageError, InputError
from wardround.imaging.entries import printable
from wardround_server.api.limits import Allowance
from wardround_server.chores import repeating
from wardround_server.push.answering import Answering
from wardround_server.push.inbox import Inbox
from wardround_server.push.settings import PushSettings
from wardround_server.refusals import TooLarge
from wardround_server.service import OneModel

MAX_OBJECT_BYTES = 512 << 20
MAX_CONNECTIONS = 8
MAX_SILENCE_S = 60
_MAX_PDU_BYTES = 1 << 17
_LOOK_EVERY_S = 0.1
# The first that the caller offers is taken, so nothing is compressed with loss for this node's sake.
_SYNTAXES = list(dict.fromkeys([ExplicitVRLittleEndian, *ALL_TRANSFER_SYNTAXES]))
# Also those that are never classified, since a PACS may give a whole examination up at the first refusal.
_CLASSES = {each.abstract_syntax for each in (*VerificationPresentationContexts, *AllStoragePresentationContexts)}
# PS3.4, B.2.3
_STORED, _OUT_OF_RESOURCES, _CANNOT_UNDERSTAND = 0x0000, 0xA700, 0xC000
# PS3.8, 9.3.4: the result, the source and the reason
_UNKNOWN_CALLER, _UNKNOWN_CALLED = (1, 1, 3), (1, 1, 7)

log = logging.getLogger(__name__)


@contextmanager
def listening(settings: PushSettings, service: OneModel) -> Iterator[None]:
    settings.require_fit(service.studies()[0].settings)
    inbox = Inbox(service.uploads, settings.series)
    answering = Answering(settings, service, inbox)
    try:
        with _serving(settings, inbox), repeating("answer pushed cases", answering.work, _LOOK_EVERY_S):
            yield
    finally:
        lost = inbox.close() + answering.unsent_reports
        if lost:
            log.warning("%d pushed case(s) got no report before the stop. Send them again.", lost)


@contextmanager
def _serving(settings: PushSettings, inbox: Inbox) -> Iterator[None]:
    entity = AE(settings.ae_title)
    entity.maximum_pdu_size = _MAX_PDU_BYTES
    entity.network_timeout = MAX_SILENCE_S
    try:
        server = _Server(entity, settings, inbox)
    except OSError as error:
        cause = f"Cannot listen for DICOM on {settings.listens_on} port {settings.port}: {error.strerror}."
        raise InputError("port_unusable", cause, "Set another host or port in the file of --dicom.") from None
    threading.Thread(target=server.serve_forever, args=[_LOOK_EVERY_S], name="DICOM node", daemon=True).start()
    log.info("Taking DICOM as %s (listening on %s port %d).", settings.ae_title, *server.server_address[:2])
    try:
        yield
    finally:
        server.shutdown()


class _Server(AssociationServer):
    def __init__(self, entity: AE, settings: PushSettings, inbox: Inbox) -> None:
        self._callers = {(caller.ae_title, str(caller.address)) for caller in settings.callers}
        self._inbox = inbox
        self._warnings = Allowance(1, 60)
        handlers: list[Any] = [(evt.EVT_REQUESTED, self._negotiate), (evt.EVT_C_STORE, self._store)]
        address = settings.listens_on, settings.port
        super().__init__(entity, address, settings.ae_title, [], evt_handlers=handlers)

    def get_request(self) -> tuple[socket.socket, tuple[str, int]]:
        accepted, address = super().get_request()
        connection = _MeteredSocket(fileno=accepted.detach())
        connection.settimeout(MAX_SILENCE_S)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection, address

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Not a byte is read from a stranger."""
        address = _plain_address(client_address[0])
        if address not in {known for _, known in self._callers}:
            self._warn(f"Refused a DICOM connection from {address}, which is not among the callers.")
            return False
        if len(self.active_associations) >= MAX_CONNECTIONS:
            self._warn(f"Refused a DICOM connection from {address}, since {MAX_CONNECTIONS} are open.")
            return False
        return True

    def service_actions(self) -> None:
        """pynetdicom would collect the garbage every few seconds, and so hold up predictions."""

    def shutdown(self) -> None:
        """pynetdicom's own works only for a server that it has started."""
        socketserver.TCPServer.shutdown(self)
        self.server_close()
        self.ae.shutdown()

    def _negotiate(self, event: Event) -> None:
        """pynetdicom would admit any known title from any known address."""
        association = event.assoc
        request: Any = association.requestor.primitive
        address = _plain_address(association.requestor.address)
        calling, called = request.calling_ae_title, request.called_ae_title
        if (calling, address) not in self._callers:
            reason, why = _UNKNOWN_CALLER, "which is not among the callers"
        elif called != self.ae_title:
            reason, why = _UNKNOWN_CALLED, f"which called {printable(called)} and not {self.ae_title}"
        else:
            # Only those that are asked for, since pynetdicom would copy all of them for every connection.
            asked_for = {context.abstract_syntax for context in request.presentation_context_definition_list}
            association.acceptor.supported_contexts = [build_context(each, _SYNTAXES) for each in asked_for & _CLASSES]
            return
        self._warn(f"Refused {printable(calling)} at {address}, {why}.")
        association.acse.send_reject(*reason)
        association.kill()

    def _store(self, event: Event) -> Dataset:
        caller = event.assoc.requestor.ae_title
        try:
            self._inbox.receive(caller, event.encoded_dataset())
        except TooLarge as error:
            return self._refusal(caller, _OUT_OF_RESOURCES, error.cause)
        except OSError as error:
            return self._refusal(caller, _OUT_OF_RESOURCES, f"Cannot hold it: {error.strerror}.")
        except ImageError as error:
            return self._refusal(caller, _CANNOT_UNDERSTAND, f"It cannot be used ({error.code}).")
        status = Dataset()
        status.Status = _STORED
        return status

    def _refusal(self, caller: str, code: int, cause: str) -> Dataset:
        self._warn(f"Refused an image from {caller}. {cause}")
        status = Dataset()
        status.Status = code
        status.ErrorComment = cause[:64]
        return status

    def _warn(self, text: str) -> None:
        """The same one at most once a minute, since callers try again and again."""
        if not self._warnings.use(text):
            log.warning("%s", text)


class _MeteredSocket(socket.socket):
    """pynetdicom takes an object of any size into memory. Each gets a reply, so the count starts again with that."""

    _unanswered_bytes = 0

    def recv(self, size: int, flags: int = 0) -> bytes:
        content = super().recv(size, flags)
        self._unanswered_bytes += len(content)
        if self._unanswered_bytes > MAX_OBJECT_BYTES:
            log.warning("Ended a DICOM connection, which sent an object of over %d MiB.", MAX_OBJECT_BYTES >> 20)
            raise ConnectionAbortedError
        return content

    def send(self, content: Any, flags: int = 0) -> int:
        self._unanswered_bytes = 0
        return super().send(content, flags)


def _plain_address(text: str) -> str:
    """A socket for both families writes an IPv4 caller as ::ffff:10.0.0.5."""
    address = ip_address(text)
    return str((isinstance(address, IPv6Address) and address.ipv4_mapped) or address)
