"""Encrypts a stream under a passphrase, as two members of a zip in the age format (age-encryption.org/v1).

pyrage streams only to a key. So the stream goes to a new key, and that key is encrypted under the passphrase, which
is how `age --decrypt --identity key.age` expects it.
"""

import os
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import IO

import pyrage

from wardround.errors import InputError

KEY = "key.age"
CONTENT = "backup.zip.age"
MIN_PASSPHRASE_LENGTH = 12
_MAX_KEY_BYTES = 4096


@contextmanager
def encrypting(archive: zipfile.ZipFile, passphrase: str) -> Iterator[IO[bytes]]:
    """A stream to fill, of which nothing reaches the disk unencrypted."""
    if len(passphrase) < MIN_PASSPHRASE_LENGTH:
        cause = f"The passphrase has under {MIN_PASSPHRASE_LENGTH} characters, and could be guessed."
        raise InputError("passphrase_weak", cause, "Use a longer one, such as six random words.")
    key = pyrage.x25519.Identity.generate()
    archive.writestr(KEY, pyrage.passphrase.encrypt(f"{key}\n".encode(), passphrase))
    reading_end, writing_end = os.pipe()

    def encrypt() -> None:
        with (
            os.fdopen(reading_end, "rb") as plain,
            archive.open(CONTENT, "w", force_zip64=True) as member,
            _Sink(member) as sink,
        ):
            pyrage.encrypt_io(plain, sink, [key.to_public()])

    with ThreadPoolExecutor(1) as pool:
        encrypted = pool.submit(encrypt)
        try:
            with os.fdopen(writing_end, "wb") as stream:
                yield stream
        finally:
            # If that failed, its error is the cause, and the broken pipe only the result.
            encrypted.result()


def decrypt(archive: zipfile.ZipFile, passphrase: str, target: IO[bytes]) -> None:
    """Raises `ValueError` if the content was changed or cut. The zip's checksum tells a damaged key from a typo."""
    with archive.open(KEY) as member:
        locked = member.read(_MAX_KEY_BYTES)
    try:
        key = pyrage.passphrase.decrypt(locked, passphrase).decode().strip()
    except pyrage.DecryptError as error:
        if "Excessive work" in str(error):
            cause = "This machine would take too long to try the passphrase. Nothing was restored."
            raise InputError("machine_too_slow", cause, "Try again when it is idle, or on a faster one.") from None
        cause = "The passphrase is not the one with which the backup was made. Nothing was restored."
        raise InputError("passphrase_wrong", cause, "Check it, and try again. There is no other way in.") from None
    with archive.open(CONTENT) as member, _Sink(target) as sink:
        try:
            pyrage.decrypt_io(member, sink, [pyrage.x25519.Identity.from_str(key)])
        except (pyrage.DecryptError, pyrage.IdentityError, OSError) as error:
            raise ValueError("not as it was encrypted") from error


class _Sink:
    """Keeps a failed write, such as to a full disk. pyrage would hide its cause, or at the stream's end all of it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._failure: OSError | None = None

    def write(self, content: bytes) -> int:
        try:
            return self._file.write(content)
        except OSError as error:
            self._failure = error
            raise

    def flush(self) -> None:
        """The file's owner does that."""

    def __enter__(self) -> "_Sink":
        return self

    def __exit__(self, *_: object) -> None:
        if self._failure:
            raise self._failure
