import json
import shutil
import tempfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.operations.databases import database_url
from tests.server.harness import InProcessLink, Running, coordinator
from wardround.errors import InputError, MismatchError, WardroundError
from wardround_server.service import Coordinator
from wardround_server.state import StateFolder
from wardround_server.store import backup
from wardround_server.store.backup import back_up, restore
from wardround_server.store.tables import Row


def state_at(root):
    return StateFolder(root, database_url(root))


def files_in(root):
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def rows_of(client):
    with client.service.database.reading() as session:
        return [session.execute(each.select().order_by(*each.primary_key)).all() for each in Row.metadata.sorted_tables]


def rewritten(source, target, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        files = {name: old.read(name) for name in old.namelist()}
        contents = json.loads(files["backup.json"])
        change(files, contents)
        for name, content in (files | {"backup.json": json.dumps(contents)}).items():
            new.writestr(name, content)
    return target


@pytest.fixture(scope="module")
def saved(history, tmp_path_factory):
    back_up(state_at(history.state), file := tmp_path_factory.mktemp("backups") / "backup.zip")
    return file


def test_a_backup_made_in_the_middle_of_a_round_predicts_alike_and_finishes_the_round(taught, red_picture, tmp_path):
    number = taught.held("south/main")
    back_up(taught.service.state, file := tmp_path / "backup.zip")
    assert file.stat().st_mode & 0o777 == 0o600 and not list(tmp_path.glob(".partial-*"))
    restore(file, state_at(tmp_path / "restored"))
    link = InProcessLink(tmp_path / "sites")
    link.folders = taught.link.folders
    link.go.clear()
    with coordinator(tmp_path / "restored", link) as restored:
        assert restored.headers["Authorization"] == taught.headers["Authorization"]
        assert restored.predict(red_picture).json() == taught.predict(red_picture).json()
        assert restored.service.enrolled_nodes() == taught.service.enrolled_nodes() != set()
        assert restored.token("clinician"), "new rows get new ids"
        for site in "north", "south":
            restored.ok("POST", f"/v1/sites/{site}/confirm", {})
        link.go.set(), taught.link.go.set()
        renumbered = restored.audited("round.renumber")[0]["detail"]["number"]
        assert restored.ended(renumbered)["state"] == taught.ended(number)["state"] == "succeeded"
        assert renumbered > number and restored.kept() == [1, renumbered]
        assert restored.version(renumbered)["weights_sha256"] == taught.version(number)["weights_sha256"]


def test_every_row_comes_back_in_either_kind_of_database(taught, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(backup, "_allow_for_lost_time", lambda *_: None)
    through_sqlite = StateFolder(tmp_path / "sqlite")
    restore(saved, through_sqlite)
    back_up(through_sqlite, tmp_path / "again.zip")
    restore(tmp_path / "again.zip", last := state_at(tmp_path / "last"))
    for state in through_sqlite, last:
        client = Running(Coordinator(state, InProcessLink(tmp_path), "https://localhost"))
        assert rows_of(client) == rows_of(taught)
        assert client.ok("GET", "/v1/audit") == taught.ok("GET", "/v1/audit")


def test_a_version_that_is_purged_during_a_backup_is_not_in_it(taught, tmp_path, monkeypatch):
    taught.ended(taught.start_round("south/main"))
    files = backup._files

    def purging_first(*given):
        monkeypatch.setattr(backup, "_files", files)
        taught.ended(taught.withdraw("south")["number"])
        taught.kept()
        return files(*given)

    monkeypatch.setattr(backup, "_files", purging_first)
    back_up(taught.service.state, tmp_path / "backup.zip")
    names = zipfile.ZipFile(tmp_path / "backup.zip").namelist()
    assert {int(Path(name).parts[2]) for name in names if name.startswith("models/")} == set(taught.kept()) == {1, 3}


def test_no_backup_is_made_of_a_coordinator_that_has_lost_a_version_or_its_database(taught, tmp_path):
    state, file = taught.service.state, tmp_path / "backup.zip"
    with pytest.raises(InputError, match="WARDROUND_DATABASE_URL"):
        back_up(StateFolder(state.root, database_url(tmp_path)), file)
    shutil.rmtree(taught.service.study("colours")[1])
    with pytest.raises(WardroundError, match="has lost its files"):
        back_up(state, file)
    assert not file.exists() and not list(tmp_path.glob(".partial-*"))


def test_the_commands_overwrite_nothing(history, tmp_path, wardround, monkeypatch):
    file, target = tmp_path / "backup.zip", tmp_path / "restored"
    assert "No coordinator has run" in wardround("backup", file, status=2).err
    assert "no folder" in wardround("backup", tmp_path / "unmounted" / "backup.zip", status=2).err
    monkeypatch.setenv("WARDROUND_DATABASE_URL", database_url(history.state))
    assert "model versions: 1" in wardround("backup", file, "--state", history.state).out
    content = file.read_bytes()
    assert "exists" in wardround("backup", file, "--state", history.state, status=2).err
    assert "is not empty" in wardround("restore", file, "--state", target, status=2).err
    monkeypatch.setenv("WARDROUND_DATABASE_URL", database_url(target))
    assert "No such file" in wardround("restore", tmp_path / "absent.zip", "--state", target, status=2).err
    assert str(target) in wardround("restore", file, "--state", target).out
    restored = files_in(target)
    assert {(target / name).stat().st_mode & 0o077 for name in restored if name.name != "ca.pem"} == {0}
    assert "is not empty" in wardround("restore", file, "--state", target, status=2).err
    assert (files_in(target), file.read_bytes()) == (restored, content)


def test_a_restore_that_was_cut_short_is_not_served(tmp_path, wardround):
    StateFolder(tmp_path).unfinished_restore.mkdir()
    assert "has not finished" in wardround("serve", "--state", tmp_path, "--port", 0, status=2).err


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda files, contents: contents.update(format=3), MismatchError, "format 3"),
        (lambda files, contents: contents.update(links={"ca.key": ["../x"]}), InputError, "damaged"),
        (lambda files, contents: files.pop(contents["files"][-1]), InputError, "damaged"),
        (lambda files, contents: contents["files"].remove("ca.key"), InputError, "damaged"),
        (
            lambda files, contents: (files.update({"../x": b""}), contents["files"].append("../x")),
            InputError,
            "damaged",
        ),
    ],
)
def test_a_newer_or_altered_backup_is_refused_whole(saved, tmp_path, change, error, words):
    with pytest.raises(error, match=words):
        restore(rewritten(saved, tmp_path / "other.zip", change), StateFolder(tmp_path / "restored"))
    assert not list((tmp_path / "restored").iterdir())


@given(share=st.floats(0, 1, exclude_max=True), among_last=st.sampled_from([800, 10**9]), cut=st.booleans())
def test_a_damaged_byte_or_a_cut_is_refused_whole_unless_it_changes_nothing(saved, share, among_last, cut):
    content = bytearray(saved.read_bytes())
    at = len(content) - 1 - int(share * min(among_last, len(content)))
    content[at:] = b"" if cut else bytes([content[at] ^ 0xFF]) + content[at + 1 :]
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(saved) as sound:
        (file := Path(folder) / "damaged.zip").write_bytes(content)
        try:
            restore(file, state := StateFolder(Path(folder) / "restored"))
        except InputError as error:
            assert error.code == "backup_damaged" and not list(state.root.iterdir())
        else:
            names = set(sound.namelist()) - {"backup.json", "coordinator.db"}
            assert not cut and all((state.root / name).read_bytes() == sound.read(name) for name in names)
