from itertools import product

from tuner.core.binaries import BinaryKeys
from tuner.core.task import Task


def test_a_parameter_that_only_some_binaries_ignore_is_a_compile_time_one():
    keys = BinaryKeys(["block", "stages", "group"])
    for block, stages, group in product([16, 32, 64], [2, 3], [1, 8]):
        binary = f"{block}-{stages if block > 16 else 'no loop'}"
        keys.learn(Task("k", "card", "float16", {}), {"block": block, "stages": stages, "group": group}, binary)
    assert keys.compile_time == ["block", "stages"]
    assert keys.key({"group": 1, "stages": 2, "block": 32}) == keys.key({"block": 32, "stages": 2, "group": 8})
