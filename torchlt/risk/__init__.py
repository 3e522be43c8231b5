"""Empirical risk, true risk, and experiments on the gap between them."""

from torchlt._results import Complexity, Estimate
from torchlt.risk._bias_variance import BiasVariance, bias_variance, bias_variance_sweep
from torchlt.risk._certificate import Certificate
from torchlt.risk._certify import Selection, certify, select
from torchlt.risk._compare import Comparison, compare
from torchlt.risk._empirical import empirical_risk
from torchlt.risk._estimator import EstimatorRisk, estimator_risk
from torchlt.risk._gap import risk_gap
from torchlt.risk._gap_result import RiskGap
from torchlt.risk._holdout_size import holdout_size
from torchlt.risk._load import load
from torchlt.risk._rademacher import rademacher_complexity
from torchlt.risk._true import true_risk
from torchlt.risk._uniform import UniformGap, uniform_gap

__all__ = [
    "BiasVariance",
    "Certificate",
    "Comparison",
    "Complexity",
    "Estimate",
    "EstimatorRisk",
    "RiskGap",
    "Selection",
    "UniformGap",
    "bias_variance",
    "bias_variance_sweep",
    "certify",
    "compare",
    "empirical_risk",
    "estimator_risk",
    "holdout_size",
    "load",
    "rademacher_complexity",
    "risk_gap",
    "select",
    "true_risk",
    "uniform_gap",
]
