import json
import sys
from pathlib import Path

import pytest
import torch

from tuner.kernels.engines import _installed

SOURCES = Path(__file__).parents[2] / ".engines"


@pytest.fixture(scope="module")
def engines():
    """Makes the unchanged files of vLLM and SGLang importable, with stand-ins for the rest of each."""
    assert (SOURCES / "stand_ins.py").exists(), "run `make engines`, which unpacks the engines' files"
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SOURCES)
        patch.setattr(torch.cuda, "get_device_capability", torch.cuda.get_device_capability)  # a stand-in replaces it
        yield SOURCES
    for name in [name for name in sys.modules if name.partition(".")[0] in ("vllm", "sglang", "stand_ins")]:
        del sys.modules[name]
    _installed._version.cache_clear()
    _installed._module.cache_clear()


@pytest.fixture
def saved(tmp_path):
    def save(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path / "config.json"

    return save
