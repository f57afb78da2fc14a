"""A model with its examples: the one place where networks are shown to a measure, and scored."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda

from pacgibbs.data import Data, load
from pacgibbs.engine.backends import Backend
from pacgibbs.engine.chains import Batch
from pacgibbs.engine.devices import following
from pacgibbs.engine.gpu_norms import MOST_LAYERS, OnGpu
from pacgibbs.engine.model import Model
from pacgibbs.engine.model.paper import PaperModel
from pacgibbs.hypotheses import Hypotheses
from pacgibbs.measures import Measure
from pacgibbs.protocols import Protocol

# ν for each row of the weights, given each row's reference.
Evaluation = Callable[[Tensor, Tensor, Batch], Tensor]
_REMEMBERED = 8
_ATTENTION = (  # the plain kernel, and then the fused ones
    (cuda.math_sdp_enabled, cuda.enable_math_sdp),
    (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
)


@dataclass(frozen=True)
class Split:
    inputs: Any
    labels: Tensor

    @property
    def every(self) -> Tensor:
        return torch.arange(len(self.labels), device=self.labels.device)


@dataclass(frozen=True)
class Scores:
    """One network's smooth loss, counted loss and logits on each example, in float64."""

    loss: Tensor
    error: Tensor
    logits: Tensor

    def on(self, index: Tensor) -> "Scores":
        return Scores(self.loss[index], self.error[index], self.logits[index])


@dataclass(frozen=True, eq=False)
class Task:
    model: Model
    train: Split
    test: Split | None = None
    _recent: dict[bytes, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def device(self) -> torch.device:
        return self.model.device

    @cached_property
    def plain(self) -> "Task":
        """The one that measures read: see `Model.plain`."""
        return self if self.model.plain is self.model else replace(self, model=self.model.plain)

    def scores(self, weights: Tensor, split: Split, index: Tensor | None = None) -> Scores:
        index = split.every if index is None else index
        logits = self.model.scores(weights[None], split.inputs, index[None])[0].double()
        labels, losses = split.labels[index], self.model.losses
        return Scores(losses.smooth(logits, labels), losses.counted(logits, labels), logits)

    def errors(self, weights: Tensor, split: Split) -> Tensor:
        """Many networks' 0-1 losses [networks, examples], as `scores` gives them for one."""
        parts = []
        for some in weights.split(64 if weights.is_cuda else 12 if self.model.together else 1):
            logits = self.model.scores(some, split.inputs, split.every.expand(len(some), -1))
            labels = split.labels.expand(len(some), *split.labels.shape)
            parts.append(self.model.losses.counted(logits, labels))
        return torch.cat(parts)

    def loss(self, weights: Tensor, index: Tensor, factors: Tensor | None = None) -> Tensor:
        """Each row's smooth loss on its training examples."""
        return self.model.loss(weights, self.train.inputs, self.train.labels, index, factors)

    def on_batch(
        self, weights: Tensor, reference: Tensor, batch: Batch, protocol: Protocol
    ) -> Hypotheses:
        """The chains as a measure sees them at one step of sampling."""
        index = cache(lambda: self.test_batch(batch))
        return self.stepping(self.model.in_use(weights), reference, batch.examples, index, protocol)

    def all_scores(self, weights: Tensor) -> tuple[Scores, Scores | None]:
        """On all the training examples, and on the test set.

        The last few are kept, since many chains share a uniform draw or an h_SGD.
        """
        key = weights.detach().cpu().numpy().tobytes()
        found = self._recent.pop(key, None) or (
            self.scores(weights, self.train),
            self.scores(weights, self.test) if self.test else None,
        )
        self._recent[key] = found
        if len(self._recent) > _REMEMBERED:
            del self._recent[next(iter(self._recent))]
        return found

    def whole(
        self,
        measure: Measure,
        weights: Tensor,
        reference: Tensor,
        index: Tensor,
        protocol: Protocol,
        scores: Scores | None = None,
        test_scores: Scores | None = None,
    ) -> float:
        """A measure's value in a bound: on the whole sample `index`, where the network has
        `scores`. It is in float64 if the measure allows, since α multiplies it.
        """
        return self.measurer(weights, reference, index, protocol, scores, test_scores)(measure)

    def measurer(
        self,
        weights: Tensor,
        reference: Tensor,
        index: Tensor,
        protocol: Protocol,
        scores: Scores | None = None,
        test_scores: Scores | None = None,
    ) -> Callable[[Measure], float]:
        """`whole` for several measures, which share one forward pass, and so must not free it."""
        if self.plain is not self:
            weights, reference = self.model.as_used(torch.stack([weights, reference])).detach()
            return self.plain.measurer(weights, reference, index, protocol, scores, test_scores)
        model, x, labels = self.model, self.train.inputs, self.train.labels[index]
        known = cache(lambda: scores or self.scores(weights, self.train, index))
        tested = cache(lambda: test_scores or self.scores(weights, self.test_set))

        @cache
        def hypothesis(dtype: torch.dtype) -> Hypotheses:
            def logits(row: Tensor) -> Tensor:
                kept = known().logits[None].to(row.dtype)
                return model.known_logits(kept, row, x, index[None]).to(dtype)

            def test_risk() -> Tensor:
                return tested().loss.mean().reshape(1).to(dtype)

            row = model.in_use(weights).detach().to(dtype)[None].requires_grad_()
            layers, through = self.through_layers(row)
            own = cache(partial(logits, through))
            return self.hypotheses(
                row,
                reference.to(dtype)[None],
                index[None],
                protocol,
                test_risk,
                risk=cache(lambda: model.losses.smooth(own()[0], labels).mean(0, True)),
                logits=own,
                layers=layers,
            )

        def value(measure: Measure) -> float:
            with torch.enable_grad(), twice_differentiable():
                try:
                    return float(value_of(measure, hypothesis(torch.float64)).detach())
                except RuntimeError:  # the measure multiplies by float32 matrices of its own
                    return float(value_of(measure, hypothesis(weights.dtype)).detach())

        return value

    def test_batch(self, batch: Batch) -> Tensor:
        return batch.streams.integers(len(self.test_set.labels), batch.examples.shape[1])

    def stepping(
        self,
        weights: Tensor,
        reference: Tensor,
        index: Tensor,
        test_index: Callable[[], Tensor] | None,
        protocol: Protocol,
        keeps: bool = True,
    ) -> Hypotheses:
        def test_risk() -> Tensor:
            test = self.test_set
            assert test_index
            return self.model.loss(weights, test.inputs, test.labels, test_index())

        once = cache(test_risk) if test_index else test_risk
        return self.hypotheses(weights, reference, index, protocol, once, keeps=keeps)

    def alone(
        self,
        row: Tensor,
        reference: Tensor,
        index: Tensor,
        test_index: Callable[[], Tensor] | None,
        protocol: Protocol,
    ) -> tuple[Hypotheses, Tensor]:
        """One network for a measure that may differentiate, and the weights that its risk reads."""
        layers, through = self.through_layers(row)
        h = self.stepping(through, reference, index, test_index, protocol)
        return replace(h, weights=row, _layers=lambda: layers), through

    def through_layers(self, row: Tensor) -> tuple[Mapping[str, Tensor], Tensor]:
        """The layers, and the same weights made from them: a risk then has a gradient in both."""
        layers = self.model.layers(row)
        return layers, self._row(layers, row)

    def _row(self, given: Any, like: Tensor) -> Tensor:
        """Weights that a measure passes in: flat, or by name as in `h.layers`."""
        if isinstance(given, Mapping):
            given = torch.cat([given[name].flatten() for name in self.model.shapes])
        if not isinstance(given, Tensor) or given.numel() != like.numel():
            raise ValueError(
                f"weights must be like h.weights, of shape {tuple(like.shape)}, or like h.layers"
            )
        return given.reshape(like.shape).to(like.device)

    def hypotheses(
        self,
        weights: Tensor,
        reference: Tensor,
        index: Tensor,
        protocol: Protocol,
        test_risk: Callable[[], Tensor],
        risk: Callable[[], Tensor] | None = None,
        logits: Callable[[], Tensor] | None = None,
        layers: Mapping[str, Tensor] | None = None,
        keeps: bool = True,
    ) -> Hypotheses:
        """`risk`, `logits` and `layers` are given where they are known already.

        If it `keeps` its risk and its logits, the network runs once for each.
        """
        model, x, y = self.model, self.train.inputs, self.train.labels
        known: dict[tuple[str, bool], Tensor] = {}  # what was found with no gradient has none

        def risk_of(other: Any = None) -> Tensor:
            if other is not None:
                return model.loss(self._row(other, weights), x, y, index).to(weights.dtype)
            if (key := ("risk", torch.is_grad_enabled())) not in known or not keeps:
                known[key] = risk() if risk else model.loss(weights, x, y, index)
            return known[key]

        def logits_of(other: Any = None) -> Tensor:
            if other is not None:
                return _only(model.logits(self._row(other, weights), x, index)).to(weights.dtype)
            if (key := ("logits", torch.is_grad_enabled())) not in known or not keeps:
                known[key] = _only(logits() if logits else model.logits(weights, x, index))
            return known[key]

        def layers_of() -> Mapping[str, Tensor]:
            return model.layers(weights if len(weights) == 1 else _only(weights))

        def response_to_ones(values: Tensor, squares_frozen: bool = False) -> Tensor:
            return model.response_to_ones(values.to(weights.device), x, squares_frozen)

        sizes = model.layer_sizes(protocol.splits_biases)
        kind = OnGpu if weights.is_cuda and len(sizes) <= MOST_LAYERS else Hypotheses
        return kind(
            weights=weights,
            reference=reference,
            layer_sizes=sizes,
            shapes=model.shapes,
            protocol=protocol,
            risk=risk_of,
            test_risk=test_risk,
            response_to_ones=response_to_ones,
            logits=logits_of,
            _layers=lambda: layers or layers_of(),
            _inputs=lambda: model.inputs(x, _only(index)),
            _labels=lambda: y[_only(index)],
        )

    @property
    def test_set(self) -> Split:
        if self.test is None:
            raise ValueError("the measure reads test_risk, but there is no test set")
        return self.test


@contextmanager
def twice_differentiable() -> Iterator[None]:
    """The fused kernels for attention have no second derivative. `sdpa_kernel` is slow to enter."""
    before = [is_on() for is_on, _ in _ATTENTION]
    for number, (_, switch) in enumerate(_ATTENTION):
        switch(number == 0)
    try:
        yield
    finally:
        for (_, switch), was_on in zip(_ATTENTION, before, strict=True):
            switch(was_on)


def _only(rows: Tensor) -> Tensor:
    if len(rows) != 1:
        raise ValueError("this measure reads one network, so it needs `one_at_a_time`")
    return rows.squeeze(0)


def value_of(measure: Measure, h: Hypotheses) -> Tensor:
    with following(h.weights.device):
        value: Any = measure(h)
    if not isinstance(value, Tensor) or not value.is_floating_point():
        found = getattr(value, "dtype", type(value).__name__)
        raise ValueError(f"the measure must return a differentiable float tensor, not {found}")
    if value.numel() != 1:
        raise ValueError(f"the measure must return a scalar, not shape {tuple(value.shape)}")
    return value.reshape(1)


def roughened(task: Task) -> Task:
    """The same on tensor cores, if there are any. Nothing that it computes may enter a bound."""
    if not isinstance(task.model, PaperModel) or task.model.rough is task.model.backend:
        return task
    return Task(PaperModel(task.model.rough), task.train, task.test)


def load_task(data: Data, backend: Backend) -> Task:
    train, test = (
        Split(*(torch.from_numpy(array).to(backend.device) for array in (part.images, part.labels)))
        for part in load(data)
    )
    return Task(PaperModel(backend), train, test)
