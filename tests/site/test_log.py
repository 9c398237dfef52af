import hashlib
import resource
import sqlite3
from contextlib import closing, contextmanager

from tests.site.hospital import compare, project, real_summarise, score, scripted, summarise
from wardround.protocol import wire
from wardround.protocol.replies import Failure, Progress


def sha256(content):
    return hashlib.sha256(content).hexdigest()


@contextmanager
def no_room():
    """The kernel refuses this process every write to a file."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_each_request_is_in_the_log_before_it_arrives(newcomer):
    logged = []

    def look():
        with newcomer.state.ledger() as ledger:
            logged.append(ledger.departures()[-1])

    newcomer.coordinator.on_request = look
    newcomer.run("join", newcomer.coordinator.invitation(secret="the invitation's secret"))
    newcomer.add()
    newcomer.approve()
    newcomer.run("withdraw", "--yes")
    assert [each.step for each in logged] == ["enrolment", "offer", "offer", "withdrawal"]
    assert [each.sha256 for each in logged] == [sha256(body) for *_, body in newcomer.coordinator.received]
    assert "the invitation's secret" not in newcomer.run("log", "--json").text


def test_an_answer_is_described_field_by_field(approved):
    approved.ask(summarise(), round=3)
    reply, entry = scripted(approved.task(summarise()), None, None), approved.json("log")[-1]
    assert [entry[key] for key in ("study", "round", "domain", "step")] == ["spots", 3, "site", "summary"]
    assert (entry["bytes"], entry["sha256"]) == (len(wire.encode(reply)), sha256(wire.encode(reply)))
    means = {"name": "means", "dtype": "float32", "shape": [2, 4], "value": None, "bytes": 32}
    assert entry["fields"][3] == means | {"sha256": sha256(reply.means.tobytes())}
    for question in project(2), compare(), score():
        approved.ask(question, round=3)
    said = approved.run("log").text
    assert "spots 3 site summary policy=standard patients[2] cases[2] means[2x4] deviations[2] axes[0x4]" in said
    assert "projection basis[2x4] means[2x4] deviations[2] scatter[2x4] scatter_patients=1" in said
    assert "comparison patients=20 better=0 worse=0 taken_for_new=0 harmed=False" in said
    assert "scores answers[2x3] blurred=False deviation=0 patients=2 answers_left=996" in said
    assert approved.json("log", "--study", "other") == []


def test_progress_and_refusals_are_counted_on_one_line_each(approved):
    before, task = len(approved.json("log")), approved.task(summarise())
    for done in range(5):
        approved.guard().release(task, Progress(activity="training", done=done, total=9))
        approved.ask(summarise(), name="other")
    assert [(each["step"], each["times"]) for each in approved.json("log")[before:]] == [
        ("progress", 5),
        ("failure", 5),
    ]
    assert "code=domain_not_offered" in approved.run("log").text


def test_what_cannot_be_logged_is_not_sent_and_costs_nothing(approved):
    before, guard, task = approved.json("log"), approved.guard(), approved.task(summarise())
    reply = guard.perform(task, print)
    with no_room():
        sent = guard.release(task, reply)
    assert (sent, approved.json("log"), approved.spent()) == (Failure(code="disk_full"), before, 0)
    assert (approved.ask(summarise()), approved.spent()) == ("summary", 1)


def test_a_full_disk_stops_real_work_with_its_own_code_and_damages_nothing(working):
    working.approve()
    with no_room():
        failed = working.guard().perform(working.task(real_summarise()), lambda progress: None)
    assert failed == Failure(code="disk_full")
    assert not list(working.state.root.rglob(".partial*"))
    assert working.ask(real_summarise()) == "summary"


def test_a_site_can_withdraw_on_a_full_disk(approved):
    with no_room():
        said = approved.run("withdraw", "--yes", status=1).text
    assert "no room" in said
    assert approved.ask(summarise()) == "domain_not_offered"


def test_a_damaged_or_newer_ledger_is_refused_and_nothing_leaves(approved):
    path = approved.state.root / "ledger.db"
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 4")
    assert "format 4" in approved.run("log", status=1).text
    path.write_bytes(b"no database" * 100)
    assert "backup" in approved.run("log", status=2).text
    task = approved.task(summarise())
    assert approved.guard().release(task, scripted(task, None, None)).step == "failure"
