"""Upper bounds on the 0-1 risk of a trained linear classifier, sign(θᵀx).

Each holds with probability 1 - delta over the rows it is given. Those must be independent draws
from the population, and must have had no part in choosing the features.
"""

from jaxerm.certify._certificate import Certificate
from jaxerm.certify._compression import Compression, compression
from jaxerm.certify._holdout import binomial_upper, holdout
from jaxerm.certify._kl import kl_inverse
from jaxerm.certify._margin import margin
from jaxerm.certify._pac_bayes import Centre, pac_bayes, pac_bayes_centre, pac_bayes_margin
from jaxerm.certify._posterior import Posterior, pac_bayes_posterior

__all__ = [
    "Centre",
    "Certificate",
    "Compression",
    "Posterior",
    "binomial_upper",
    "compression",
    "holdout",
    "kl_inverse",
    "margin",
    "pac_bayes",
    "pac_bayes_centre",
    "pac_bayes_margin",
    "pac_bayes_posterior",
]
