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

from benchmarks.figures import Predictions
from benchmarks.observer import Observer
from benchmarks.paper import papers_recipe
from benchmarks.predictions import files_of, held_out_cases, predict_rounds, probabilities, published_after_each
from wardround.files import write_atomically
from wardround.model.prototypes import Head
from wardround.model.version import read_weights
from wardround.model.vit.network import Network
from wardround.protocol.labels import NewLabel
from wardround.protocol.replies import Directions, Failure, Reply, Scatter
from wardround.protocol.tasks import Adapter, Embed, Project, Solve, Task
from wardround_cli.simulation.data_folder import DataFolder
from wardround_cli.simulation.federation import Simulation

Answer = Callable[[Task], Reply]


@dataclass(frozen=True)
class Intercepted:
    """Sites that answer through `intercept(task, real_answer)`."""

    simulation: Simulation
    intercept: Callable[[Task, Answer], Reply]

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
            write_atomically(
                path, safetensors.numpy.save({str(n): each for n, each in enumerate(VARIANTS[name](self))})
            )
        rounds = safetensors.numpy.load_file(path)
        return [rounds[str(n)] for n in range(len(rounds))]

    def with_recipe(self, **settings: float) -> Predictions:
        return self.with_settings(recipe=self.data.study.recipe.model_copy(update=settings))

    def with_settings(self, **settings: object) -> Predictions:
        simulation = Simulation(replace(self.data, study=self.data.study.model_copy(update=settings)), self.state)
        return predict_rounds(Observer(simulation), simulation.run())

    def without_whitening(self) -> Predictions:
        """No site sends directions or a scatter. The between-site term, which the means give, stays."""

        def withhold(task: Task, answer: Answer) -> Reply:
            reply = answer(task)
            withheld = {Directions: {"directions": None}, Scatter: {"scatter": None}}
            return reply.model_copy(update=withheld.get(type(reply)))

        return self._intercepted("no-whitening", withhold)

    def without_refresh(self) -> Predictions:
        """Each site's statistics stay as they were under the last adapter of its own round."""
        own: dict[str, Adapter] = {}

        def stale(task: Task, answer: Answer) -> Reply:
            reply, request = answer(task), task.request
            if self._is_arriving(task):
                own.update({task.domain.name: request.weights} if isinstance(request, Embed) else {})
            elif isinstance(request, Embed | Solve | Project):
                adapter = own[task.domain.name]
                change = {"weights": adapter} if isinstance(request, Embed) else {"adapter": adapter.digest}
                return answer(task.model_copy(update={"request": request.model_copy(update=change)}))
            return reply

        return self._intercepted("no-refresh", stale)

    def earlier_sites_offline(self) -> Predictions:
        def answer_once(task: Task, answer: Answer) -> Reply:
            return answer(task) if self._is_arriving(task) else Failure(code="site_offline")

        return self._intercepted("offline", answer_once)

    def in_floats(self) -> Predictions:
        """The last model, with no case embedded in integers."""
        observer, (*_, (_, last)) = (
            Observer(self.simulation),
            published_after_each(self.simulation.run(name="observed")),
        )
        adapter, prototypes = read_weights(last.folder, last.manifest)
        sites = [observer.embeddings(arrival) for arrival in self.simulation.arrivals]
        network = Network(sites[0].backbone, torch.tensor(adapter.a), torch.tensor(adapter.b))
        pixels = (torch.from_numpy(site.domain.pixels([index])) for site in sites for index in site.splits["test"])
        embeddings = torch.cat([network.embed_exactly(case) for case in pixels])
        return [probabilities(Head.from_message(prototypes), embeddings, len(observer.labels))]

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

    def _is_arriving(self, task: Task) -> bool:
        return task.domain == self.simulation.arrivals[task.round - 1].ref

    def _intercepted(self, name: str, intercept: Callable[[Task, Answer], Reply]) -> Predictions:
        with TemporaryDirectory(dir=self.simulation.folder, prefix=name) as models:
            versions = self.simulation.run(Intercepted(self.simulation, intercept), Path(models).name)
            return predict_rounds(Observer(self.simulation), versions)

    def _final(self, federations: Sequence[dict[str, Path]]) -> Predictions:
        """Only the last round's predictions, since these federations' earlier rounds hold other sites."""
        labels = [NewLabel(**label.model_dump(exclude={"id"})) for label in self.simulation.arrivals[-1].study.labels]
        study, by_content = self.data.study.model_copy(update={"labels": tuple(labels)}), {}
        for sites in federations:
            simulation = Simulation(replace(self.data, study=study, sites=sites), self.state)
            final = predict_rounds(Observer(simulation), simulation.run())[-1]
            by_content.update(
                zip((case.content for _, case in held_out_cases(simulation.arrivals)), final, strict=True)
            )
        return [np.stack([by_content[case.content] for _, case in held_out_cases(self.simulation.arrivals)])]


VARIANTS: dict[str, Callable[[Variants], Predictions]] = {
    "paper": lambda each: papers_recipe(Observer(each.simulation)),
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
    "seed+1": lambda each: each.with_settings(seed=each.data.study.seed + 1),
    "seed+2": lambda each: each.with_settings(seed=each.data.study.seed + 2),
}
