"""PAC-Bayes bounds for one model drawn from a Gibbs distribution.

The names below are the public interface. They need numpy and scipy only, so importing the
package does not load torch.
"""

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

__version__ = "0.1.0"
__all__ = [
    "NegativeBudgetWarning",
    "catoni_bound",
    "gibbs_bound",
    "kl",
    "kl_inverse",
    "kl_inverse_lower",
    "lever_bound",
    "private_prior_bound",
]
