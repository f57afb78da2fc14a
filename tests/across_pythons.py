"""A function's certificate, saved on one Python and opened on another. It needs no pytest.

Usage: python tests/across_pythons.py save|open FOLDER
"""

import sys
import warnings
from pathlib import Path

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier

from pacgibbs import Certificate, certify_holdout

X = np.random.RandomState(0).randint(100, 180, (300, 2)).astype(float)
Y = (X[:, 0] > 140) & (X[:, 1] < 179)


def high(x):
    """A rule with a small whole number, which newer Pythons keep out of the constants."""
    kept = [row[1] < 179 for row in x if len(row) > -1]
    return (x[:, 0] > 140) & np.array(kept) & (f"{len(x):>3}" != "none")


def higher(x):
    kept = [row[1] < 178 for row in x if len(row) > -1]
    return (x[:, 0] > 140) & np.array(kept) & (f"{len(x):>3}" != "none")


def with_no_source(limit):
    return eval(f"lambda x: (x[:, 0] > 140) & (x[:, 1] != {limit})")


def closure(limit):
    return lambda x: (x[:, 0] > 140) & (x[:, 1] != limit)


def tree(count):
    return DecisionTreeClassifier(random_state=0).fit(X[:count], Y[:count])


def forest(count):
    return RandomForestClassifier(count, bootstrap=False, random_state=0).fit(X, Y)


# Each model, and another that the made-up probes cannot tell from it.
PAIRS = {
    "function": (high, higher),
    "no source": (with_no_source(179), with_no_source(178)),
    "closure": (closure(179), closure(178)),
    "tree": (tree(300), tree(299)),
    "forest": (forest(5), forest(7)),
}


def main(action, folder):
    warnings.simplefilter("ignore")
    for name, (model, other) in PAIRS.items():
        path = Path(folder, f"{name}.json")
        if action == "save":
            path.parent.mkdir(exist_ok=True)
            path.write_text(certify_holdout(model, (X, Y)).to_json())
        else:
            assert not Certificate.from_json(path, model).covers(other), name
            print(f"{name}: opens, and the other model is refused")


if __name__ == "__main__":
    main(*sys.argv[1:])
