import os

import pytest
from hypothesis import settings

from devtools import fake_trtexec
from devtools.commands import ROOT, has_gpu

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU that the installed TensorRT accepts")


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)


@pytest.fixture
def use_fake_trtexec(tmp_path, monkeypatch):
    """A function that configures the fake trtexec and returns its --trtexec and --onnx flags."""

    def configure_environment(cost_model, **variables):
        environment, arguments = fake_trtexec.write_inputs(tmp_path, cost_model, **variables)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        return arguments

    return configure_environment
