"""Debian's Orthanc, with a password and behind a TLS front. Its own TLS crashes in Debian 12."""

import json
import secrets
import select
import socket
import socketserver
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import trustme

from tests.reports.programs import program, require
from tests.server.harness import wait_for

PLUGIN = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")


@contextmanager
def started(root):
    command, password = program("Orthanc", "orthanc"), secrets.token_hex()
    require(PLUGIN.exists(), "orthanc-dicomweb")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # It has no setting for the address to listen on, so it is told to refuse all but loopback.
    network = {"HttpPort": port, "RemoteAccessAllowed": False, "DicomServerEnabled": False, "HttpThreadsCount": 4}
    access = {"AuthenticationEnabled": True, "RegisteredUsers": {"ward": password}}
    storage = {"StorageDirectory": str(root), "IndexDirectory": str(root), "Plugins": [str(PLUGIN)]}
    (root / "orthanc.json").write_text(json.dumps(network | access | storage))
    with (root / "log").open("w") as log:
        process = subprocess.Popen([command, root / "orthanc.json"], stdout=log, stderr=log)
    try:
        wait_for(lambda: "has started" in (root / "log").read_text() or process.poll() is not None, "Orthanc")
        assert process.poll() is None, (root / "log").read_text()
        rest = httpx.Client(base_url=f"http://127.0.0.1:{port}", auth=("ward", password), trust_env=False, timeout=60)
        with rest, _tls_front(port, root / "ca.pem") as url:
            yield SimpleNamespace(rest=rest, url=f"{url}/dicom-web", ca_file=root / "ca.pem", password=password)
    finally:
        process.terminate()
        process.wait()


@contextmanager
def _tls_front(port, ca_file):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.cert_pem.write_to_path(ca_file)
    authority.issue_cert("127.0.0.1").configure_cert(context)

    def relay(connection, *_):
        with (
            suppress(OSError),
            context.wrap_socket(connection, server_side=True) as outer,
            socket.create_connection(("127.0.0.1", port)) as inner,
        ):
            other = {outer: inner, inner: outer}
            while content := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(content)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), relay) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"https://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
