"""What the arguments that several public calls share mean, said once for all their docstrings."""

import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

MEANINGS = {
    "risk": "The empirical risk: the mean loss on the sample, in [0, 1].",
    "budget": "The limit on kl, in nats.",
    "errors": "How many of the examples the model gets wrong.",
    "m": "The number of examples in the sample.",
    "n": "The number of examples that are scored.",
    "kl": "KL(posterior‖prior), in nats.",
    "delta": "The chance that the bound is allowed to fail.",
    "factory": "A function that returns a new `torch.nn.Module`. Its weights are drawn afresh.",
    "data": "The examples: a pair `(x, y)`, a Dataset, a DataLoader or any iterable of batches.",
    "test": "More examples, in any form of `data`, on which to measure the test risk.",
    "measure": "A built-in measure's name, or your own function of one network.",
    "beta": "If given, the measure becomes β risk + (1 − β) measure.",
    "prior_ratio": "The random share of the examples that the prior reads. They are not scored.",
    "lr": "Adam's learning rate in the training of the prior's centre.",
    "loss": "`loss(predictions, labels)`, which gives each example a value in [0, 1]. It gets "
    "the labels as you have them, and first if it names them first, as in `(y_true, y_pred)`. "
    "Without it the risk is the error rate.",
    "protocol": '"released" follows the authors\' code, and "described" their text.',
    "seed": "Fixes the split and every random draw.",
    "device": '"cpu" or "cuda"; or "auto", which takes a GPU for work that is wide enough.',
    "name": "What the certificate calls the model.",
    "classes": "The labels, in the order of the model's outputs.",
    "standardise": "Scale each column of a table by the mean and deviation of the prior's share. "
    "That step becomes part of the model.",
    "single_output": 'How to read a lone score: as a "logit", with class 1 above 0, or as a '
    '"probability", with class 1 above 0.5; or as a "log_probability".',
    "independent_weights": "Declares that the supplied weights owe nothing to `data`, as for a "
    "model that was pretrained elsewhere. They are then kept.",
    "independent_examples": "Declares that the rows are independent draws, even if some repeat.",
    "progress": "Whether to show a bar once the call has taken two seconds.",
}


def explained(function: _Function) -> _Function:
    """Completes the docstring's "Args:" from `MEANINGS`, in the order of the signature."""
    before, returns, after = (inspect.getdoc(function) or "").partition("\n\nReturns:")
    summary, _, listed = before.partition("\n\nArgs:")
    meanings = MEANINGS | dict(re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", listed, re.MULTILINE))
    names = (name for name in inspect.signature(function).parameters if name in meanings)
    lines = "".join(f"\n    {name}: {meanings[name]}" for name in names)
    function.__doc__ = f"{summary}\n\nArgs:{lines}{returns}{after}"
    return function
