"""The one table of the built-in measures. It needs no torch, so that planning can read it."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Traits:
    batched: bool = False  # it takes many chains at once, and not one network at a time
    reads_data: bool = True
    reads_test_set: bool = False
    reads_reference: bool = False
    needs_classes: bool = False


# Each is the function of that name in `measures`. A measure of your own has the default traits.
BUILT_IN = {
    "risk": Traits(batched=True),
    "dist_fro": Traits(batched=True, reads_data=False, reads_reference=True),
    "dist_l2": Traits(batched=True, reads_data=False, reads_reference=True),
    "par_norm": Traits(batched=True, reads_data=False),
    "path_norm": Traits(batched=True, reads_data=False),
    "sum_fro": Traits(batched=True, reads_data=False),
    "gap": Traits(batched=True, reads_test_set=True),
    "margin": Traits(needs_classes=True),
    "gradient_norm": Traits(),
    "fisher_rao": Traits(needs_classes=True),
    "spectral_product": Traits(),
}
NORMS = tuple(name for name, traits in BUILT_IN.items() if not traits.reads_data)
NEURAL = Traits(batched=True, reads_data=False)


def by_name(measure: Any) -> Any:
    """A built-in measure's name, if that is what the function is. Anything else as it is."""
    is_ours = getattr(measure, "__module__", "") == "pacgibbs.measures"
    return measure.__name__ if is_ours and getattr(measure, "__name__", "") in BUILT_IN else measure


def why_nan(name: str) -> str:
    if name == "path_norm":
        return (
            "the network with squared weights overflows, or gives a negative sum as a layer that "
            "normalises can make it do. PathNorm is then undefined, so choose another measure"
        )
    return "its computation overflows or divides by zero"
