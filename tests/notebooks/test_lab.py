"""The lab's checks, on typical wrong answers. nbval runs them on the right ones."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tools import trust, worksheet
from tools.notebooks import Notebook

LAB = Notebook(worksheet.SOLUTIONS)
SOURCES = ["".join(cell["source"]) for cell in LAB.content["cells"]]
SOLUTIONS = "\n".join(source for source in SOURCES if "# Solution" in source)
CHECKS = {"kl": "kl", "kl_inverse": "inverse", "sgld": "sgld", "measure": "measure"}
CHECKS["corollary_4"] = "bound"


def check(function, source):
    names = {"math": math, "np": np, "torch": torch}
    exec(f"from pacgibbs import hypothesis_of\n{LAB.source('checks')}\n{source}", names)
    names[f"check_{CHECKS[function]}"](names[function], *[names["kl"]] * (function == "kl_inverse"))


@pytest.mark.parametrize(
    ("function", "right", "wrong", "message"),
    [
        ("kl", "(q, p), (1 - q, 1 - p)", "(p, q), (1 - p, 1 - q)", "wrong way round"),
        ("kl", "math.log(a / b)", "math.log2(a / b)", "natural logarithm"),
        ("kl", " if a > 0", "", "0 ln 0"),
        ("kl_inverse", "return high", "return low", "upper end"),
        ("kl_inverse", "range(30)", "range(8)", "more often"),
        ("kl_inverse", "low, high = q, 1.0", "low, high = 0.0, q + 1e-300", "between q and 1"),
        ("sgld", "2 * step_size / alpha", "step_size / alpha", "factor of 2"),
        ("sgld", "math.sqrt(2 * step_size / alpha)", "(2 * step_size / alpha)", "square root"),
        ("sgld", "weights - step_size", "weights + step_size", "against the gradient"),
        ("sgld", "torch.randn(weights.shape,", "torch.randn(1,", "its own noise"),
        ("measure", "square().sum()", "norm()", "squared"),
        ("measure", "square().sum()", "square()", "one number"),
        ("corollary_4", "nu_h_prime - nu_h", "nu_h - nu_h_prime", "in that order"),
        ("corollary_4", "delta**2", "delta", "should be squared"),
        ("corollary_4", "kl_inverse(error,", "kl_inverse(nu_h,", "the training error"),
        ("measure", "h.risk()", "h.risk().item()", "whole gradient"),
        ("measure", "square().sum()", "square().sum().item()", "whole gradient"),
        ("sgld", "nu(weights, batch), w", "nu(weights, batches), w", "one batch at each step"),
        ("sgld", "torch.randn(", "torch.rand(", "Use randn"),
        ("sgld", "generator=generator", "generator=generator.manual_seed(1)", "in the loop"),
        ("sgld", "    return weights.detach()", "        return weights.detach()", "one step only"),
        ("sgld", "return weights.detach()", "pass", "`return` missing"),
        ("kl_inverse", "< budget", "> budget", "reversed"),
        ("kl_inverse", "kl(q, middle)", "kl(middle, q)", "q comes first"),
        ("kl_inverse", "return high", "high", "`return` missing"),
        ("kl", "return sum(", "sum(", "`return` missing"),
        ("kl", "return sum(", "raise NotImplementedError(", "not written yet"),
        ("kl", "math.log", "maths.log", "fails with NameError"),
    ],
)
def test_each_check_passes_the_solution_and_names_a_typical_slip(function, right, wrong, message):
    assert right in SOLUTIONS
    check(function, SOLUTIONS)
    with pytest.raises(AssertionError, match=message) as slip:
        check(function, SOLUTIONS.replace(right, wrong))
    assert slip.value._render_traceback_() == [str(slip.value)]


OTHER_FORMS = [
    "def kl(q, p, e=1e-9):\n"
    "    return q * math.log((q + e) / (p + e)) + (1 - q) * math.log((1 - q + e) / (1 - p + e))",
    "def kl(q, p):\n"
    "    q, p = np.clip([q, p], 1e-6, 1 - 1e-6)\n"
    "    return q * np.log(q / p) + (1 - q) * np.log((1 - q) / (1 - p))",
    "def kl(q, p):\n"
    "    q, p = torch.tensor([q, 1.0 - q]), torch.tensor([p, 1.0 - p])\n"
    "    return torch.xlogy(q, q / p).sum()",
    "def kl_inverse(q, budget):\n"
    "    low, high = q, 1\n"
    "    while high - low > 1e-7:\n"
    "        if kl(q, (low + high) / 2) > budget: high = (low + high) / 2\n"
    "        else: low = (low + high) / 2\n"
    "    return high",
    "def sgld(nu, weights, batches, alpha, step_size, generator):\n"
    "    w = weights.clone().requires_grad_()\n"
    "    for batch in batches:\n"
    "        w.grad = None\n"
    "        nu(w, batch).backward()\n"
    "        with torch.no_grad():\n"
    "            w += (2 * step_size / alpha) ** 0.5 * torch.randn_like(w) - step_size * w.grad\n"
    "    return w",
    "def measure(h, decay):\n    return decay * h.weights.norm() ** 2 + h.risk()[0]",
    "def measure(h, decay):\n"
    "    return h.risk() + decay * sum((each**2).sum() for each in h.layers.values())",
    "def corollary_4(error, nu_h, nu_h_prime, alpha, m, delta):\n"
    "    price = np.log(8) + np.log(m) / 2 - 2 * np.log(delta)\n"
    "    return np.float32(kl_inverse(error, max(alpha * (nu_h_prime - nu_h) + price, 0) / m))",
]


@pytest.mark.parametrize("form", OTHER_FORMS)
def test_every_check_accepts_other_right_answers(form):
    for function in CHECKS:
        if function != "sgld" or "def sgld" in form:
            check(function, f"{SOLUTIONS}\n{form}")


def test_the_worksheet_is_the_solutions_with_each_one_left_out():
    text = worksheet.WORKSHEET.read_text("utf-8")
    assert text == worksheet.text(), "run `make publish`"
    assert text.count("write your code here") == len(CHECKS) and "return high" not in text
    assert "The answer is folded" not in text and "Twenty" not in text


def test_the_sliders_are_trusted_without_git(monkeypatch):
    signed = []
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(trust, "NotebookNotary", lambda: SimpleNamespace(sign=signed.append))
    trust.main()
    assert len(signed) == 2
