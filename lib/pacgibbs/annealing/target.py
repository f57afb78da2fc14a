"""What a fit and a chain descend: ν = β risk + (1 − β) measure, on minibatches of one sample."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pacgibbs.annealing.batches import batches
from pacgibbs.engine.chains import Batch
from pacgibbs.engine.graphs import Slot
from pacgibbs.engine.model import derivative
from pacgibbs.engine.streams import OwnStreams
from pacgibbs.engine.task import Evaluation, Scores, Task
from pacgibbs.sampler import BATCH_SIZE

_CHEAP = 4_000_000  # products of a weight and an example that cost less than a step's overhead
_LARGEST_BATCH = 2048


@dataclass(frozen=True)
class Target:
    task: Task
    index: Tensor  # the examples that the bound scores
    beta: float = 1.0
    measure: Evaluation | None = None
    reference: Tensor | None = None  # drawn apart from any chain
    units: Tensor | None = None  # the model's weights are those given here, times these

    @property
    def dtype(self) -> torch.dtype:
        return self.task.model.dtype

    @cached_property
    def batch_size(self) -> int:
        """As large as is cheap, since a minibatch's noise is paid for as work."""
        model = self.task.model
        if model.reuses_weights:
            return BATCH_SIZE
        return min(max(_CHEAP // sum(model.sizes), BATCH_SIZE), _LARGEST_BATCH)

    def some(self, most: int, generator: torch.Generator) -> Tensor:
        order = torch.randperm(len(self.index), generator=generator, device=self.index.device)
        return self.index[order[:most]]

    def scores(self, weights: Tensor, index: Tensor) -> Scores:
        weights = weights if self.units is None else weights * self.units
        return self.task.scores(weights.to(self.dtype), self.task.train, index)

    def error(self, weights: Tensor, index: Tensor) -> float:
        return float(self.scores(weights, index).error.nan_to_num(1).mean())

    def gradients(
        self, hardness: Tensor | None, chains: int, generator: torch.Generator, shared: bool = False
    ) -> "Gradients":
        return Gradients(self, hardness, chains, generator, shared)


class Gradients:
    """From weights [chains, D] to an estimate of ∇ν. Calling it draws new batches first.

    The risk's batches favour hard examples. A measure's do not, since it may read them freely.
    """

    def __init__(
        self,
        target: Target,
        hardness: Tensor | None,
        chains: int,
        generator: torch.Generator,
        shared: bool,
    ) -> None:
        self.target, self.chains, self.generator = target, chains, generator
        shape, device = (1 if shared else chains, target.batch_size), target.index.device
        self._favoured, self._even = (
            batches(target.index, h, shape, generator) for h in (hardness, None)
        )
        self._index, self._factors, self._examples = (Slot(device) for _ in range(3))
        self._measure = None if target.beta == 1 else target.measure
        self._units = None if target.units is None else target.units.to(target.dtype)
        self._rows = torch.arange(chains, device=device)
        self._shares = torch.full((chains,), 1 - target.beta, dtype=target.dtype, device=device)

    def __call__(self, weights: Tensor) -> Tensor:
        self.draw()
        return self.at(weights)

    def draw(self) -> None:
        if self.target.beta:
            index, factors = next(self._favoured)
            self._index.put(index.expand(self.chains, -1))
            self._factors.put(None if factors is None else factors.expand(self.chains, -1))
        if self._measure:
            self._examples.put(next(self._even)[0].expand(self.chains, -1))

    def at(self, weights: Tensor) -> Tensor:
        """On the batches that were drawn last."""
        target, train, measure = self.target, self.target.task.train, self._measure
        weights, terms = weights if self._units is None else self._units * weights, []
        if target.beta:
            index, factors = self._index.value, self._factors.value
            of_risk = target.task.model.gradient(
                weights, train.inputs, train.labels, index, factors
            )
            terms.append(of_risk if target.beta == 1 else target.beta * of_risk)
        if measure:
            assert target.reference is not None
            batch = Batch(
                self._rows, self._examples.value, OwnStreams([self.generator] * self.chains)
            )
            references = target.reference.expand(self.chains, -1)
            terms.append(derivative(lambda w: measure(w, references, batch), weights, self._shares))
        found = terms[0] if len(terms) == 1 else terms[0] + terms[1]
        return found if self._units is None else self._units * found
