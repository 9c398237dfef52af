import os
import time

from filelock import FileLock

from tests.site.hospital import real_summarise
from tests.site.test_withdrawal import check, files
from wardround.protocol import wire


def age(hospital, days):
    then = time.time() - days * 24 * 3600
    for path in hospital.state.root.rglob("*"):
        os.utime(path, (then, then))


def test_only_copies_that_have_lain_unused_go_and_the_site_then_answers_as_before(working, tmp_path):
    def copies():
        return {name for name in files(working) if name.startswith(("cache", "checks", "embeddings"))}

    working.approve("--policy", "trusting")
    answer = wire.encode(working.answer(real_summarise()))
    used, records = copies(), files(working) - copies()
    check(working, working.data.folder, tmp_path, 48)
    age(working, 29)
    assert "Nothing" in working.run("prune").text
    age(working, 31)
    working.restart()
    working.answer(real_summarise())
    assert "Would delete" in working.run("prune", "--dry-run").text and copies() > used
    assert "Deleted" in working.run("prune").text and copies() == used
    with FileLock(working.state.root / "run.lock"):
        assert "is running" in working.run("prune", "--days", "0", status=2).text
    working.run("prune", "--days", "0")
    assert not copies() and files(working) >= records
    working.restart()
    assert wire.encode(working.answer(real_summarise())) == answer
