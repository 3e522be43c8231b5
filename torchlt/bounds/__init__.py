"""Upper bounds on true risk that hold with probability 1 − δ over a sample of independent examples.

``errors`` is a count and ``risk`` a mean of losses in [0, 1]. Arguments broadcast, and results are float64 and are
rounded outwards. Choose a bound and its form before seeing the data: the least of several is not a bound.
"""

from torchlt.bounds._binomial import binomial_tail, clopper_pearson
from torchlt.bounds._finite import finite_class, finite_class_tail, pac_sample_size, uniform_sample_size
from torchlt.bounds._kl import kl, kl_inverse, kl_sample_size, kl_tail, pac_bayes
from torchlt.bounds._means import (
    betting,
    dkw,
    dkw_sample_size,
    dkw_tail,
    empirical_bernstein,
    hoeffding,
    hoeffding_sample_size,
    hoeffding_tail,
    massart,
    rademacher,
)
from torchlt.bounds._mixture import mixture
from torchlt.bounds._vc import log_sauer, sauer, vc, vc_sample_size, vc_tail

__all__ = [
    "betting",
    "binomial_tail",
    "clopper_pearson",
    "dkw",
    "dkw_sample_size",
    "dkw_tail",
    "empirical_bernstein",
    "finite_class",
    "finite_class_tail",
    "hoeffding",
    "hoeffding_sample_size",
    "hoeffding_tail",
    "kl",
    "kl_inverse",
    "kl_sample_size",
    "kl_tail",
    "log_sauer",
    "massart",
    "mixture",
    "pac_bayes",
    "pac_sample_size",
    "rademacher",
    "sauer",
    "uniform_sample_size",
    "vc",
    "vc_sample_size",
    "vc_tail",
]
