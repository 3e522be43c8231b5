"""Where Triton cannot build its launcher, calls take the torch path."""

import shutil
import sysconfig
import warnings
from pathlib import Path

import pytest
import torch

from torchlt._core import fusion

CARD = torch.device("cuda")
needs_compiler = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")


@pytest.fixture(autouse=True)
def _as_on_a_card(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(fusion, "DEVICE_TYPES", {"cuda"})
    fusion._can_launch.cache_clear()
    yield
    fusion._can_launch.cache_clear()


def assert_one_warning_and_no_kernels(cause):
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        assert not fusion.runs_on(CARD)
        assert not fusion.runs_on(CARD)
    assert len(caught) == 1


@needs_compiler
@pytest.mark.skipif(not Path(sysconfig.get_path("include"), "Python.h").exists(), reason="needs Python.h")
def test_with_a_compiler_and_headers():
    assert fusion.runs_on(CARD)


def test_without_a_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert_one_warning_and_no_kernels("no C compiler")


def test_with_cc_naming_a_missing_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    assert_one_warning_and_no_kernels("absent cannot build")


@needs_compiler
def test_without_python_headers(monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda *args: str(tmp_path))
    assert_one_warning_and_no_kernels(r"Python\.h")


def test_a_custom_build_step_needs_no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("triton.knobs.build.impl", lambda *args: "built.so")
    assert fusion.runs_on(CARD)


def test_the_cpu_never_asks_for_a_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with warnings.catch_warnings(action="error"):
        assert not fusion.runs_on(torch.device("cpu"))
