"""Settings for every test, doctest and example."""

import importlib.util
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

os.environ["MPLBACKEND"] = "Agg"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported
torch.set_num_threads(1)  # the suite runs in two processes

settings.register_profile(
    "quick", derandomize=True, max_examples=30, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def import_botorch_without_its_settings():
    """Its first import changes gpytorch's defaults, which would reach whichever tests shared the process."""
    from gpytorch import settings as gp_settings
    from linear_operator import settings as operator_settings

    kinds = [kind for module in (gp_settings, operator_settings) for kind in vars(module).values()]
    fields = [(kind, name) for kind in kinds if isinstance(kind, type) for name in ("_default", "_global_value")]
    defaults = {field: getattr(*field) for field in fields if hasattr(*field)}
    importlib.import_module("botorch")
    for field, value in defaults.items():
        if getattr(*field) != value:
            setattr(*field, value)


if importlib.util.find_spec("botorch"):
    import_botorch_without_its_settings()
else:
    collect_ignore = ["torchlt/botorch", "tests/gp/test_botorch.py"]

# The cases in which a parametrised fixture gives the card, where there is one.
CUDA_CASES = {("device", "cuda"), ("path", "fused"), ("path", "plain")}


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        is_cuda_case = any(parameters.get(fixture) == case for fixture, case in CUDA_CASES)
        if is_cuda_case or "fused_device" in item.fixturenames:
            item.add_marker("cuda")


@pytest.fixture(autouse=True, scope="session")
def _names_for_doctests(doctest_namespace):
    """A public class's examples run in its package, which lacks the imports of the module that defines it."""
    doctest_namespace.update(torch=torch, nn=torch.nn)


@pytest.fixture(autouse=True)
def _replace_a_worker_whose_card_has_faulted():
    """After an illegal access or a device-side assertion, every later CUDA call in the process would fail too."""
    yield
    if torch.cuda.is_initialized() and "PYTEST_XDIST_WORKER" in os.environ:
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)  # xdist blames this test and starts another worker


@pytest.fixture(autouse=True, scope="session")
def _names_for_doctests(doctest_namespace):
    """A public class's examples run in its package, which lacks the imports of the module that defines it."""
    doctest_namespace.update(torch=torch, nn=torch.nn)


@pytest.fixture(autouse=True)
def _seeded_and_in_a_scratch_folder(request):
    torch.manual_seed(0)
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))


@pytest.fixture(params=["cpu", *["cuda"] * torch.cuda.is_available()])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def fused_device(monkeypatch):
    """Where Triton kernels run: on the card, or else on the CPU in Triton's interpreter."""
    pytest.importorskip("triton")
    kind = "cuda" if torch.cuda.is_available() else "cpu"
    monkeypatch.setattr("torchlt._core.fusion.DEVICE_TYPES", {kind})
    return torch.device(kind)
