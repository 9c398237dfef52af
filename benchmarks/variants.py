"""The same study with one thing changed. Each variant predicts the same `test` rows, in the same order."""

import csv
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import safetensors.numpy
import torch

from benchmarks.cohorts import with_recipe
from benchmarks.figures import Answers, Predictions
from benchmarks.paper import papers_recipe
from benchmarks.predictions import Outcome, answers_of, files_of
from wardround.files import write_atomically
from wardround.model.vit.network import Network
from wardround.model.vit.pooling import pooling_of
from wardround.protocol.labels import NewLabel
from wardround.protocol.replies import Failure, Reply, Summary
from wardround.protocol.study import Study
from wardround.protocol.tasks import Score, Summarise, Task
from wardround_cli.simulation.data_folder import DataFolder
from wardround_cli.simulation.federation import Simulation

Respond = Callable[[Task], Reply]


@dataclass(frozen=True)
class Intercepted:
    """Sites that answer through `intercept(task, real_answer)`."""

    simulation: Simulation
    intercept: Callable[[Task, Respond], Reply]

    def ask(self, tasks: Sequence[Task]) -> list[Reply]:
        return [self.intercept(task, lambda real: self.simulation.sites.ask([real])[0]) for task in tasks]


@dataclass(frozen=True)
class Variants:
    data: DataFolder
    state: Path
    simulation: Simulation

    def predictions(self, name: str) -> Predictions:
        """They are kept with the simulation, so a benchmark that was stopped goes on with the next variant."""
        path = self.simulation.folder / "variants" / name
        if not path.exists():
            made = enumerate(VARIANTS[name](self))
            arrays = {f"{field} {number}": array for number, each in made for field, array in vars(each).items()}
            write_atomically(path, safetensors.numpy.save(arrays))
        arrays = safetensors.numpy.load_file(path)
        return [Answers(arrays[f"probabilities {n}"], arrays[f"unfamiliar {n}"]) for n in range(len(arrays) // 2)]

    def with_recipe(self, **settings: float) -> Predictions:
        return self._with_study(with_recipe(self.data.study, **settings))

    def with_seed(self, more: int) -> Predictions:
        return self._with_study(self.data.study.model_copy(update={"seed": self.data.study.seed + more}))

    def as_in_the_paper(self) -> Predictions:
        return papers_recipe([self.simulation.sites.embeddings(each) for each in self.simulation.arrivals])

    def without_whitening(self) -> Predictions:
        """No site sends axes. The between-site term, which the means give, stays."""

        def withhold(task: Task, answer: Respond) -> Reply:
            reply = answer(task)
            return reply.model_copy(update={"axes": reply.axes[:0]}) if isinstance(reply, Summary) else reply

        return self._intercepted("no-whitening", withhold)

    def without_refresh(self) -> Predictions:
        """Each site's statistics stay as they were under the adapter that its own round ended with."""
        sent: dict[tuple[str, str], Summary] = {}
        kept: dict[str, Summary] = {}

        def stale(task: Task, answer: Respond) -> Reply:
            reply, request, name = answer(task), task.request, task.domain.name
            if isinstance(request, Summarise):
                sent[name, request.weights.digest] = reply
                return kept.get(name, reply).with_labels(len(task.study.labels))
            if isinstance(request, Score):
                kept.setdefault(name, sent[name, request.classifier.adapter])
            return reply

        return self._intercepted("no-refresh", stale)

    def earlier_sites_offline(self) -> Predictions:
        def answer_once(task: Task, answer: Respond) -> Reply:
            return answer(task) if self._is_arriving(task) else Failure(code="site_offline")

        return self._intercepted("offline", answer_once)

    def in_floats(self) -> Predictions:
        """The last model, with no case embedded in integers."""
        outcome = Outcome.of(self.simulation, self.simulation.run())
        model, sites = outcome.published[-1], outcome.sites
        a, b = (torch.tensor(array) for _, array in model.weights)
        network = Network(sites[0].backbone, a, b, pooling_of(self.data.study))
        pixels = (torch.from_numpy(site.domain.pixels([index])) for site in sites for index in site.splits["test"])
        embeddings = torch.cat([network.embed_exactly(case) for case in pixels])
        return [answers_of(model.head, embeddings, outcome.label_count, model.familiar)]

    def in_reverse(self) -> Predictions:
        return self._final([dict(reversed(self.data.sites.items()))])

    def each_alone(self) -> Predictions:
        """Each site's own model on its own cases: the one variant that knows the site."""
        return self._final([{name: folder} for name, folder in self.data.sites.items()])

    def pooled(self) -> Predictions:
        """All cases at one site, which is what a federation can hope to reach."""
        study, folder = self.data.study, self.simulation.folder / "pooled"
        linked = json.dumps([str(each) for each in self.data.sites.values()], ensure_ascii=False)
        write_atomically(folder / "domain.toml", f"linked_folders = {linked}".encode())
        with (folder / "labels.csv").open("w", newline="", encoding="utf-8") as sheet:
            writer = csv.writer(sheet)
            writer.writerow(["label", "patient", "split", *study.inputs, *["mask"] * study.mask])
            for arrival in self.simulation.arrivals:
                for case, row, paths in files_of(self.data, arrival):
                    writer.writerow([row.label, f"{arrival.ref.name} {case.patient}", case.split, *paths])
        return self._final([{"pooled": folder}])

    def _with_study(self, study: Study) -> Predictions:
        simulation = Simulation(replace(self.data, study=study), self.state, self.simulation.policy)
        return Outcome.of(simulation, simulation.run()).predictions()

    def _is_arriving(self, task: Task) -> bool:
        return task.domain == self.simulation.arrivals[task.round - 1].ref

    def _intercepted(self, name: str, intercept: Callable[[Task, Respond], Reply]) -> Predictions:
        with TemporaryDirectory(dir=self.simulation.folder, prefix=name) as models:
            versions = self.simulation.run(Intercepted(self.simulation, intercept), Path(models).name)
            return Outcome.of(self.simulation, versions).predictions()

    def _final(self, federations: Sequence[dict[str, Path]]) -> Predictions:
        """Only the last round's predictions, since these federations' earlier rounds hold other sites."""
        labels = [NewLabel(**label.model_dump(exclude={"id"})) for label in self.simulation.arrivals[-1].study.labels]
        study = self.data.study.model_copy(update={"labels": tuple(labels)})
        answers, contents = [], []
        for sites in federations:
            simulation = Simulation(replace(self.data, study=study, sites=sites), self.state, self.simulation.policy)
            answers.append(Outcome.of(simulation, simulation.run()).predictions()[-1])
            contents.extend(_tested_contents(simulation))
        places = {content: place for place, content in enumerate(contents)}
        return [Answers.joined(answers).where(np.array([places[each] for each in _tested_contents(self.simulation)]))]


def _tested_contents(simulation: Simulation) -> list[bytes]:
    return [case.content for each in simulation.arrivals for case in each.domain.cases if case.split == "test"]


VARIANTS: dict[str, Callable[[Variants], Predictions]] = {
    "paper": Variants.as_in_the_paper,
    "alone": Variants.each_alone,
    "pooled": Variants.pooled,
    "no-adapter": lambda each: each.with_recipe(epochs=0),
    "fixed-rank": lambda each: each.with_recipe(min_rank=each.data.study.recipe.max_rank),
    "no-fusion": lambda each: each.with_recipe(initial_alpha=1.0),
    "no-contrastive": lambda each: each.with_recipe(contrastive_weight=0.0),
    "no-whitening": Variants.without_whitening,
    "no-refresh": Variants.without_refresh,
    "offline": Variants.earlier_sites_offline,
    "reverse": Variants.in_reverse,
    "floats": Variants.in_floats,
    "seed+1": lambda each: each.with_seed(1),
    "seed+2": lambda each: each.with_seed(2),
}
