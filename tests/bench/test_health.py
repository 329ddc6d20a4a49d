from tuner.bench.cards import Card
from tuner.bench.timing.health import Health
from tuner.core.gpu import Gpu

H100 = Card(Gpu("NVIDIA H100 80GB HBM3", 90, 132, 232448), 2**36, 0, "GPU-none", clock_hz=1_980_000_000)


def test_the_power_cap_is_no_complaint_but_drift_is():
    health = Health(H100, [28.0] * 5)
    assert health.complaint([34.0]) is None
    assert "2.0 times slower" in health.complaint([56.0])


def test_a_card_that_is_slow_from_the_start_is_noticed():
    assert "14% of the card's peak" in Health(H100, [112.0] * 5).complaint([112.0])
