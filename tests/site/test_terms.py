"""What the terms say, what they record, and the page that they are saved as."""

import subprocess
import sys
from datetime import UTC, datetime, timedelta
from html.parser import HTMLParser

import pytest

from tests.dataset.folders import NAMES, STUDY
from tests.site.hospital import study_state, summarise
from wardround.learning.exposure import Protection
from wardround.protocol import wire
from wardround.protocol.study import Study, read_study
from wardround_client.consent import trade
from wardround_client.consent.policy import MAX_AUC

MARKUP = '<script>alert("x")</script> & {{ 7 * 7 }}'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def test_the_terms_show_each_class_under_each_policy(joined):
    for index in range(90):
        joined.data.add(NAMES[1], f"more-{index}", "train")
    for index in range(10):
        joined.data.add(NAMES[1], f"held-out-{index}", "val")
    joined.add()
    terms = joined.approve().text
    assert "Class Patients strict standard (chosen) trusting" in terms
    assert "nävus 10 at most 60 in 100; worth under 1 at most 67 in 100; worth under 1 almost surely; worth 10" in terms
    assert "carcinoma 100 at most 60 in 100; worth about 11 at most 67 in 100; worth about 28 almost surely" in terms
    wanted = "rough guide", "measured protection, and no proof", "Other sites", "trains nothing", "DK-DDIL", "vit_base"
    assert [words for words in (*wanted, "from 2 to 12", "Refreshes Included") if words not in terms] == []


def test_the_terms_of_trusting_promise_no_protection(offered):
    terms = offered.approve("--policy", "trusting").text
    assert all(words in terms for words in ("trusting (chosen)", "None: trusting adds no noise", "adapter's weights"))
    assert not any(words in terms for words in ("measured protection", "learn little"))


@pytest.mark.parametrize("level", MAX_AUC)
def test_the_terms_use_the_limit_that_the_site_enforces(level):
    assert trade.exposure_limit(level) == pytest.approx(Protection.at_auc(MAX_AUC[level]).limit)


def test_a_small_study_is_told_that_it_will_learn_little(offered):
    terms = offered.approve().text
    assert all(words in terms for words in ("will learn little", "`--policy trusting`", "`wardround site model`"))
    assert "will learn little." in trade.forecast([{"a": 35, "b": 35}], "standard")
    assert "little beyond sizes" in trade.forecast([{"a": 35, "b": 35}], "standard", has_measurements=True)
    assert not trade.forecast([{"a": 35, "b": 35}] * 5, "standard")
    assert not trade.forecast([{"a": 200, "b": 150, "rare": 4}], "standard")


def test_an_approval_records_who_and_when_and_tells_nobody(offered, monkeypatch):
    assert "--by" in offered.approve("--by", " ", status=2).text
    assert offered.ask(summarise()) == "not_approved"
    offered.approve("--by", "Data protection office")
    [status] = offered.json("status")["domains"]
    assert status["approved_by"] == "Data protection office"
    assert abs(datetime.fromisoformat(status["approved_at"]) - datetime.now(UTC)) < timedelta(minutes=1)
    assert not any(b"protection office" in body for *_, body in offered.coordinator.received)
    monkeypatch.setenv("LOGNAME", "radiology")
    assert "Approved by Data protection office on 20" in offered.approve().text
    offered.approve("--budget", 5)
    assert offered.json("status")["domains"][0]["approved_by"] == "radiology"


def test_the_page_stands_alone_and_keeps_text_as_text(joined, tmp_path):
    joined.coordinator.studies["spots"] = study_state([*NAMES, "<img src=x>"], purpose=MARKUP, ethics="EC <12/345>")
    for index in range(3):
        joined.data.add("<img src=x>", f"more-{index}", "train")
    joined.add()
    draft, first, later = (tmp_path / name for name in ("draft.html", "first.html", "later.html"))
    joined.run("approve", "--save", draft, status=2)
    assert "not approved yet" in Page(draft).text
    joined.approve("--by", "<b>Office</b>", "--save", first)
    page = Page(first)
    assert all(text in page.text for text in (MARKUP, "EC <12/345>", "Approved by <b>Office</b>", "at most 67 in 100"))
    assert ("table" in page.tags, page.tags & {"script", "img", "b", "link"}) == (True, set())
    assert not page.attributes & {"src", "href"}
    joined.run("approve", "--save", later)
    assert later.read_bytes() == first.read_bytes()
    assert "Cannot write the terms" in joined.run("approve", "--save", tmp_path, status=2).text


def test_an_approval_covers_no_other_purpose(approved):
    assert approved.ask(summarise(), study=study_state(purpose="Something else")) == "not_approved"


def test_a_study_without_a_purpose_keeps_its_hash_and_one_with_it_is_read_whole(tmp_path):
    assert b"purpose" not in wire.encode(STUDY)
    assert b"ethics" not in wire.encode(Study(name="a", kind="image", ethics=" "))
    path = tmp_path / "study.toml"
    path.write_text('name = "a"\nkind = "image"\nethics = "EC 1"\npurpose = """\nTwo\n  lines.\n"""')
    assert (read_study(path).purpose, read_study(path).ethics) == ("Two lines.", "EC 1")


def test_approving_needs_no_torch(offered):
    code = "import sys\nfrom wardround_cli.main import main\ntry:\n    main()\nfinally:\n    print(*sys.modules)"
    arguments = ["site", "approve", "--yes", "--state", offered.state.root]
    ended = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True)
    assert "Approved site" in ended.stdout
    assert "torch" not in ended.stdout.split()
