"""What users pickled opens in later versions."""

import importlib
import pickle
from pathlib import Path

import pytest
import torch

from torchlt import learners, losses, pacbayes, risk

PACKAGES = ["gp", "hypotheses", "learners", "likelihoods", "losses", "pacbayes", "problems", "risk", "shattering"]


@pytest.fixture(scope="module")
def stored():
    return pickle.loads((Path(__file__).parent / "stored/objects-1.pickle").read_bytes())


def test_results_and_losses_of_version_1(stored):
    for result, text in stored["results"]:
        assert repr(result) == text == repr(pickle.loads(pickle.dumps(result)))
    error_rate = next(result for result, _ in stored["results"] if isinstance(result, losses.ZeroOneLoss))
    assert error_rate(stored["y"], stored["y"]) == 0


def test_fits_and_problems_of_version_1(stored):
    for fits, predictions in stored["fits"]:
        torch.testing.assert_close(fits.on_shared(stored["x"]), predictions)
    for problem in stored["problems"]:
        result = risk.risk_gap(learners.LeastSquares(), problem, losses.MSELoss(), sizes=[20], trials=3)
        assert (result.true < 0.2).all()


def test_a_posterior_of_version_1_keeps_its_certificate_and_knows_its_priors_rows(stored):
    (posterior, text), x, y = stored["posterior"], stored["x"], stored["y"]
    assert repr(posterior.certificate) == text
    with pytest.raises(ValueError, match="trained the prior"):
        pacbayes.certify(posterior, (x.double(), y))
    others = ~torch.isin(torch.arange(len(x)), posterior.prior_rows)
    assert pacbayes.certify(posterior, (x[others], y[others])).n == 20


@pytest.mark.parametrize("name", PACKAGES)
def test_public_classes_name_a_public_module(name):
    package = importlib.import_module(f"torchlt.{name}")
    classes = [value for value in map(vars(package).get, package.__all__) if isinstance(value, type)]
    assert classes and not [kind for kind in classes if "._" in kind.__module__]
