"""Stands between the sites and the coordinator, on loopback, and keeps every byte that a site sends."""

import asyncio
import socket
import ssl
import threading
from contextlib import suppress

import h11


class Relay:
    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"https://127.0.0.1:{self._listener.getsockname()[1]}"
        self.streams = []
        self._loop = asyncio.new_event_loop()

    def start(self, coordinator_state, port):
        """It shows the sites the coordinator's own certificate."""
        serving = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        serving.load_cert_chain(coordinator_state / "server.key")
        self._port, self._trust = port, ssl.create_default_context(cafile=coordinator_state / "ca.pem")
        self._server = self._loop.run_until_complete(asyncio.start_server(self._pass, sock=self._listener, ssl=serving))
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def stop(self):
        self._loop.call_soon_threadsafe(self._server.close)

    def requests(self):
        """The method, path and body of each request."""
        for stream in self.streams:
            rest = bytes(stream)
            while rest:
                parser, body = h11.Connection(h11.SERVER), b""
                parser.receive_data(rest)
                head = parser.next_event()
                while isinstance(event := parser.next_event(), h11.Data):
                    body += event.data
                if event is h11.NEED_DATA:
                    break
                yield head.method.decode(), head.target.decode(), body
                rest = parser.trailing_data[0]

    async def _pass(self, from_site, to_site):
        self.streams.append(sent := bytearray())
        try:
            answers, upstream = await asyncio.open_connection("127.0.0.1", self._port, ssl=self._trust)
        except OSError:
            to_site.close()
            return
        await asyncio.gather(copy(from_site, upstream, sent), copy(answers, to_site, bytearray()))


async def copy(source, target, record):
    with suppress(OSError):
        while chunk := await source.read(1 << 16):
            record += chunk
            target.write(chunk)
    target.close()
