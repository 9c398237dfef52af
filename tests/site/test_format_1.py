"""Sites that release 0.1.0 left with an approval: one had sent private means, one exact means, and one nothing."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

from tests.site.hospital import project, summarise
from wardround.protocol import wire


def upgrade(hospital, name):
    """Gives `hospital` that site's records, and returns the means that it had sent."""
    folder, root = Path(__file__).parent / "format-1" / name, hospital.state.root
    stored = json.loads((folder / "state.json").read_text())
    membership = json.loads((root / "site.json").read_text()) | {"format": 1, "digest_key": stored["digest_key"]}
    offer = stored["offer"] | {"folder": str(hospital.data.folder)}
    for path, fields in ("site.json", membership), ("policy.json", stored["policy"]), ("offers/spots/site.json", offer):
        (root / path).write_text(json.dumps(fields))
    (root / "ledger.db").unlink()
    with closing(sqlite3.connect(root / "ledger.db")) as database:
        database.executescript((folder / "ledger.sql").read_text())
    hospital.coordinator.studies["spots"] = hospital.state.offered("spots", "site").terms.study
    return stored["sent_means"]


def test_a_private_draw_is_repeated_and_never_made_again(offered):
    means = upgrade(offered, "private")
    sent = offered.answer(summarise(1))
    assert (sent.means.tolist(), sent.epsilon, sent.deviations.all()) == (means, 4, True)
    assert not offered.answer(project(2)).means.size
    offered.run("withdraw", "--yes")
    offered.add("renamed")
    offered.approve()
    assert wire.encode(offered.answer(summarise(2), name="renamed")) == wire.encode(sent)
    assert "--accept-epsilon 5" in offered.approve("--epsilon", 1, status=2).text
    assert offered.worked == []


def test_an_approval_stands_as_standard_and_its_terms_say_what_left_without_noise(offered):
    upgrade(offered, "exact")
    [status] = offered.json("status")["domains"]
    assert (status["policy"], status["answers_given"], status["approved_by"]) == ("standard", 1, None)
    assert "site means counts[2] means[2x4]" in offered.run("log").text
    said = offered.run("approve").text
    assert "already approved" in said
    assert "did not record by whom" in said
    assert "without noise (site in spots) stay recognisable" in said


def test_what_an_earlier_approval_sends_after_the_upgrade_counts_towards_the_limit(offered):
    upgrade(offered, "unsent")
    assert offered.ask(summarise()) == "summary"
    held = offered.approve("--policy", "strict", status=2).text
    assert ("--accept-exposure" in held, "stay recognisable" in held) == (True, False)
