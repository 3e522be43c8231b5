"""A state_dict or pickle saved by any release loads, and predicts what it did then."""

import pickle
from pathlib import Path

import pytest
import torch
from gpytorch import kernels as K
from torch.testing import assert_close

from torchlt import gp

MODELS = {"regression": gp.GPRegression, "classification": gp.GPClassification}


@pytest.mark.parametrize("path", sorted(Path(__file__).with_name("stored").glob("*.pt")), ids=lambda path: path.stem)
def test_stored_models(path):
    stored, model = torch.load(path), MODELS[path.stem.partition("-")[0]](torch.eye(2), [0, 1])
    model.load_state_dict(stored["state"])
    torch.testing.assert_close(model.predict([[2.5, 1.5]]).mean, stored["mean"])


STORED = pickle.loads((Path(__file__).with_name("stored") / "objects-1.pickle").read_bytes())


def of_the_same_form(name):
    x, y, two, known = (STORED[key][:5] for key in ("x", "y", "two", "known"))
    if name in ("two classes", "probit", "three classes"):
        return gp.GPClassification(x, [0, 1, 0, 1, 0])
    if name.startswith("batch"):
        return gp.GPRegression(torch.stack([x, x]), torch.stack([two, two]))
    kernels = {
        "two columns, own kernel": K.ScaleKernel(K.RQKernel()) + K.LinearKernel(),
        "linear kernel": K.LinearKernel(),
    }
    targets = two if "two" in name else y
    return gp.GPRegression(x, targets, kernel=kernels.get(name), noise_variance=known if "known" in name else None)


@pytest.mark.parametrize("name", STORED["models"])
def test_models_of_version_1(name):
    stored, loaded, again = STORED["models"][name], of_the_same_form(name), of_the_same_form(name)
    loaded.load_state_dict(stored["state"])
    again.load_state_dict(loaded.state_dict())
    assert all(isinstance(value, torch.Tensor) for value in loaded.state_dict().values())
    for model in (stored["model"], pickle.loads(pickle.dumps(stored["model"])), loaded, again):
        prediction = model.predict(STORED["new"])
        assert_close({key: getattr(prediction, key) for key in stored["prediction"]}, stored["prediction"])
        assert_close([model.log_evidence(), model.leave_one_out().mean], [stored["log_evidence"], stored["left_out"]])
    assert stored["model"].report.converged.all() and again.fit().report.converged.all()


def test_fits_and_predictions_of_version_1():
    fits, outputs = STORED["fits"]
    assert_close(fits.on_shared(STORED["new"]), outputs)
    assert_close(STORED["prediction"].mean, STORED["models"]["one column"]["prediction"]["mean"])
