"""An HTTP CONNECT proxy on loopback. Whatever name it is asked for, it connects to that port on loopback."""

import asyncio
import ssl
import threading
from contextlib import suppress

import trustme

from tests.end_to_end.relay import copy
from tests.site.hospital import NAME, serving_context


class Proxy:
    """Its own authority signs the proxy's address if it is `secure`, and the coordinator's name if it `inspects`."""

    def __init__(self, folder, secure=False, inspects=False, status="200 OK"):
        authority, self.ca_file = trustme.CA(), folder / "proxy-ca.pem"
        authority.cert_pem.write_to_path(self.ca_file)
        self._tls, self._inspects, self._status = serving_context(authority, "127.0.0.1", NAME), inspects, status
        self.seen = bytearray()
        self._loop = asyncio.new_event_loop()
        starting = asyncio.start_server(self._tunnel, "127.0.0.1", 0, ssl=self._tls if secure else None)
        self._server = self._loop.run_until_complete(starting)
        self.url = f"http{'s' * secure}://user:password@127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._server.close)

    async def _tunnel(self, from_site, to_site):
        with suppress(OSError, asyncio.IncompleteReadError):
            self.seen += (head := await from_site.readuntil(b"\r\n\r\n"))
            port = int(head.split()[1].rpartition(b":")[2])
            onward = ssl._create_unverified_context() if self._inspects else None
            answers, upstream = await asyncio.open_connection("127.0.0.1", port, ssl=onward)
            to_site.write(f"HTTP/1.1 {self._status}\r\nContent-Length: 0\r\n\r\n".encode())
            if self._inspects:
                await to_site.start_tls(self._tls)
            await asyncio.gather(copy(from_site, upstream, self.seen), copy(answers, to_site, bytearray()))
        to_site.close()
