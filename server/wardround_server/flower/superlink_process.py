"""`flower-superlink`, keeping everything in memory and nothing about who may connect.

So no site's reply ever reaches the disk through Flower, and a new SuperLink, in this coordinator or in one that
was restored, knows each node by the id that the node already uses. The names hold for flwr 1.42.0 exactly.
"""

from flwr.common.constant import HEARTBEAT_INTERVAL_INF, NOOP_ACCOUNT_NAME, NOOP_FLWR_AID
from flwr.proto.node_pb2 import NodeInfo
from flwr.server.superlink.linkstate import InMemoryLinkState, linkstate_factory
from flwr.supercore.constant import NodeStatus
from flwr.superlink.cli import flower_superlink

from wardround_server.flower.node_keys import fingerprint, flower_number


class _KeyedState(InMemoryLinkState):
    """The gateway admits only enrolled keys, and knows who is online. Flower's own account of that would keep a
    killed node's successor out for a minute, and throw away the reply of a node whose heartbeat is late.
    """

    def get_node_id_by_public_key(self, public_key: bytes) -> int | None:
        """Flower asks this once it has checked the key's signature."""
        number = flower_number(fingerprint(public_key))
        new = NodeInfo(
            node_id=number,
            public_key=public_key,
            owner_aid=NOOP_FLWR_AID,
            owner_name=NOOP_ACCOUNT_NAME,
            status=NodeStatus.ONLINE,
            online_until=HEARTBEAT_INTERVAL_INF,
        )
        with self.lock:
            return number if self.nodes.setdefault(number, new).public_key == public_key else None

    def activate_node(self, node_id: int, heartbeat_interval: float) -> bool:
        return True

    def acknowledge_node_heartbeat(self, node_id: int, heartbeat_interval: float) -> bool:
        return True

    def deactivate_node(self, node_id: int) -> bool:
        return True


def main() -> None:
    linkstate_factory.InMemoryLinkState = _KeyedState  # type: ignore[misc]
    flower_superlink()
