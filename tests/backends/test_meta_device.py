SCRIPT = """
import sys, torch
from tuner.backends import meta_device

def registered():
    return set(getattr(torch._meta_registrations, meta_device._LIBRARY)._op_impls)

before = registered()
meta_device.set_aside()
x = meta_device.with_all(lambda: 0.1 + torch.rand(3, 5, device="meta").half())
assert (x.shape, x.dtype) == ((3, 5), torch.float16) and "sympy" not in sys.modules
assert meta_device.with_all(lambda: x.var(0)).shape == (5,)
assert registered() == before
print("ok")
"""


def test_arithmetic_imports_nothing_and_rarer_operators_still_work(python):
    assert python("-c", SCRIPT).stdout == "ok\n"
