"""The site as a Flower node: it takes messages from the coordinator's Fleet API, and hands them to one `ClientApp`.

A stock SuperNode would fetch and run the code that comes with a run, listen on a port, and follow redirects to hosts
inside the hospital. This does none of that. It holds every use of Flower's internal names at a site, for flwr 1.42.0.
"""

import logging
import threading
import time
from contextlib import closing, suppress
from typing import cast

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from flwr.app import Context, Message, RecordDict
from flwr.app.message import remove_content_from_message
from flwr.clientapp import ClientApp
from flwr.common.serde import message_to_proto
from flwr.proto import fleet_pb2, node_pb2
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree, no_object_id_recompute
from flwr.supercore.inflatable.inflatable_protobuf_utils import (
    make_confirm_message_received_fn_protobuf,
    make_pull_object_fn_protobuf,
    make_push_object_fn_protobuf,
)
from flwr.supercore.inflatable.inflatable_utils import pull_and_inflate_object_from_tree, push_objects
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor
from tenacity import (
    RetryCallState,
    RetryError,
    Retrying,
    retry,
    retry_if_exception_type,
    stop_after_attempt,
    stop_when_event_set,
    wait_exponential,
)

from wardround.errors import WardroundError
from wardround.rest.proxies import open_http
from wardround_client.coordinator import trust_in
from wardround_client.flower.client_app import Release, answer
from wardround_client.state import SiteState

# The coordinator holds a pull that finds nothing for 20 s.
_CALL_S = 30
_SIGN_OFF_S = 3
_PAUSE_S = 0.2
# A coordinator that has just started waits 45 s for its sites.
_LONGEST_PAUSE_S = 15

_CONNECTED = "Connected to the coordinator."
_UNREACHABLE = "The coordinator does not answer. Trying again; if this lasts, run `wardround site doctor`."
_UNTRUSTED = "The coordinator's certificate is not trusted. `wardround site doctor` says why."
_REDIRECTED = "The coordinator's address answers with a redirect, which a site never follows. Ask the coordinator why."
_REFUSALS: dict[int, str] = {
    httpx.codes.UNAUTHORIZED: (
        "The coordinator refuses this site's signature. Check this machine's clock, which may be at most 5 s fast or "
        "5 min slow. If it is right, ask for a new invitation."
    ),
    httpx.codes.PRECONDITION_FAILED: (
        "The coordinator has withdrawn this site's key. Ask for a new invitation, and join again."
    ),
}

# One dropped connection should not cost all the parts of a large message.
_outlasting_a_drop = retry(
    retry=retry_if_exception_type(httpx.TransportError), stop=stop_after_attempt(3), reraise=True
)

log = logging.getLogger(__name__)


class _Fleet(FleetHttpClient):
    """Flower's client on the site's own HTTP client, which follows no redirect."""

    def __init__(self, state: SiteState) -> None:
        membership = state.membership()
        key = cast(ec.EllipticCurvePrivateKey, load_ssh_private_key(state.key_file.read_bytes(), None))
        self._public_key = public_key_to_bytes(key.public_key())
        self._base_url = membership.url
        self._client = open_http(membership.url, trust_in(membership), timeout=_CALL_S, follow_redirects=False)
        self._interceptors = (NodeAuthHttpInterceptor(key, key.public_key()),)
        self._retry_invoker = None
        self._node = node_pb2.Node()

    def sign_on(self) -> None:
        request = fleet_pb2.ActivateNodeRequest(public_key=self._public_key, heartbeat_interval=_CALL_S)
        self._node.node_id = self.ActivateNode(request).node_id

    def sign_off(self) -> None:
        """Tells the coordinator not to wait for this site. It also ends a pull that is being held."""
        with suppress(httpx.HTTPError, RuntimeError, ValueError):
            self._client.timeout = httpx.Timeout(_SIGN_OFF_S)
            self.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=self._node.node_id))

    def receive(self) -> Message | None:
        response = self.PullMessages(fleet_pb2.PullMessagesRequest(node=self._node))
        if not response.messages_list:
            return None
        tree = response.message_object_trees[0]
        run_id = response.messages_list[0].metadata.run_id
        pull = make_pull_object_fn_protobuf(self.PullObject, self._node, run_id)
        confirm = make_confirm_message_received_fn_protobuf(self.ConfirmMessageReceived, self._node, run_id)
        message = pull_and_inflate_object_from_tree(
            tree, _outlasting_a_drop(pull), confirm, return_type=Message, max_time=_CALL_S
        )
        # A message's id is the hash of its content, so it does not travel inside it.
        message.metadata.__dict__["_message_id"] = tree.object_id
        return message

    def send(self, reply: Message) -> None:
        with no_object_id_recompute():
            reply.metadata.__dict__["_message_id"] = reply.object_id
            request = fleet_pb2.PushMessagesRequest(
                node=self._node,
                messages_list=[message_to_proto(remove_content_from_message(reply))],
                message_object_trees=[get_object_tree(reply)],
            )
            response = self.PushMessages(request)
            push = make_push_object_fn_protobuf(self.PushObject, self._node, reply.metadata.run_id, response.session_id)
            push_objects(
                get_all_nested_objects(reply),
                _outlasting_a_drop(push),
                object_ids_to_push=set(response.objects_to_push),
            )


class Node:
    """Stays connected and answers one message at a time. The coordinator sends again whatever is lost on the way.

    `connected_since` is on the monotonic clock, and None while there is no connection.
    """

    def __init__(self, state: SiteState, app: ClientApp, release: Release) -> None:
        self.connected_since: float | None = None
        self._state = state
        self._app = app
        self._release = release
        self._fleet: _Fleet | None = None
        self._news = ""
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._stay_connected, name="node", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._fleet and self.connected_since:
            self._fleet.sign_off()
            self._thread.join(_SIGN_OFF_S)
        self._show_connected(False)

    def _stay_connected(self) -> None:
        patiently = Retrying(
            wait=wait_exponential(multiplier=0.5, exp_base=1.5, max=_LONGEST_PAUSE_S),
            stop=stop_when_event_set(self._stopping),
            sleep=self._pause,
            before_sleep=self._note_failure,
        )
        while not self._stopping.is_set():
            with suppress(RetryError), closing(patiently(self._connect)) as fleet:
                self._serve(fleet)

    def _pause(self, seconds: float) -> None:
        self._stopping.wait(seconds)

    def _connect(self) -> _Fleet:
        """Reads the site's files anew, since `site join` may have changed its key or the address."""
        if self._stopping.is_set():
            raise ConnectionAbortedError
        fleet = _Fleet(self._state)
        try:
            fleet.sign_on()
        except Exception:
            fleet.close()
            raise
        return fleet

    def _serve(self, fleet: _Fleet) -> None:
        self._fleet = fleet
        self.connected_since = time.monotonic()
        self._note(_CONNECTED)
        try:
            while not self._stopping.is_set():
                self._answer_next(fleet)
            fleet.sign_off()
        except Exception as error:
            # Such as a reply to a run that has ended. Connecting again shows whether more is wrong.
            is_routine = isinstance(error, httpx.HTTPError)
            log.log(logging.DEBUG if is_routine else logging.WARNING, "A message was lost on the way: %r", error)
            self.connected_since = None
            self._pause(_PAUSE_S if is_routine else _SIGN_OFF_S)

    def _answer_next(self, fleet: _Fleet) -> None:
        message = fleet.receive()
        if message is None or self._stopping.is_set():
            self._pause(_PAUSE_S)
            return
        context = Context(message.metadata.run_id, message.metadata.dst_node_id, {}, RecordDict(), {})
        fleet.send(answer(self._app, self._release, message, context))

    def _note_failure(self, tries: RetryCallState) -> None:
        self._note(_explain(tries.outcome.exception() if tries.outcome else None))

    def _note(self, news: str) -> None:
        if news != self._news and not self._stopping.is_set():
            self._news = news
            log.log(logging.INFO if news == _CONNECTED else logging.WARNING, "%s", news)
            self._show_connected(news == _CONNECTED)

    def _show_connected(self, is_connected: bool) -> None:
        """For `site status`. A full disk is no reason to drop the connection."""
        file = self._state.connected_file
        with suppress(OSError):
            if is_connected:
                file.parent.mkdir(exist_ok=True)
                file.touch()
            else:
                file.unlink()


def _explain(error: BaseException | None) -> str:
    if isinstance(error, httpx.HTTPStatusError):
        status = error.response.status_code
        return _REDIRECTED if error.response.is_redirect else _REFUSALS.get(status, _UNREACHABLE)
    if isinstance(error, httpx.HTTPError):
        return _UNTRUSTED if "CERTIFICATE_VERIFY_FAILED" in str(error) else _UNREACHABLE
    if isinstance(error, WardroundError):
        return str(error)
    return f"The site cannot connect ({error!r}). Trying again; if this lasts, run `wardround site doctor`."
