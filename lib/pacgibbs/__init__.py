"""The method of Viallard et al. (2024), PAC-Bayes and test-set bounds, and certificates.

The names below are the public interface. The bounds need numpy and scipy only; torch loads when
another name is first asked for.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pacgibbs.bounds import (
    NegativeBudgetWarning,
    catoni_bound,
    gibbs_bound,
    kl,
    kl_inverse,
    kl_inverse_lower,
    lever_bound,
    private_prior_bound,
)
from pacgibbs.support.version import VERSION

if TYPE_CHECKING:
    from pacgibbs import measures
    from pacgibbs.certificates.annealed import certify_annealed
    from pacgibbs.certificates.certificate import Certificate, CertificateWarning
    from pacgibbs.certificates.gaussian import certify_gaussian
    from pacgibbs.certificates.holdout import certify_holdout
    from pacgibbs.certificates.sgld import SamplingError, certify_gibbs
    from pacgibbs.intake.hypothesis import hypothesis_of
    from pacgibbs.network import PaperNetwork
    from pacgibbs.sampler import sgld
    from pacgibbs.small_data.generic import (
        generic_bound,
        pac_bayes_kl_bound,
        unproven_kl_conjecture,
    )
    from pacgibbs.small_data.holdout_bounds import binomial_tail_bound, chernoff_bound
    from pacgibbs.sweeps.call import sweep
    from pacgibbs.sweeps.evaluation import evaluate
    from pacgibbs.sweeps.learned import Neural
    from pacgibbs.sweeps.learning import learn_measure

__version__ = VERSION
__all__ = [
    "Certificate",
    "CertificateWarning",
    "NegativeBudgetWarning",
    "Neural",
    "PaperNetwork",
    "SamplingError",
    "binomial_tail_bound",
    "catoni_bound",
    "certify_annealed",
    "certify_gaussian",
    "certify_gibbs",
    "certify_holdout",
    "chernoff_bound",
    "evaluate",
    "generic_bound",
    "gibbs_bound",
    "hypothesis_of",
    "kl",
    "kl_inverse",
    "kl_inverse_lower",
    "learn_measure",
    "lever_bound",
    "measures",
    "pac_bayes_kl_bound",
    "private_prior_bound",
    "sgld",
    "sweep",
    "unproven_kl_conjecture",
]
_HOMES = {
    "Certificate": "certificates.certificate",
    "CertificateWarning": "certificates.certificate",
    "PaperNetwork": "network",
    "SamplingError": "certificates.sgld",
    "certify_annealed": "certificates.annealed",
    "certify_gaussian": "certificates.gaussian",
    "certify_gibbs": "certificates.sgld",
    "certify_holdout": "certificates.holdout",
    "evaluate": "sweeps.evaluation",
    "hypothesis_of": "intake.hypothesis",
    "Neural": "sweeps.learned",
    "learn_measure": "sweeps.learning",
    "sgld": "sampler",
    "binomial_tail_bound": "small_data.holdout_bounds",
    "chernoff_bound": "small_data.holdout_bounds",
    "generic_bound": "small_data.generic",
    "pac_bayes_kl_bound": "small_data.generic",
    "unproven_kl_conjecture": "small_data.generic",
    "sweep": "sweeps.call",
}

if not TYPE_CHECKING:  # so that a type checker still catches a mistyped name

    def __getattr__(name: str) -> Any:
        if name == "measures":
            return import_module("pacgibbs.measures")
        if name not in _HOMES:
            raise AttributeError(f"module 'pacgibbs' has no attribute {name!r}")
        return getattr(import_module(f"pacgibbs.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
