import hashlib
import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import text

from tests.operations.databases import database_url
from wardround.errors import WardroundError
from wardround_server.store import audit
from wardround_server.store.audit_chain import BEFORE_FIRST, chain_hash, verify
from wardround_server.store.database import Database

WRITER = """
import sys
from wardround_server.store import audit
from wardround_server.store.database import Database

database = Database(sys.argv[1])
print(flush=True)
sys.stdin.read()
for number in range(40):
    with database.writing() as session:
        audit.record(session, sys.argv[2], "count", "é", number=number)
"""


def log_after(client, *statements):
    with client.service.database.writing() as session:
        for statement in statements:
            session.execute(text(statement))
    return client.ok("GET", "/v1/audit")


def test_the_log_tells_the_story_in_pages(taught):
    entries = taught.ok("GET", "/v1/audit")
    story = [(entry["actor"], entry["action"]) for entry in entries if entry["action"].startswith(("round", "model"))]
    assert story == [("admin (token 1)", "round.queue"), ("wardround", "round.end"), ("wardround", "model.publish")]
    assert taught.ok("GET", "/v1/audit?after=3&limit=2") == entries[3:5]
    assert verify(entries, entries[4]["hash"]) == (len(entries), entries[-1]["hash"])


def test_the_hash_is_as_the_manual_states(empty):
    (entry,) = empty.ok("GET", "/v1/audit")
    hashed = f'["{"0" * 64}",1,"{entry["at"]}","wardround","token.create","admin (token 1)",'
    assert entry["hash"] == hashlib.sha256((hashed + '{"role":"admin","study":null}]').encode()).hexdigest()


@pytest.mark.parametrize(
    ("statements", "said"),
    [
        (["UPDATE audit SET actor = 'nobody' WHERE id = 3"], "Entry 3 .* changed"),
        (["UPDATE audit SET action = 'other' WHERE id = 3"], "Entry 3 .* changed"),
        (["UPDATE audit SET subject = 'other' WHERE id = 3"], "Entry 3 .* changed"),
        (["UPDATE audit SET detail = '[]' WHERE id = 3"], "Entry 3 .* changed"),
        (["UPDATE audit SET at = '2020-01-01 00:00:00' WHERE id = 3"], "Entry 3 .* changed"),
        (["DELETE FROM audit WHERE id = 1"], "Entry 1 .* missing"),
        (["DELETE FROM audit WHERE id > 4", "DELETE FROM audit WHERE id = 3"], "Entry 3 .* missing"),
        (
            [f"UPDATE audit SET id = {new} WHERE id = {old}" for old, new in [(3, 0), (4, 3), (0, 4)]],
            "Entry 3 .* moved",
        ),
        (["DELETE FROM audit"], "empty"),
    ],
)
def test_tampering_in_the_database_is_found(taught, statements, said):
    with pytest.raises(WardroundError, match=said):
        verify(log_after(taught, *statements))


def test_a_noted_head_shows_a_cut_tail_even_once_the_log_has_grown_again(taught):
    count, head = verify(taught.ok("GET", "/v1/audit"))
    log_after(taught, f"DELETE FROM audit WHERE id = {count}")
    taught.token("clinician")
    regrown = taught.ok("GET", "/v1/audit")
    assert verify(regrown)[0] == count
    with pytest.raises(WardroundError, match="cut short"):
        verify(regrown, head)


@given(subjects=st.lists(st.text(max_size=4), min_size=1, max_size=6), data=st.data())
def test_no_other_selection_of_entries_passes_for_the_log(subjects, data):
    log, head = [], BEFORE_FIRST
    for number, subject in enumerate(subjects, start=1):
        entry = {"id": number, "at": "", "actor": "", "action": "", "subject": subject, "detail": {subject: 1}}
        log.append(entry | {"hash": (head := chain_hash(head, entry))})
    assert verify(json.loads(json.dumps(log)), head) == (len(log), head)
    forged = data.draw(st.lists(st.sampled_from(log), max_size=7).filter(lambda chosen: chosen != log))
    with pytest.raises(WardroundError):
        verify([entry | {"id": number} for number, entry in enumerate(forged, start=1)], head)


def test_processes_that_write_at_once_make_one_chain(tmp_path):
    database = Database(url := database_url(tmp_path))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, url, name], **pipes) for name in "ab"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait(120) for writer in writers] == [0, 0]
    with database.reading() as session:
        assert verify(audit.entries(session, 0, 1000))[0] == 80
    database.close()
