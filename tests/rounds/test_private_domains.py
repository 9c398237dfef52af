"""What the coordinator makes of domains under differential privacy."""

from tests.rounds.federation import favouring_merges, simulation_of, write_site, write_study
from wardround.model.predictor import Predictor
from wardround.model.version import read_weights
from wardround_client.consent.policy import Policy


class SomePrivate:
    def __init__(self, simulation, names):
        self.worker, self.names, self.asked = simulation.sites.worker, names, []

    def ask(self, tasks):
        self.asked += [(task.domain.name, task.request.step) for task in tasks if task.domain.name in self.names]
        policies = [
            Policy(epsilon=50) if task.domain.name in self.names else Policy(level="trusting") for task in tasks
        ]
        return [self.worker.answer(task, lambda _: None, policy) for task, policy in zip(tasks, policies, strict=True)]


def test_a_private_domain_is_asked_only_for_statistics_and_its_class_is_learnt(tmp_path, tiny_backbone):
    data = tmp_path / "data"
    write_site(data / "a", {"red": 60, "blue": 60})
    write_site(data / "b", {"red": 60, "green": 60})
    write_study(data, tiny_backbone)
    simulation = simulation_of(data, tmp_path / "state")
    sites = SomePrivate(simulation, {"a"})
    alone, mixed = simulation.run(sites)
    assert sites.asked == [("a", "summarise"), ("a", "project"), ("a", "summarise")]
    assert [(result.epsilon, result.confusion is None) for result in mixed.manifest.domains] == [
        (50, True),
        (None, False),
    ]
    assert mixed.manifest.verdict.candidate == "statistics", "only the private domain has blue, and it cannot follow"
    for version in (alone, mixed):
        assert Predictor(version.folder).predict({"path": data / "a" / "a-blue-62.png"}).label == "blue"


def test_the_adapter_goes_when_a_protected_domain_brings_most_of_a_class(tmp_path, tiny_backbone):
    data = tmp_path / "data"
    write_site(data / "a", {"red": 60, "blue": 60})
    write_site(data / "b", {"red": 60, "green": 60})
    write_study(data, tiny_backbone)
    simulation = simulation_of(data, tmp_path / "state")
    versions = list(simulation.run(favouring_merges(SomePrivate(simulation, {"b"}))))
    assert [read_weights(each.folder, each.manifest)[0].b.any() for each in versions] == [True, False]
    assert "no longer used" in versions[1].manifest.verdict.training
