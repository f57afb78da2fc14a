"""A key must keep its meaning. If a change is meant to alter results, raise the kind's `method`."""

import pytest
from torch.utils._pytree import tree_flatten

from pacgibbs import certify_gaussian
from pacgibbs.campaign.planning import with_needs
from pacgibbs.campaign.store import Store
from pacgibbs.data import load
from pacgibbs.experiments.audit import BatchNormCnn
from tests.conftest import compute_here
from tests.pinned import DATA, pinned_runs
from tools.notebooks import ROOT

STORED = Store(ROOT / "tests" / "stored" / "records")
RUNS = with_needs(pinned_runs())
# Other processors round differently. That can flip a few of 100 or 200 predictions, and a
# predictor amplifies it, since it normalises weights that hardly vary.
COUNTED = ("error", "empirical_risk", "bound", "mae", "trained", "refined", "true_gap")


@pytest.fixture(scope="module")
def recomputed(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("records"))
    compute_here(RUNS, store)
    return store


def test_every_committed_kind_is_pinned():
    kinds = {path.stem for path in ROOT.glob("paper_figures/records/*.jsonl")}
    # Notebooks define these, or a test holds them to scikit-learn.
    others = {"stuck_chain", "rivals", "exact_gibbs", "fed_chain", "fed_ranks", "pick_to_learn"}
    assert kinds and kinds - others <= {run.kind for run in RUNS}


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run.kind}-{run.key[:6]}")
def test_a_stored_run_is_recomputed(run, recomputed):
    stored, found = STORED.read(run).measurements, recomputed.read(run).measurements
    assert stored.keys() == found.keys() - {"signature"}  # which an own measure's has gained
    if getattr(run, "network", None) == "batch_norm_cnn":
        # A bias before a normalisation has only rounding for a gradient, which Adam turns into
        # whole steps. That can change the chosen prior, so the next test pins this more closely.
        assert found["bound"] == pytest.approx(stored["bound"], abs=0.08)
        return
    # On so small a zoo, rounding can decide a single prediction of the gap.
    for name in stored.keys() - {"neural", "linear"}:
        (expected, shape), (values, found_shape) = map(tree_flatten, (stored[name], found[name]))
        slack = 0.011 if any(word in name for word in COUNTED) else 2e-3
        relative = 0.05 if getattr(run, "predictor", None) else 2e-3
        assert found_shape == shape and values == pytest.approx(expected, relative, slack), name


def test_a_batch_normalised_certificate_is_that_of_release_0_1_in_float64():
    train, _ = load(DATA, fixed_scale=True)
    data, short = (train.images.astype("float64"), train.labels), {"posterior_steps": 1}
    found = certify_gaussian(lambda: BatchNormCnn().double(), data, epochs=3, device="cpu", **short)
    total = sum(float(each.abs().sum()) for each in found.model.state_dict().values())
    assert (found.bound, total) == pytest.approx((0.7691878056, 1604.510904), rel=1e-8)
