"""Rebuilds a stored run's module, layout and scaling, each from as little as it needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from aux_opt import Vectors
from auxfed.backends.opening import coordinating
from auxfed.config.experiment import Experiment
from auxfed.preparation.algorithm import build_algorithm
from auxfed.preparation.data import Objects
from auxfed.preparation.fitting import Fitted, fit
from auxfed.preparation.model import as_network, own_factory
from auxfed.preparation.personal import set_personal
from auxfed.runs import metadata
from auxfed.runs.clients import Roster
from auxfed.storage import data_files
from auxfed.storage.folder import RunFolder
from auxfed.storage.layout import StoredLayout
from auxfed_client.data.scaling import Scaling
from auxfed_client.model.built_in import BuiltIn
from auxfed_client.model.frozen import NARROW, replace_frozen
from auxfed_client.model.network import Network
from auxfed_client.model.recipe import ModelRecipe, is_lazy
from auxfed_common.errors import InputError


@dataclass(frozen=True)
class Rebuilder:
    """What a stored run's files don't hold. `about` is its run.json.

    Where run.json lacks a description, it is derived from the model, or at last from the data.
    """

    folder: RunFolder
    about: dict[str, Any]
    experiment: Experiment
    objects: Objects

    def module(self, tensors: Vectors) -> nn.Module:
        """Returns a new module with these tensors, and any others as the run began with them."""
        with coordinating(self.experiment):
            module = self._sized_module(tensors)
            if metadata.of_shapes(module) != self.about["fingerprints"]["model"]:
                raise InputError(metadata.ANOTHER_MODEL)
            if dict(module.named_parameters()).keys() - tensors.keys():
                self._restore_frozen(module)
        state = module.state_dict(keep_vars=True) | dict(module.named_buffers())
        with torch.no_grad():
            for name in tensors.keys() & state.keys():
                state[name].copy_(tensors[name])
        layout = self.about["layout"]
        if self.experiment.execution.precision == "full" and (not layout or layout["widens"]):
            frozen = ((n, p) for n, p in module.named_parameters() if not p.requires_grad)
            replace_frozen(module, {n: p.to(self._dtype) for n, p in frozen if p.dtype in NARROW})
        return module.eval()

    def layout(self, saved: Vectors) -> StoredLayout:
        """Returns where the tensors lie in a checkpoint. `saved` are those of a model's file."""
        if self.about["layout"]:
            return StoredLayout.from_json(self.about["layout"])
        self._require("model", "algorithm")
        with coordinating(self.experiment):
            module = self._sized_module(saved)
            algorithm = build_algorithm(self.experiment, self.objects.algorithm, is_new=False)
            personal = set_personal(self.experiment, algorithm, network := Network(module))
        return StoredLayout.of(network, personal.buffers, algorithm.keeps_own_model, widens=True)

    def scaling(self) -> Scaling:
        if (stored := self.about["scaling"]) is None:
            return self.fitted.scaling
        mean, std = (
            values and torch.tensor(values, dtype=self._dtype).view(stored["shape"])
            for values in (self.about["input_mean"], self.about["input_std"])
        )
        return Scaling(self._dtype, stored["keep_integers"], stored["keep_bytes"], mean, std)

    def roster(self) -> Roster:
        if not (clients := self.folder.clients()):
            return Roster.of(self.fitted)
        sizes = clients["sizes"].copy if clients["sizes"] else self._sizes
        return Roster(clients["clients"], clients["names"], sizes)

    def _sizes(self) -> Mapping[str, Any]:
        return Roster.of(self.fitted).sizes()

    @cached_property
    def fitted(self) -> Fitted:
        """The run's data, read again."""
        self._require(*self.about["objects"])
        with coordinating(self.experiment):
            algorithm = build_algorithm(self.experiment, self.objects.algorithm, is_new=False)
            stored = data_files.read(self.folder)
            experiment, fitted = fit(self.experiment, self.objects, algorithm, None, stored)
        found = metadata.of_data(experiment, fitted.data, fitted.partition)
        if found != self.about["fingerprints"]["data"]:
            raise InputError("The data has changed since this run began, and this needs it")
        return fitted

    @property
    def _dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.experiment.dtype)
        return dtype

    @cached_property
    def _recipe(self) -> ModelRecipe:
        self._require("model")
        settings, sizes = self.experiment.model, self.about["built_in"]
        factory = own_factory(settings, self.objects.model)
        if factory is None and sizes:
            factory = BuiltIn(settings.name, tuple(sizes["shape"]), sizes["outputs"], settings.args)
        return (
            ModelRecipe(factory, self.experiment.seed, self._dtype, lora=self.experiment.lora)
            if factory
            else self.fitted.recipe
        )

    def _sized_module(self, tensors: Vectors) -> nn.Module:
        module = self._recipe.build()
        if is_lazy(module):  # loading gives its layers their sizes
            module.load_state_dict(tensors, strict=False)
        return module

    def _restore_frozen(self, module: nn.Module) -> None:
        """Gives the module the frozen weights that the run's file leaves out."""
        network = as_network(module, self.experiment.model.weights, self._recipe)
        frozen = network.frozen()
        if metadata.of_frozen(frozen, self._dtype) != self.about["fingerprints"]["frozen"]:
            raise InputError("The model's frozen weights aren't those that this run began with")
        replace_frozen(module, frozen)

    def _require(self, *names: str) -> None:
        needed = [name for name in names if name in self.about["objects"]]
        if missing := [name for name in needed if name not in self.objects.given()]:
            raise InputError(
                f"This needs what the run was given as {', '.join(missing)}: pass that to "
                "auxfed.load. The run's records, and the tensors of `weights()`, need nothing"
            )
