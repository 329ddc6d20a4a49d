from tuner.bench.workers.describer import compiler_options
from tuner.core.result import USUAL_COMPILER_OPTIONS


def test_defaults_that_change_a_binary_are_recorded(monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
    assert compiler_options() == USUAL_COMPILER_OPTIONS
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    assert compiler_options() == "enable_fp_fusion=false,fp32_default=ieee"
