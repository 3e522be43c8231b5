"""Empirical risk, true risk, and experiments on the gap between them."""

from torchlt._core.names import publish
from torchlt._core.results import Complexity, Estimate
from torchlt.risk._certificates.certificate import Certificate
from torchlt.risk._certificates.certify import Selection, certify, select
from torchlt.risk._certificates.compare import Comparison, compare
from torchlt.risk._certificates.holdout_size import holdout_size
from torchlt.risk._experiments.bias_variance import BiasVariance, bias_variance, bias_variance_sweep
from torchlt.risk._experiments.estimator import EstimatorRisk, estimator_risk
from torchlt.risk._experiments.gap import risk_gap
from torchlt.risk._experiments.gap_result import RiskGap
from torchlt.risk._experiments.load import load
from torchlt.risk._experiments.rademacher import rademacher_complexity
from torchlt.risk._experiments.uniform import UniformGap, uniform_gap
from torchlt.risk._measure.empirical import empirical_risk
from torchlt.risk._measure.true import true_risk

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
publish(__name__)
