"""The direct comparisons: does a model give the same outputs when it is asked in another way?

One of them stands in for many rules. Calling the user's own object on one example at a time shows
a copy that lost something, statistics of the batch, padding and a wrong mode alike.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pacgibbs.intake.calling import Call, output_parts
from pacgibbs.intake.copying import evaluate_all, modules_in, overrides_modes, registered
from pacgibbs.intake.data import rows, tables
from pacgibbs.intake.data.reading import Regrouping
from pacgibbs.intake.data.source import Block

SPOTS = 200  # examples that are tried alone
_BY_BATCH = (
    "the model's prediction depends on the other examples in its batch. Replace any statistic of "
    "the batch by a constant, and give batch normalisation track_running_stats=True."
)
UNCHECKED = (
    "The examples could not be tried outside their batches, so a prediction may depend on the "
    "others in its batch. Let the model take a batch of one, and pass arrays, a data set, or a "
    "loader that can batch any of its examples."
)
_PADDING = (
    "Some outputs change when their examples are batched alone, so the errors are not "
    "independent. Mask the padding, pad to a fixed length, or use batch_size=1; and keep anything "
    "random out of the loader's collate_fn."
)


def values_of(outputs: Any, count: int) -> Any:
    """A model's prediction as [count, anything]: floats in a tensor on the CPU, or labels."""
    main = output_parts(outputs)[0]
    if isinstance(main, Tensor) and main.is_floating_point():
        values: Any = main.detach().cpu().clone()
    else:
        values = np.array(rows.as_numpy(main))
        values = torch.from_numpy(values) if values.dtype.kind == "f" else values
    return values.reshape(count if values.shape[:1] == (count,) else 1, -1)


def same(expected: Any, found: Any, precision: float = 1e-3) -> bool:
    """Whether two results of `values_of` differ by no more than rounding could."""
    if tuple(expected.shape) != tuple(found.shape):
        return False
    if not (isinstance(expected, Tensor) and isinstance(found, Tensor)):
        return bool(expected.tolist() == found.tolist())
    rounding = 20 * torch.finfo(found.dtype).eps
    expected, found = expected.double(), found.double()
    scales = expected.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
    near = (expected - found).abs() <= max(precision, rounding) * scales.clamp_min(scales.mean())
    if not (near | (expected == found) | (expected.isnan() & found.isnan())).all():
        return False
    # Scores that lie close together can change their order within that margin.
    flips = int((expected.argmax(1) != found.argmax(1)).sum())
    return rounding > precision or flips <= 1 + len(found) // 100


class Spots:
    """Examples from all through a pass, each with the output that it got in its block."""

    def __init__(self) -> None:
        self.kept: list[tuple[Block, Any]] = []
        self._every, self._seen = 1, 0

    def add(self, block: Block, outputs: Any) -> None:
        while (self._seen + len(block)) / self._every > 2 * SPOTS:
            self.kept, self._every = self.kept[::2], 2 * self._every
        places = range(-self._seen % self._every, len(block), self._every)
        self._seen += len(block)
        if (
            places
            and block.has_rows
            and len(values := values_of(outputs, len(block))) == len(block)
        ):
            for row in (torch.tensor([place]) for place in places):
                self.kept.append((block.taken(row), rows.taken(values, row)))

    def chosen(self, count: int = SPOTS) -> list[tuple[Block, Any]]:
        places = np.linspace(0, len(self.kept) - 1, min(count, len(self.kept))).round()
        return [self.kept[int(place)] for place in places]


@contextmanager
def borrowed(model: Any) -> Iterator[None]:
    """The user's own object in evaluation mode. Afterwards its modules are as they were."""
    modules = modules_in(model)
    attributes = [dict(vars(module)) for module in modules]
    modes = [module.training for module in modules]
    held = (
        [t for each in modules for t in registered(each).values()]
        if overrides_modes(modules)
        else []
    )
    values = [(tensor, tensor.detach().clone()) for tensor in {id(t): t for t in held}.values()]
    try:
        evaluate_all(modules)
        yield
    finally:
        for module, before, training in zip(modules, attributes, modes, strict=True):
            if training and overrides_modes([module]):
                with suppress(NotImplementedError):
                    module.train()
            vars(module).clear()
            vars(module).update(before)
        for module, training in zip(modules, modes, strict=True):
            module.training = training  # a scripted one keeps this elsewhere
        for tensor, value in values:
            tensor.data.copy_(value)


def alone(model: Any, call: Call, spots: Sequence[tuple[Block, Any]], batch: int) -> list[str]:
    """Raises if an example gets another output by itself. Returns a doubt if that cannot be tried.

    A model that cannot take a batch of one gets the example twice, or else `batch` times.
    """
    for copies in dict.fromkeys((1, 2, batch)) if spots else ():
        try:
            index = torch.zeros(copies, dtype=torch.long)
            given = (
                single.inputs if copies == 1 else single.taken(index).inputs for single, _ in spots
            )
            found = [values_of(call(model, inputs), copies)[:1] for inputs in given]
        except Exception:  # the user's code may raise anything
            continue
        if not _all_same([output for _, output in spots], found):
            raise ValueError(_BY_BATCH)
        return []
    return [UNCHECKED]


def regrouped(scored: Any, own: Any, call: Call, ways: Iterable[Sequence[Regrouping]]) -> list[str]:
    """The same for batches that the user's code made, and so may have padded or mixed."""

    def outputs(model: Any, blocks: Sequence[Block]) -> Any:
        joined = rows.joined([values_of(call(model, b.inputs), len(b)) for b in blocks])
        # That code may sort a batch too.
        return joined.sort(0).values if isinstance(joined, Tensor) else np.sort(joined, 0)

    for way in (each for each in ways if each):
        try:
            together = [outputs(scored, [batch]) for batch, _ in way]
            apart = [outputs(own, parts) for _, parts in way]
        except Exception:  # an example alone may be too short for the model
            continue
        return [] if _all_same(together, apart) else [_PADDING]
    return [UNCHECKED]


def _all_same(expected: Sequence[Any], found: Sequence[Any]) -> bool:
    """Together where the shapes allow, since an output near 0 has no scale of its own."""
    both = *expected, *found
    if len({(type(each), each.shape[1]) for each in both}) == 1:
        return same(rows.joined(expected), rows.joined(found))
    return all(map(same, expected, found))


def require_same_as_copy(own: Any, call: Call, block: Block, expected: Any) -> None:
    try:
        agrees = same(expected, values_of(call(own, block.inputs), len(block)))
    except Exception:  # the user's code may raise anything
        agrees = False
    if not agrees:
        raise ValueError(
            "a copy of the model gives other outputs than the model itself, so copying loses "
            "something, such as the round at which boosting stopped. Save the model and load it "
            "again, or pass a function that gives `predict` those settings."
        )


def require_repeatable(model: Any, call: Call, block: Block) -> Any:
    """Returns the block's outputs."""
    first, again = (values_of(call(model, block.inputs), len(block)) for _ in range(2))
    if not same(first, again, 1e-6):
        raise ValueError(
            "the model is random, or changes as it runs, even in evaluation mode. "
            "Look for dropout that is called with training=True."
        )
    return first


def require_one_label(model: Any, call: Call, block: Block, any_values: bool) -> None:
    """In (x, a, b), b is the label only if the model reads a. Otherwise a may be, and b a weight.

    Unless labels may have `any_values`, a column of which no two are equal is taken for an id.
    """
    parts = list(block.inputs) if isinstance(block.inputs, tuple) else []
    usual = values_of(call(model, block.inputs), len(block))
    for place, part in list(enumerate(parts))[1:]:
        if np.shape(part) not in ((len(block),), (len(block), 1)):
            continue
        values = rows.as_numpy(part)
        if not any_values and len(set(values.ravel().tolist())) == len(block) > 10:
            continue
        numbers = values.dtype.kind in "biuf"
        others = [rows.as_tensor(part) * 0 + k for k in (0, 1)] if numbers else []
        others = [each if isinstance(part, Tensor) else each.numpy() for each in others]
        others.append(rows.taken(part, torch.arange(len(block)).roll(1)))
        try:
            calls = ((*parts[:place], other, *parts[place + 1 :]) for other in others)
            unread = all(same(usual, values_of(call(model, x), len(block)), 1e-6) for x in calls)
        except Exception:  # so it does read it
            unread = False
        if unread:
            raise ValueError(
                f"each example has {len(parts) + 1} items, and the model ignores item {place + 1}. "
                "Either that is the label, or the last one is. Pass (x, label) alone, or group "
                "several inputs as ((x1, x2), label)."
            )


def require_its_columns(model: Any, call: Call, block: Block) -> None:
    """A model fitted to named columns must get them in that order, or find them by name."""
    names = tables.names_of(block.inputs)
    own = getattr(model, "feature_names_in_", None)
    own = model.feature_name() if own is None and hasattr(model, "feature_name") else own
    if names is None or own is None or isinstance(model, nn.Module):
        return
    given, fitted = ([str(name).replace(" ", "_") for name in each] for each in (names, own))
    if given == fitted or not set(given) & set(fitted):
        return
    usual = values_of(call(model, block.inputs), len(block))
    with suppress(Exception):
        turned = tables.selected(block.inputs, [*range(1, len(names)), 0])
        if same(usual, values_of(call(model, turned), len(block))):
            return
    raise ValueError(
        f"the model reads columns by position, and the table's are not those that it was fitted "
        f"to: {tables.difference(given, fitted)}"
    )
