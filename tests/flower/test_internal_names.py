"""All that wardround takes from Flower beyond its public API. Go through this list before changing Flower's version."""

import ast
import inspect
import pkgutil
import re
from pathlib import Path

import flwr
import pytest
from flwr.app import Message, RecordDict
from flwr.server.superlink.linkstate import InMemoryLinkState
from flwr.supercore.protobuf.client import ProtobufClient
from flwr.superlink.grid import HttpGrid

ROOT = Path(__file__).parents[2]
PUBLIC = ("flwr.app", "flwr.clientapp")
INTERNAL = {
    "client/wardround_client/flower/node.py": {
        "flwr.app.message": "remove_content_from_message",
        "flwr.common.serde": "message_to_proto",
        "flwr.proto": "fleet_pb2 node_pb2",
        "flwr.supercore.inflatable.inflatable_object": "get_all_nested_objects get_object_tree no_object_id_recompute",
        "flwr.supercore.inflatable.inflatable_protobuf_utils": (
            "make_confirm_message_received_fn_protobuf make_pull_object_fn_protobuf make_push_object_fn_protobuf"
        ),
        "flwr.supercore.inflatable.inflatable_utils": "pull_and_inflate_object_from_tree push_objects",
        "flwr.supercore.primitives.asymmetric": "public_key_to_bytes",
        "flwr.supernode.fleet_http_client": "FleetHttpClient",
        "flwr.supernode.node_auth_http_interceptor": "NodeAuthHttpInterceptor",
    },
    "server/wardround_server/flower/superlink.py": {
        "flwr.app.message": "make_message",
        "flwr.cli.build": "build_fab_from_files",
        "flwr.common.constant": "HEARTBEAT_INTERVAL_INF NOOP_ACCOUNT_NAME NOOP_FLWR_AID SUPERLINK_NODE_ID ErrorCode",
        "flwr.common.serde": "run_from_proto",
        "flwr.proto": "control_pb2 fleet_pb2 heartbeat_pb2 message_pb2 runtime_pb2",
        "flwr.proto.fab_pb2": "Fab GetFabRequest",
        "flwr.proto.node_pb2": "NodeInfo",
        "flwr.proto.run_pb2": "GetRunRequest",
        "flwr.server.superlink.linkstate": "InMemoryLinkState linkstate_factory",
        "flwr.supercore.constant": "FLEET_HTTP_PUBLIC_KEY_HEADER NodeStatus TaskType",
        "flwr.supercore.control": "ControlHttpClient",
        "flwr.supercore.error": "ApiErrorCode",
        "flwr.supercore.interceptors": "RuntimeTokenHttpInterceptor SuperExecAuthHttpInterceptor",
        "flwr.supercore.runtime": "RuntimeHttpClient",
        "flwr.superlink.cli": "flower_superlink",
        "flwr.superlink.grid": "HttpGrid",
    },
}


def internal_imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name.startswith("flwr"))
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("flwr") and node.module not in PUBLIC:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def listed(file):
    return {f"{module}.{name}" for module, names in INTERNAL[file].items() for name in names.split()}


def test_one_module_a_side_imports_exactly_the_listed_names():
    sources = [
        path for package in ("shared", "client", "server", "cli") for path in ROOT.glob(f"{package}/ward*/**/*.py")
    ]
    found = {str(path.relative_to(ROOT)): set(internal_imports(path)) for path in sources}
    assert {file: names for file, names in found.items() if names} == {file: listed(file) for file in INTERNAL}


@pytest.mark.parametrize("file", INTERNAL)
def test_the_pinned_flower_has_the_listed_names(file):
    assert f'"flwr=={flwr.__version__}"' in (ROOT / "pyproject.toml").read_text()
    assert [name for name in listed(file) if pkgutil.resolve_name(name) is None] == []


def test_the_private_parts_that_are_replaced_are_as_expected():
    with ProtobufClient("http://127.0.0.1") as client:
        assert set(vars(client)) == {"_base_url", "_client", "_interceptors", "_retry_invoker"}
    assert "_client" in vars(HttpGrid(token="unused"))
    metadata = flwr.app.Metadata(1, "id", 1, 2, "", "", 0.0, 1.0, "query")
    assert vars(Message(RecordDict(), metadata=metadata).metadata)["_message_id"] == "id"
    overridden = "get_node_id_by_public_key", "activate_node", "acknowledge_node_heartbeat", "deactivate_node"
    assert set(overridden) <= set(vars(InMemoryLinkState))
    command = inspect.getmodule(pkgutil.resolve_name("flwr.superlink.cli:flower_superlink"))
    assert re.search(r"^import uvicorn$(?s:.*)^ +uvicorn\.run\(", inspect.getsource(command), re.MULTILINE)
