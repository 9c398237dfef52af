import errno
import re
import subprocess
import unicodedata
import zipfile

import pytest

from tests.operations.databases import database_url
from tests.reports.programs import program
from tests.server.test_backup import files_in, rewritten, state_at
from wardround.errors import InputError
from wardround_server.state import StateFolder
from wardround_server.store import backup, encryption

PASSPHRASE = "six random wörds make a good one"


@pytest.fixture(scope="module")
def encrypted(history, tmp_path_factory):
    """The backup, and what else lay on its disk while it was made."""
    folder, beside, files = tmp_path_factory.mktemp("encrypted"), [], backup._files
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backup, "_files", lambda *given: beside.extend(files_in(folder).values()) or files(*given))
        backup.back_up(state_at(history.state), folder / "backup.zip", PASSPHRASE)
    return folder / "backup.zip", beside


@pytest.fixture
def quick(monkeypatch):
    """Leaves out scrypt, which takes a second by design."""
    monkeypatch.setattr("pyrage.passphrase.encrypt", lambda key, _: key)
    monkeypatch.setattr("pyrage.passphrase.decrypt", lambda key, _: key)


def test_only_its_passphrase_restores_it(encrypted, history, wardround, tmp_path, monkeypatch):
    file, beside = encrypted
    telling = b"PRIVATE KEY", b"SQLite format", b"colours", b"manifest.json"
    assert beside and not [text for text in telling for content in (file.read_bytes(), *beside) if text in content]
    assert not list(StateFolder(history.state).uploads.iterdir())
    target, secret = tmp_path / "restored", tmp_path / "passphrase.txt"
    monkeypatch.setenv("WARDROUND_DATABASE_URL", database_url(target))
    assert "--passphrase-file" in wardround("restore", file, "--state", target, status=2).err
    secret.write_text(PASSPHRASE.upper())
    command = "restore", file, "--state", target, "--passphrase-file", secret
    assert "passphrase is not the one" in wardround(*command, status=2).err
    assert not list(target.iterdir())
    secret.write_text(unicodedata.normalize("NFD", f"{PASSPHRASE}\r\n"), "utf-8-sig")
    wardround(*command)
    assert files_in(target / "models") == files_in(history.state / "models") != {}
    assert (target / "ca.key").read_bytes() == (history.state / "ca.key").read_bytes()


def test_a_key_that_is_too_costly_to_open_is_not_blamed_on_the_passphrase(encrypted, tmp_path):
    def raise_work_factor(files, _):
        files[encryption.KEY] = re.sub(rb"(scrypt \S+) \d+", rb"\1 40", files[encryption.KEY])

    costly = rewritten(encrypted[0], tmp_path / "costly.zip", raise_work_factor)
    with pytest.raises(InputError, match="too long"):
        backup.restore(costly, StateFolder(tmp_path / "restored"), lambda: PASSPHRASE)


def test_the_age_program_opens_it_without_wardround(history, quick, tmp_path):
    backup.back_up(state_at(history.state), tmp_path / "backup.zip", PASSPHRASE)
    zipfile.ZipFile(tmp_path / "backup.zip").extractall(tmp_path)
    command = [program("age", "age"), "--decrypt", "--identity", "key.age", "--output", "plain.zip", "backup.zip.age"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=60)
    backup.restore(tmp_path / "plain.zip", StateFolder(tmp_path / "restored"))
    assert files_in(tmp_path / "restored" / "models") == files_in(history.state / "models")


@pytest.mark.parametrize("change", [lambda old: old[:-1], lambda old: old[:999] + bytes(16) + old[1015:]])
def test_changed_or_cut_content_is_refused_though_the_zip_is_sound(history, quick, tmp_path, change):
    backup.back_up(state_at(history.state), tmp_path / "sound.zip", PASSPHRASE)
    name = encryption.CONTENT
    changed = rewritten(
        tmp_path / "sound.zip", tmp_path / "x.zip", lambda files, _: files.update({name: change(files[name])})
    )
    with pytest.raises(InputError, match="is damaged"):
        backup.restore(changed, StateFolder(tmp_path / "restored"), lambda: PASSPHRASE)
    assert not list((tmp_path / "restored").iterdir())


def test_a_weak_passphrase_or_a_full_disk_leaves_no_file(history, quick, wardround, tmp_path, monkeypatch):
    def until_full(member, content):
        if member._zinfo.filename == encryption.CONTENT and member._file_size > 1000:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(member, content)

    write, secret = zipfile._ZipWriteFile.write, tmp_path / "passphrase.txt"
    monkeypatch.setattr(zipfile._ZipWriteFile, "write", until_full)
    monkeypatch.setenv("WARDROUND_DATABASE_URL", database_url(history.state))
    command = "backup", tmp_path / "backup.zip", "--state", history.state
    assert "no terminal" in wardround(*command, "--encrypt", status=2).err
    for text, words in ("\n", "one line"), ("short", "under 12 characters"), (PASSPHRASE, "No space left"):
        secret.write_text(text)
        assert words in wardround(*command, "--passphrase-file", secret, status=2).err
    assert list(tmp_path.iterdir()) == [secret]
