import pytest

from .rig import fenced


@pytest.fixture(autouse=True)
def _loopback_only(tmp_path):
    with fenced(tmp_path):
        yield
