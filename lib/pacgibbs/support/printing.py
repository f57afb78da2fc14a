"""Numbers rounded in the direction that keeps a guarantee true, and text for LaTeX."""

import math
from decimal import ROUND_CEILING, Context, Decimal


def rounded_up(bound: float, digits: int = 4) -> float:
    """The least number with so many decimal places that is not below `bound`."""
    if not math.isfinite(bound) or digits > 17:
        return bound
    step = Decimal(1).scaleb(-digits)
    return float(Decimal(repr(float(bound))).quantize(step, ROUND_CEILING))


def chance(delta: float) -> str:
    """δ to six figures, and never less than it is."""
    return f"{float(Context(6, ROUND_CEILING).create_decimal(repr(float(delta)))):g}"


_LATEX = {c: rf"\{c}" for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "\n": " ",
}


def as_latex(text: str) -> str:
    """Text that stays text in a LaTeX table."""
    return text.translate(str.maketrans(_LATEX))
