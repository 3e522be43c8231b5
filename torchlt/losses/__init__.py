"""Losses derived from likelihoods. Those named as in torch take torch's arguments."""

from torchlt._core.names import publish
from torchlt.losses._binary import BCELoss, BCEWithLogitsLoss, binary_cross_entropy, binary_cross_entropy_with_logits
from torchlt.losses._counts import PoissonNLLLoss, poisson_nll_loss
from torchlt.losses._decision import KLLoss, LargeDeviationLoss, LpLoss
from torchlt.losses._multiclass import CrossEntropyLoss, cross_entropy
from torchlt.losses._nll import NegativeLogLikelihood
from torchlt.losses._regression import GaussianNLLLoss, L1Loss, MSELoss, gaussian_nll_loss, l1_loss, mse_loss
from torchlt.losses._zero_one import ZeroOneLoss

__all__ = [
    "BCELoss",
    "BCEWithLogitsLoss",
    "CrossEntropyLoss",
    "GaussianNLLLoss",
    "KLLoss",
    "L1Loss",
    "LargeDeviationLoss",
    "LpLoss",
    "MSELoss",
    "NegativeLogLikelihood",
    "PoissonNLLLoss",
    "ZeroOneLoss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "gaussian_nll_loss",
    "l1_loss",
    "mse_loss",
    "poisson_nll_loss",
]
publish(__name__)
