"""Certificates that are saved on one Python and opened on another. It needs no pytest.

Usage: python tests/across_pythons.py save|open FOLDER
"""

import sys
from pathlib import Path

import numpy as np
from torch import nn

from pacgibbs import Certificate, certify_holdout

X = np.random.RandomState(0).randint(100, 180, (300, 2)).astype(float)
Y = (X[:, 0] > 140) & (X[:, 1] < 179)


def high(x):
    return (x[:, 0] > 140) & (x[:, 1] < 179)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 2))

    def forward(self, x):
        return self.layers((x - 140) / 23.5)


def main(action, folder):
    module, function = Path(folder, "module.json"), Path(folder, "function.json")
    if action == "save":
        module.parent.mkdir(exist_ok=True)
        module.write_text(certify_holdout(Network(), (X, Y)).to_json())
        function.write_text(certify_holdout(high, (X, Y)).to_json())
    else:
        assert Certificate.from_json(module, Network()).rigorous
        assert Certificate.from_json(function, high, (X, Y)).rigorous
        print("Both open as rigorous.")


if __name__ == "__main__":
    main(*sys.argv[1:])
