"""Problems: sources of samples that know, or can estimate, true risk."""

from torchlt._core.names import publish
from torchlt._evaluation.scorer import Scorer
from torchlt.problems._base import Problem, Risks, Sample, Truth
from torchlt.problems._concept import Concept
from torchlt.problems._finite import Holdout, Population
from torchlt.problems._synthetic import LinearGaussian, Synthetic

__all__ = [
    "Concept",
    "Holdout",
    "LinearGaussian",
    "Population",
    "Problem",
    "Risks",
    "Sample",
    "Scorer",
    "Synthetic",
    "Truth",
]
publish(__name__)
