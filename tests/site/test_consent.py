from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import trustme

from tests.dataset.folders import NAMES
from tests.site.hospital import Hospital, compare, project, score, scripted, study_state, summarise, train
from wardround.protocol.recipe import Recipe
from wardround.protocol.replies import Comparison, Failure, Progress
from wardround_client.work.holdout import split_cases

TRAINING = Progress(activity="training", done=1, total=9)


def test_until_approval_only_a_name_leaves_and_nothing_is_computed(offered):
    assert offered.last_offer() == {"name": "site"}
    assert (offered.ask(summarise()), offered.ask(summarise(), name="other")) == ("not_approved", "domain_not_offered")
    assert offered.worked == []


def test_approval_needs_a_yes(offered):
    assert "--yes" in offered.run("approve", status=2).text
    assert "not approved" in offered.run("approve", typed="\n", status=1).text
    assert (offered.ask(summarise()), offered.last_offer()) == ("not_approved", {"name": "site"})
    offered.run("approve", typed="y\n")
    assert (offered.ask(summarise()), offered.last_offer()["classes"]) == ("summary", {"0": 10, "1": 10})


@pytest.mark.parametrize(
    "other",
    [
        study_state(seed=1),
        study_state(recipe=Recipe(epochs=200)),
        study_state(backbone="someone/else"),
        study_state(backbone_sha256="1" * 64),
        study_state(NAMES[::-1]),
        study_state([*NAMES, *"abcdefghijk"]),
    ],
)
def test_an_approval_covers_no_other_study_until_it_is_renewed(approved, other):
    assert (approved.ask(summarise(), study=other), approved.worked) == ("not_approved", [])
    approved.coordinator.studies["spots"] = other
    assert "Approved site" in approved.approve().text
    assert approved.ask(summarise(), study=other) == "summary"


def test_labels_may_grow_within_the_terms(approved):
    grown = approved.coordinator.studies["spots"] = study_state([*NAMES, *"abcdefghij"])
    assert approved.ask(project(36), study=grown) == "projection"
    said = approved.run("approve").text
    assert "already approved" in said
    assert "from 2 to 12" in said


def test_a_protected_domain_does_not_train_and_a_trusting_one_does_not_project(approved):
    assert (approved.ask(train()), approved.worked) == ("policy_refused", [])
    approved.approve("--policy", "trusting")
    assert (approved.ask(project(2)), approved.worked) == ("policy_refused", [])
    assert approved.ask(train()) == "factors"


def policies(hospital):
    return {each["domain"]: each["policy"] for each in hospital.json("status")["domains"]}


def test_only_a_choice_by_name_gives_trusting_and_no_other_domain_inherits_it(approved):
    assert policies(approved) == {"site": "standard"}
    approved.approve("--policy", "trusting")
    approved.change_patients(kept=0, new=20)
    approved.add("later")
    approved.approve("--name", "later")
    assert policies(approved) == {"site": "trusting", "later": "standard"}
    approved.run("withdraw", "--yes")
    approved.add()
    approved.approve()
    assert policies(approved) == {"site": "standard"}


def test_the_hash_that_leaves_cannot_be_made_from_the_cases(approved, tmp_path):
    twin = Hospital(tmp_path / "twin", approved.coordinator)
    digest = approved.last_offer()["digest"]
    twin.run("join", twin.coordinator.invitation())
    twin.add()
    twin.approve()
    assert twin.data.open().digest == approved.data.open().digest
    assert len({digest, twin.last_offer()["digest"], twin.data.open().digest}) == 3
    approved.ask(summarise())
    assert approved.worked[0].domain.digest == approved.data.open().digest


def test_a_class_needs_three_patients_and_strict_holds_for_later_domains(joined):
    joined.coordinator.studies["spots"] = study_state([*NAMES, "of three", "of two"])
    for index in range(5):
        joined.data.add("of three" if index < 3 else "of two", f"more-{index}", "train")
    joined.add()
    joined.approve("--policy", "strict")
    assert (joined.last_offer()["classes"], joined.last_offer()["left_out"]) == ({"0": 10, "1": 10, "2": 3}, 2)
    joined.add("again")
    joined.approve("--name", "again")
    assert policies(joined) == {"site": "strict", "again": "strict"}


def test_holding_out_never_takes_a_class_below_the_policy():
    cases = [SimpleNamespace(label=index % 20, patient=str(index), split="train") for index in range(20 * 21)]
    left = [Counter(cases[index].label for index in split_cases(cases, least)["train"]) for least in (5, 20)]
    assert min(left[0].values()) < min(left[1].values()) == 20


def test_a_domain_needs_ten_patients(joined):
    del joined.data.rows[9:]
    joined.add()
    assert "has 9 training patients, and a domain needs 10" in joined.approve(status=2).text


@pytest.mark.parametrize("option", [("--budget", 0), ("--epsilon", "-1"), ("--epsilon", "nan"), ("--epsilon", "x")])
def test_a_policy_that_makes_no_sense_is_refused(offered, option):
    assert option[0].lstrip("-") in offered.approve(*option, status=2).text


def test_the_budget_counts_answers_and_a_repeated_question_is_free(approved):
    costs = []
    for question in summarise(), project(5), compare(), score(), summarise(), project(5), summarise(1), score(1):
        before = approved.spent()
        approved.ask(question, round=len(costs))
        costs.append(approved.spent() - before)
    assert costs == [1, 1, 1, 1, 0, 0, 1, 1]
    assert approved.answer(score(2)).answers_left == 1000 - 7


def test_reporting_harm_costs_no_budget_but_gives_no_endless_answers(offered):
    offered.approve("--budget", 3)
    offered.work = lambda *_: Comparison(patients=20, better=0, worse=0, taken_for_new=0, harmed=True)
    assert ({offered.ask(compare(number)) for number in range(3)}, offered.spent()) == ({"comparison"}, 0)
    assert [offered.ask(compare(number)) for number in range(3, 7)] == [*["comparison"] * 3, "budget_spent"]


def test_only_a_larger_budget_refills_a_spent_one(offered):
    offered.approve("--budget", 2)
    assert [offered.ask(project(6, n)) for n in (0, 1, 2, 0)] == [
        "projection",
        "projection",
        "budget_spent",
        "projection",
    ]
    offered.run("withdraw", "--yes")
    other = offered.coordinator.studies["other"] = study_state(name="other", size_px=32)
    offered.data.add(NAMES[0], "one more", "train")
    for name, study in ("site", "spots"), ("renamed", "spots"), ("elsewhere", "other"):
        offered.add(name, study)
    assert offered.approve("--accept-subtraction").text.count("have answered 2.") == 3
    assert {offered.ask(summarise()), offered.ask(summarise(), name="renamed")} == {"budget_spent"}
    assert offered.ask(summarise(), name="elsewhere", study=other) == "budget_spent"
    offered.approve("--budget", 3)
    assert (offered.ask(summarise(), name="renamed"), offered.ask(summarise(1))) == ("summary", "budget_spent")


def test_two_answers_in_waiting_cannot_both_take_the_last_of_the_budget(offered):
    offered.approve("--budget", 1)
    guard, tasks = offered.guard(), [offered.task(summarise(number)) for number in range(2)]
    waiting = [(task, guard.perform(task, print)) for task in tasks]
    assert [guard.release(*each).step for each in waiting] == ["summary", "failure"]


def test_a_lost_ledger_does_not_refill_the_budget_unasked(approved):
    (approved.state.root / "ledger.db").unlink()
    assert approved.ask(summarise()) == "not_approved"


def test_without_refreshes_a_domain_answers_one_whole_round(offered):
    offered.approve("--no-refreshes")
    assert not offered.last_offer().get("refreshes")
    assert offered.ask(summarise(), round=1) == "summary"
    assert [offered.ask(each, round=2) for each in (summarise(), score(), summarise())] == [
        "summary",
        "scores",
        "summary",
    ]
    assert {offered.ask(summarise(), round=3), offered.ask(summarise(1), round=2)} == {"refresh_declined"}
    offered.approve()
    assert offered.ask(summarise(1), round=3) == "summary"


def test_changed_cases_need_a_new_approval_and_unchanged_ones_do_not(approved):
    assert "approval stands" in approved.add().text
    earlier = approved.task(summarise())
    approved.data.rows.pop(0)
    approved.add()
    assert (approved.last_offer(), approved.ask(summarise())) == ({"name": "site"}, "not_approved")
    assert "HELD" not in approved.approve().text, "no statistic of the earlier cases has left"
    assert approved.guard().perform(earlier, print) == Failure(code="domain_changed")


@pytest.mark.parametrize(
    ("change", "name", "study"),
    [
        ("erased", "site", "spots"),
        ("relabelled", "renamed", "spots"),
        ("test case erased", "site", "spots"),
        ("erased", "elsewhere", "other"),
    ],
)
def test_a_domain_that_differs_by_one_patient_is_held(approved, change, name, study):
    approved.ask(summarise())
    approved.coordinator.studies["other"] = study_state(name="other", size_px=32)
    row = approved.data.rows.pop(-1 if change == "test case erased" else 0)
    if change == "relabelled":
        approved.data.rows.append([row[0], NAMES[1], *row[2:]])
    approved.add(name, study)
    held = approved.approve("--name", name, status=2).text
    assert "earlier release (site in spots) by as few as 1 patient" in held
    assert approved.last_offer() == {"name": name}
    approved.approve("--name", name, "--accept-subtraction")
    assert approved.last_offer()["approved"]
    assert "HELD" not in approved.approve("--name", name).text


def test_withdrawal_stops_the_work_and_leaves_no_copy_of_the_cases(approved):
    kept, reports = approved.state.root / "embeddings" / "spots" / "site", []

    def work(task, on_progress, policy):
        on_progress(TRAINING)
        approved.run("withdraw", "--yes")
        kept.mkdir(parents=True)
        np.save(kept / "late", np.ones(1))
        with pytest.raises(Exception, match="withdrawn"):
            on_progress(TRAINING)
        return scripted(task, on_progress, policy)

    approved.work, guard, task = work, approved.guard(), approved.task(summarise())
    assert list(approved.state.cache.iterdir())
    assert guard.release(task, guard.perform(task, reports.append)) == Failure(code="domain_not_offered")
    assert (reports, kept.exists(), list(approved.state.cache.iterdir())) == ([TRAINING], False, [])
    assert approved.coordinator.received[-1] == ("DELETE", "/v1/studies/spots/domains/site", b"")


def test_withdrawal_holds_while_the_coordinator_is_away_and_is_told_later(approved):
    assert "Nothing was withdrawn" in approved.run("withdraw", typed="n\n", status=1).text
    assert "no domain other" in approved.run("withdraw", "--name", "other", "--yes", status=2).text
    tls, approved.coordinator.tls = approved.coordinator.tls, None
    said = approved.run("withdraw", "--yes", status=1).text
    assert "NOT been told" in said
    assert "wardround study withdraw spots north/site" in said
    assert approved.ask(summarise()) == "domain_not_offered"
    assert approved.json("status")["untold_withdrawals"] == [{"study": "spots", "domain": "site"}]
    approved.coordinator.tls = tls
    approved.add()
    assert [method for method, *_ in approved.coordinator.received[-2:]] == ["DELETE", "PUT"]
    assert (approved.json("status")["untold_withdrawals"], approved.ask(summarise())) == ([], "not_approved")


def test_a_new_key_keeps_approvals_and_a_new_authority_ends_them(approved):
    coordinator = approved.coordinator
    approved.run("join", coordinator.invitation(secret="twice"))
    assert approved.ask(summarise()) == "summary"
    ours, operators = (each.cert_pem.bytes().decode() for each in (coordinator.authority, trustme.CA()))
    assert (
        "another site or coordinator" in approved.run("join", coordinator.invitation(ca_pem=operators), status=2).text
    )
    assert "approve` again" in approved.run("join", coordinator.invitation(ca_pem=ours + operators)).text
    assert approved.ask(summarise()) == "not_approved"
