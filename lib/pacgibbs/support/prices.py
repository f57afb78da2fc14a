"""What a certificate for one drawn model pays beside its complexity."""

import math

# The prior's standard deviations: 32 values, each √2 times the last, from 0.0005 to 23.
SCALES = tuple(2 ** (k / 2 - 11) for k in range(32))
# The family that this prior was chosen from, which is paid for too. It has a scale for each layer
# or each tensor; this grid or every other value of it; and a centre at zero or at a fresh draw.
FORMS = 8


def price(n: int, delta: float) -> float:
    """In nats: Maurer's 2√n and Markov's 1/δ."""
    return math.log(2 * math.sqrt(n)) - math.log(delta)
