"""The gate as a test. Run: pytest examples/test_softmax.py"""

from softmax import softmax

import tuner


def test_every_config_of_softmax_is_right():
    assert tuner.check(softmax, shapes=[{"M": 3, "N": 3000}], exhaustive=True).ok
