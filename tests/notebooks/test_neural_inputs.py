"""The ways to feed NEURAL, against the shipped predictor's own call."""

import torch

from pacgibbs import Neural, PaperNetwork
from tools.notebooks import drawing
from tools.quotes import plotted


def test_only_the_first_way_is_the_predictor_as_it_was_trained():
    defined, model = drawing("neural_inputs").definitions({"profile": "smoke"}), PaperNetwork()
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()[None]
    first, *others = (
        defined["fed"](feed, "mnist", "cpu")(weights).item() for feed in defined["FEEDS"]
    )
    assert abs(first - Neural.pretrained("mnist").predict(model)) < 1e-6
    assert len({first, *others}) == 6
    assert list(plotted("neural_inputs", "runs")) == [5] * 24
