"""The fixed features that a certificate may use, and so pays for. `features` computes them."""

from dataclasses import dataclass
from itertools import product


@dataclass(frozen=True)
class Design:
    """How an image's scattering coefficients become a row of features."""

    cells: tuple[int, int]  # the sides of the grids for the first and the second order
    power: float  # applied to every coefficient
    gain: float  # of the second order, against the first
    normalised: str  # to unit length: "never", each "image", or each "channel" partly


DESIGNS = [
    Design(*each)
    for each in product(
        ((7, 4), (5, 4), (7, 3), (7, 0)), (1, 0.5), (1, 2, 4), ("never", "image", "channel")
    )
]
USUAL_DESIGN = Design((7, 3), 0.5, 2, "channel")


@dataclass(frozen=True)
class Preparation:
    """A fixed step on each image, before its scattering features are taken."""

    upright: float | None = None  # if given, how far a straightened image is resized
    tone: str = "plain"
    mirrored: bool = False  # the features are averaged with those of the mirror image


# The family, which a certificate with any of its members pays for.
PREPARATIONS = [
    Preparation(upright, tone, mirrored)
    for upright in (None, 0, 0.25, 0.5, 0.75, 1)
    for tone in ("plain", "square root", "fourth root", "local contrast")
    for mirrored in (False, True)
]

# In nats, for the two usual sizes and the doubled exponent in `features.upright`. It is more than
# the 14 that would name each of the three among a hundred values.
UPRIGHT_PRICE = 20

# Chosen by trials with a sixth seed, which notebook 18 shows. The second number sets the length.
PREPARED = {
    "mnist": (Preparation(upright=0.5), 4.5),
    "fashion-mnist": (Preparation(tone="square root", mirrored=True), 1.5),
}
