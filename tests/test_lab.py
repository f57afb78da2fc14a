"""The lab's checks, on typical wrong answers. nbval runs them on the right ones."""

import math

import pytest
import torch

from tools import worksheet
from tools.notebooks import Notebook

LAB = Notebook(worksheet.SOLUTIONS)
SOURCES = ["".join(cell["source"]) for cell in LAB.content["cells"]]
SOLUTIONS = "\n".join(source for source in SOURCES if "# Solution" in source)
CHECKS = {"kl": "kl", "kl_inverse": "inverse", "sgld": "sgld", "measure": "measure"}
CHECKS["corollary_4"] = "bound"


def check(function, source):
    names = {"math": math, "torch": torch}
    exec(f"from pacgibbs import hypothesis_of\n{LAB.source('checks')}\n{source}", names)
    names[f"check_{CHECKS[function]}"](names[function])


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
        ("sgld", "torch.randn(weights.shape,", "torch.randn(1,", "mean is|its own noise"),
        ("measure", "square().sum()", "norm()", "squared"),
        ("measure", "square().sum()", "square()", "one number"),
        ("corollary_4", "nu_h_prime - nu_h", "nu_h - nu_h_prime", "in that order"),
        ("corollary_4", "delta**2", "delta", "should be squared"),
    ],
)
def test_each_check_passes_the_solution_and_names_a_typical_slip(function, right, wrong, message):
    assert right in SOLUTIONS
    check(function, SOLUTIONS)
    with pytest.raises(AssertionError, match=message):
        check(function, SOLUTIONS.replace(right, wrong))


def test_the_worksheet_is_the_solutions_with_each_one_left_out():
    text = worksheet.WORKSHEET.read_text("utf-8")
    assert text == worksheet.text(), "run `make publish`"
    assert text.count("write your code here") == len(CHECKS) and "return high" not in text
