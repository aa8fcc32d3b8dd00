"""What follows a run's last round, while its workers are up and a loss can still be made good."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from auxfed import signals
from auxfed.monitor.observer import LiveRun, Observer
from auxfed.preparation.store import memory_budget
from auxfed.runs import clients
from auxfed.runs.loop import unscheduled
from auxfed.runs.phases import Phases
from auxfed.state.store import ClientStore
from auxfed.storage.folder import RunFolder, strict
from auxfed_client.workers.states import BEST, MODELS


@dataclass
class Ending:
    """The last scores, the last checkpoint and the clients' models. It may be called again."""

    run: LiveRun
    store: ClientStore
    phases: Phases
    observers: Sequence[Observer[LiveRun]]
    late: RunFolder | None = None
    """The folder, if its last round was recorded before it was known to be the last."""
    models: ClientStore | None = None
    """The clients' models, in a store that outlasts the workers."""

    def __call__(self, status: str) -> None:
        if self.late and status == "finished":
            self._evaluate_last_round(self.late)
        if status != "diverged" and self.run.state.round:
            self._score_clients()
        with signals.deferred():
            self.run.journal.save()
        self.keep_models()

    def keep_models(self) -> None:
        if self.run.trial.has_personal_models:
            store, models = self.store, ClientStore(memory_budget(self.run.experiment.execution))
            store.discard()  # what a round that was abandoned had staged
            for client in store.clients():
                models.restore(client, store.state(client, (MODELS, BEST)), 0, whole=True)
            self.models = models

    def _evaluate_last_round(self, folder: RunFolder) -> None:
        run, (record,) = self.run, deque(folder.records(), maxlen=1)
        if "train_loss" in record:
            return
        scores, by_client = self.phases.evaluator(run.state)(run.state)
        scores = {name: strict(value) for name, value in scores.items()}
        scores |= unscheduled(run, run.state)
        with signals.deferred():
            if by_client:
                run.journal.add_client_scores(by_client)
            folder.replace_last_record(record | scores)
            run.journal.selection = run.journal.selection.after(record | scores)
            run.journal.commit(run.state)
        for observer in self.observers:
            observer.evaluated_late(run, scores)

    def _score_clients(self) -> None:
        """Records how well the final weights serve each client, if the rounds haven't."""
        run, evaluator = self.run, self.phases.evaluator(self.run.state)
        line = evaluator.final_client_scores(run.state)
        if not line and (by_example := evaluator.test_accuracies(run.state)) is not None:
            line = {"round": run.state.round, **clients.accuracies(evaluator.problem, by_example)}
        if line:
            run.journal.set_client_scores(line)
