import functools
import os

import pytest

from tests.tiny import tiny_model, tiny_vision_model

for name in ("HF_REPO", "ENV_URL"):
    os.environ.pop(name, None)
if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers fill the cores already, and torch's threads would only wait for one another.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """The folder of a tiny random model of some family."""
    return functools.cache(lambda family: tiny_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def tiny(model_of):
    return model_of("llama")


@pytest.fixture(scope="session")
def tiny_vision(tmp_path_factory):
    return tiny_vision_model(tmp_path_factory.mktemp("vision"))
