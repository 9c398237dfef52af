"""An HTTP CONNECT or SOCKS 5 proxy on loopback. Whatever name it is asked for, it connects to that port on loopback."""

import asyncio
import ssl
import threading
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from tests.end_to_end.relay import copy
from tests.site.hospital import NAME, serving_context


def plain_authority():
    """Like that of many a proxy: it has no key usage, and its basic constraints are not marked critical."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=Hospital proxy")
    now, day = datetime.now(UTC), timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )
    key_pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return trustme.CA.from_pem(certificate.public_bytes(Encoding.PEM), key_pem)


class Proxy:
    """Its own authority signs the proxy's address if it is `secure`, and the coordinator's name if it `inspects`."""

    def __init__(self, folder, secure=False, inspects=False, status="200 OK", socks=False):
        authority, self.ca_file = plain_authority(), folder / "proxy-ca.pem"
        authority.cert_pem.write_to_path(self.ca_file)
        self._tls, self._inspects, self._status = serving_context(authority, "127.0.0.1", NAME), inspects, status
        self.seen = bytearray()
        self._loop = asyncio.new_event_loop()
        starting = asyncio.start_server(
            self._socks if socks else self._tunnel, "127.0.0.1", 0, ssl=self._tls if secure else None
        )
        self._server = self._loop.run_until_complete(starting)
        self.url = f"{'socks5' if socks else 'https' if secure else 'http'}://user:password@127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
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

    async def _socks(self, from_site, to_site):
        """RFC 1928, with the login of RFC 1929. The site waits for each answer, so a read is one message."""
        with suppress(OSError):
            for answer in (b"\x05\x02", b"\x01\x00"):
                self.seen += await from_site.read(1024)
                to_site.write(answer)
            request = await from_site.read(1024)
            self.seen += request
            answers, upstream = await asyncio.open_connection("127.0.0.1", int.from_bytes(request[-2:]))
            to_site.write(b"\x05\x00\x00\x01" + bytes(6))
            await asyncio.gather(copy(from_site, upstream, self.seen), copy(answers, to_site, bytearray()))
        to_site.close()
