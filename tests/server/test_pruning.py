"""Old versions go by a rule, and what several versions hold is stored once."""

import errno
import shutil
import zipfile
from datetime import timedelta
from pathlib import Path

import pytest

from tests.server.harness import STUDY, problem
from tests.server.test_backup import files_in, state_at
from wardround.errors import MismatchError
from wardround.protocol.views import PruningRule
from wardround_server.rounds import stored
from wardround_server.rounds.contributions import Contribution
from wardround_server.rounds.stored import read_contributions, write_contributions
from wardround_server.store import evaluations, pruning, studies, versions
from wardround_server.store.backup import back_up, restore
from wardround_server.store.tables import now


def prune(client, **rule):
    return client.ok("POST", f"{STUDY}/prunings", rule)["versions"]


def parts_on_disk(models):
    """How many names the parts have, and how many files they are."""
    paths = list(models.glob("*/*/contributions/*"))
    return len(paths), len({path.stat().st_ino for path in paths})


def test_versions_share_their_parts_and_after_pruning_the_study_goes_on(taught, command_at, red_picture, tmp_path):
    wardround, state = command_at(taught), taught.service.state
    number = taught.held("south/main")
    assert prune(taught, keep=0, days=0) == []
    taught.link.go.set()
    taught.ended(number)
    names, files = parts_on_disk(state.models)
    assert files < names

    back_up(state, tmp_path / "backup.zip")
    restore(tmp_path / "backup.zip", restored := state_at(tmp_path / "restored"))
    assert sum("/contributions/" in name for name in zipfile.ZipFile(tmp_path / "backup.zip").namelist()) == files
    assert (files_in(restored.models), parts_on_disk(restored.models)) == (files_in(state.models), (names, files))

    answer, command = taught.predict(red_picture).json(), ("model", "prune", "colours", "--keep", 0)
    assert "under 30 days old" in wardround(*command).out
    assert "Would purge these versions of colours: 1." in wardround(*command, "--days", 0, "--dry-run").out
    assert taught.kept() == [1, 2]
    assert "Purged these versions of colours: 1." in wardround(*command, "--days", 0).out
    assert taught.kept() == [2] and taught.predict(red_picture).json() == answer
    assert "pruned" in problem(taught.post(f"{STUDY}/models/1/publish"), 410)["cause"]
    assert taught.ended(taught.withdraw("south")["number"])["state"] == "succeeded"
    assert taught.ended(taught.ok("POST", f"{STUDY}/rebuilds")["number"])["state"] == "succeeded"


def test_the_rule_keeps_the_last_published_the_young_and_what_a_round_builds_on(taught, monkeypatch):
    def prunable(**rule):
        with taught.service.database.reading() as session:
            rows = pruning.prunable(session, studies.get(session, "colours"), PruningRule(**{"days": 0} | rule))
            return [row.version for row in rows]

    def publish(*numbers):
        for number in numbers:
            taught.ok("POST", f"{STUDY}/models/{number}/publish")

    with taught.service.database.writing() as session:
        study = studies.get(session, "colours")
        manifest, first = versions.manifest_of(versions.get(session, study, 1)), taught.service.study("colours")[1]
        for number in range(11, 15):
            versions.add(session, study, manifest.model_copy(update={"version": number}), [])
            shutil.copytree(first, first.with_name(str(number)))
    publish(11, 13, 12, 1)
    assert [prunable(keep=keep) for keep in (0, 1, 2, 9)] == [[11, 12, 13, 14], [11, 13, 14], [11, 14], [14]]
    assert prunable(keep=0, days=30) == []
    with monkeypatch.context() as patch:
        patch.setattr(pruning, "now", lambda: now() + timedelta(days=30))
        assert prunable(keep=9, days=30) == [14]
    taught.held("south/main")
    publish(14)
    assert prunable(keep=0) == [11, 12, 13]
    with taught.service.database.writing() as session:
        study = studies.get(session, "colours")
        evaluations.enqueue(session, "test", study, 11, ["north/main"])
        versions.get(session, study, 12).evaluations = {"north/main": {}}
    assert prunable(keep=0) == [13]


def test_every_field_of_a_contribution_is_stored():
    assert set(stored._Entry.model_fields) - {"labels"} == set(Contribution.model_fields)


def test_a_disk_without_hard_links_gets_copies_and_a_damaged_part_is_refused(history, tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    (parent,) = history.state.glob("models/*/1")
    monkeypatch.setattr(Path, "hardlink_to", unsupported)
    write_contributions(tmp_path, {each.domain: each for each in read_contributions(parent)}, parent)
    assert files_in(tmp_path / "contributions") == files_in(parent / "contributions") != {}
    part = next((tmp_path / "contributions").iterdir())
    part.write_bytes(part.read_bytes().replace(b"\0\0", b"\0\1", 1))
    with pytest.raises(MismatchError, match="is damaged"):
        read_contributions(tmp_path)
