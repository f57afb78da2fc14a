"""One tiny run of each kind and form. tests/stored/records holds what a release measured."""

from dataclasses import replace

from pacgibbs.data import Data
from pacgibbs.engine.traits import NORMS
from pacgibbs.experiments import grids
from pacgibbs.experiments.audit_runs import CertificateRun
from pacgibbs.experiments.profiles import SMOKE
from pacgibbs.experiments.runs import SgdRun
from pacgibbs.experiments.small_data_runs import SCALES
from tools.notebooks import drawing

DATA = Data("mnist", "sample", 200)
SCALE = replace(SMOKE, data=(DATA,))


def decayed(h):
    return h.risk() + 0.01 * h.layer_norms(h.weights - h.reference).sum()


def pinned_runs():
    runs = []
    for protocol in ("released", "described"):
        predictor = grids.predictors(SCALE, protocol)[0]
        runs += grids.chains(SCALE, protocol, (4,))
        runs += grids.chains(SCALE, protocol, (4,), measure=decayed)
        runs += grids.chains(SCALE, protocol, (4,), role="prior", prior_ratio=0.5)
        for name in (*NORMS, "gap"):
            runs += grids.chains(SCALE, protocol, (4,), measure=name, beta=0.9, prior_ratio=0.5)
        for measure in ("dist_l2", "gap", predictor):
            runs += grids.variants(SCALE, protocol, measure)
    sgd, predictor = (
        SgdRun(data=DATA, seed=0, most_epochs=2),
        grids.predictors(SCALE, "released")[0],
    )
    probe = drawing("audit_neural").definitions({"profile": "smoke"})["ProbeRun"]
    runs += [
        probe(data=DATA, sgd=sgd, predictor=predictor, stand_in=s, step_size=1e-3, lengths=(2,))
        for s in ("normalised", "untrained", "constant")
    ]
    runs += drawing("measure_ranks").grid({"profile": "smoke"})[:1]
    short = {"data": DATA, "seed": 0, "epochs": 1, "least_steps": 6}
    runs += [CertificateRun(certifier=c, **short) for c in ("holdout", "gaussian", "stuck")]
    runs += [
        CertificateRun(certifier="gibbs", **short),
        CertificateRun(certifier="gaussian", network="batch_norm_cnn", **short),
    ]
    return runs + SCALES["smoke"].convex_runs()[:1] + SCALES["smoke"].meta_runs()[:2]


def one_of_each_kind():
    """The last of each, with a chain on a predictor, and the three ways to draw a batch's noise."""
    chains = grids.chains(SCALE, "released", (3, 4), measure="gap", beta=0.9, prior_ratio=0.5)
    chains += grids.chains(SCALE, "described", (4,), measure=decayed)
    chains += grids.variants(SCALE, "released", grids.predictors(SCALE, "released")[0])
    return chains + list({run.kind: run for run in pinned_runs()}.values())
