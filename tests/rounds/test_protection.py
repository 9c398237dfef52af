"""A study under the default policy, as the coordinator sees it."""

import copy
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from tests.rounds.federation import Altered, simulation_of, write_site, write_study
from wardround.learning.exposure import NoisySum, Protection
from wardround.learning.statistics import group_means
from wardround.model.version import read_weights
from wardround.protocol import wire
from wardround.protocol.replies import Comparison
from wardround.protocol.tasks import Calibrate, Classifier, Compare, Task
from wardround_cli.simulation.report import figures
from wardround_client.consent.account import Account, account_name
from wardround_client.consent.policy import MAX_AUC
from wardround_server.rounds.rebuild import rebuild
from wardround_server.rounds.run import run_round
from wardround_server.rounds.stored import read_contributions


@pytest.fixture(scope="module")
def simulation(tmp_path_factory, tiny_backbone):
    folder = tmp_path_factory.mktemp("data")
    write_site(folder / "a", {"red": 80, "green": 80})
    write_site(folder / "b", {"green": 20, "blue": 20})
    write_site(folder / "c", {"red": 15, "blue": 15})
    write_study(folder, tiny_backbone)
    return simulation_of(folder, tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="module")
def study(simulation):
    """The versions, and all that was sent for them."""
    sent = []
    return list(
        simulation.run(Altered(simulation.sites, lambda task, reply: sent.append((task, reply)) or reply))
    ), sent


def test_it_learns_with_no_adapter_and_says_why(simulation, study):
    last = study[0][-1]
    assert figures(simulation.with_exact_scores(last).domains)["accuracy"] > 90
    assert not read_weights(last.folder, last.manifest)[0].b.any()
    assert "only a site under the policy `trusting`" in last.manifest.verdict.training


def test_no_mean_leaves_exact_and_every_round_gets_the_same_one(simulation, study):
    for arrival in simulation.arrivals:
        summaries = [reply for task, reply in study[1] if (task.domain, reply.step) == (arrival.ref, "summary")]
        embeddings, last = simulation.sites.embeddings(arrival), summaries[-1]
        sample = embeddings.sample(embeddings.frozen(), "train")
        errors = (last.means - group_means(sample.embeddings, sample.labels, 3).numpy())[last.patients > 0]
        assert errors.std(axis=1) == pytest.approx(last.deviations[last.patients > 0], rel=0.25)
        assert {wire.encode(each.with_labels(3)) for each in summaries} == {wire.encode(last)}
    assert [task.domain.name for task, reply in study[1] if reply.step == "projection"] == ["a", "b", "c"]


def test_the_same_study_gives_the_same_model_and_another_key_another(simulation, study, tmp_path):
    twin = simulation.sites_in(tmp_path / "twin")
    other = simulation.sites_in(tmp_path / "other")
    (tmp_path / "other" / "noise.key").write_bytes(bytes(32))
    same, different = (list(simulation.run(sites, name))[-1] for sites, name in ((twin, "twin"), (other, "other")))
    assert same.manifest.weights_sha256 == study[0][-1].manifest.weights_sha256 != different.manifest.weights_sha256


def test_the_seed_and_the_manifest_do_not_give_the_noise_of_a_simulation(simulation):
    arrival = simulation.arrivals[0]
    guess = copy.copy(arrival.domain)
    guess.cases = guess.cases[1:]
    vars(guess).pop("secret", None)
    assert guess.digest == arrival.ref.digest
    names = {account_name(arrival.study, each, simulation.policy) for each in (arrival.domain, guess)}
    assert len(names) == 2


def test_a_withdrawal_takes_the_domain_out_of_later_projections_too(simulation, study, tmp_path):
    last = study[0][-1]
    run_round(last.manifest.study, 4, [], simulation.sites, last.folder, tmp_path / "4", leaving=["b/b"])
    before, after = (read_contributions(folder)[-1].projection for folder in (last.folder, tmp_path / "4"))
    assert len(before.basis) - len(after.basis) == 2


def test_a_rebuild_draws_no_new_noise(simulation, study, tmp_path):
    last = study[0][-1]
    history = [[simulation.arrivals[place].ref] for place in (0, 2)]
    rebuild(last.manifest.study, 4, history, simulation.sites, tmp_path / "4")
    before, after = (read_contributions(folder)[-1].summary for folder in (last.folder, tmp_path / "4"))
    np.testing.assert_array_equal(before.means, after.means)


def test_a_site_judges_for_a_hundred_rounds_within_its_limit(simulation, study, tmp_path):
    sites, first, last = simulation.sites_in(tmp_path), simulation.arrivals[0], study[0][-1]
    weights, prototypes = read_weights(last.folder, last.manifest)
    random = np.random.default_rng(0)

    def classifier(prototypes):
        return Classifier(adapter=weights.digest, prototypes=prototypes, sharpness=last.manifest.trust.sharpness)

    def ask(request):
        return sites.ask([Task(study=last.manifest.study, round=1, domain=first.ref, request=request)])[0]

    for _ in range(100):
        moved = prototypes.centre + random.normal(0, 0.2, prototypes.centre.shape).astype(np.float32)
        candidate = classifier(prototypes.model_copy(update={"centre": moved}))
        assert ask(Calibrate(classifier=candidate)).deviation > 0
        ask(Compare(previous=classifier(prototypes), classifier=candidate))
    swapped = classifier(prototypes.model_copy(update={"prototypes": prototypes.prototypes[[1, 0, 2]]}))
    harm = ask(Compare(previous=classifier(prototypes), classifier=swapped))
    assert harm == Comparison(patients=harm.patients, better=0, worse=0, taken_for_new=0, harmed=True)
    with closing(sqlite3.connect(tmp_path / "ledger.db")) as ledger:
        (spent,) = ledger.execute("SELECT total(exposure) FROM exposures").fetchone()
    limit = Protection.at_auc(MAX_AUC["standard"]).limit
    assert 0 < spent <= limit


def test_releases_that_each_take_their_whole_allowance_never_pass_the_limit(tmp_path):
    account = Account(tmp_path, "cases")

    def spend(question):
        return account.spend("judges", 0.4, question, lambda allowance, key: NoisySum(key, 1, allowance))

    first, *rest = (spend(bytes([number])) for number in range(40))
    assert first.exposure + sum(each.exposure for each in rest) == pytest.approx(0.4, abs=1e-4)
    assert (spend(bytes([0])), first.exposure) == (first, 0.1)
    assert first.total not in [each.total for each in rest]


def test_the_same_cases_under_another_embedding_are_another_release(simulation):
    arrival = simulation.arrivals[0]
    settings = arrival.study.settings.model_copy(update={"class_token": False})
    both = [arrival, replace(arrival, study=arrival.study.model_copy(update={"settings": settings}))]
    assert len({account_name(each.study, each.domain, simulation.policy) for each in both}) == 2
    long, short = (site.sample(site.frozen(), "train").embeddings for site in map(simulation.sites.embeddings, both))
    assert 3 * long.shape[1] == 4 * short.shape[1]
