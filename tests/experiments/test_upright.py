"""The fixed steps before the scattering features."""

import pytest
import torch

from pacgibbs.data import Data, load
from pacgibbs.experiments import features
from pacgibbs.experiments.feature_family import PREPARATIONS, PREPARED, USUAL_DESIGN

IMAGES = torch.tensor(load(Data("mnist", "sample", 6), fixed_scale=True)[0].images)
IMAGES = IMAGES - IMAGES.min()


@pytest.mark.parametrize("preparation", [*(p for p, _ in PREPARED.values()), *PREPARATIONS[7::8]])
def test_an_images_features_depend_on_no_other_and_a_blank_one_has_no_nan(preparation):
    blank, dot = torch.zeros(2, 1, 28, 28)
    dot[0, 3, 5] = 1
    together = features.of_images(torch.cat([IMAGES, blank, dot]), preparation, USUAL_DESIGN)
    alone = features.of_images(IMAGES[2:3], preparation, USUAL_DESIGN)
    assert together.isfinite().all() and torch.allclose(together[2], alone[0], atol=1e-4)


def test_a_slanted_stroke_off_the_middle_comes_out_upright_and_centred():
    rows, columns = torch.meshgrid(*[torch.arange(28.0) - 13.5] * 2, indexing="ij")
    stroke = torch.exp(-((columns - 3 - 0.5 * rows) ** 2) / 3 - (rows + 2) ** 2 / 40)
    ink = features.upright(stroke[None], 0)[0]
    moments = [(ink * each).sum() / ink.sum() for each in (rows, columns, rows * columns)]
    assert torch.stack(moments).abs().max() < 0.15
