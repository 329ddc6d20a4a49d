import os
import uuid

import pytest

from tuner.bench import cards

V1 = "4:memory:/other\n2:cpu,cpuacct:/docker/abc\n0::/\n"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "400000 100000\n"}, 4),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
        ("0::/\n", {"cpu.max": "25000 50000\n"}, 1),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/\n", {"cpu.max": "9600000 100000\n"}, 64),
        ("0::/\n", {"cpu.max": ""}, 64),
        ("0::/pod/job:1\n", {"pod/job:1/cpu.max": "800000 100000", "pod/cpu.max": "600000 100000"}, 6),
        ("0::/pod/job\n", {"pod/job/cpu.max": "200000 100000", "pod/cpu.max": "max 100000"}, 2),
        ("0::/pod/job\n", {"pod/other/cpu.max": "200000 100000"}, 64),
        ("0::/path/on/the/host\n", {"cpu.max": "500000 100000"}, 5),
        (V1, v1("cpu", 300000), 3),
        (V1, v1("cpu", -1) | v1("cpu/docker/abc", 700000) | v1("cpu/other", 100000), 7),
        (V1, v1("cpu", -1), 64),
        (None, {}, 64),
    ],
)
def test_usable_cores_respects_the_tightest_limit(own, files, cores, tmp_path, monkeypatch):
    for name, text in (files | ({"own": own} if own else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cards, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(cards, "_CGROUP_MOUNT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert cards.usable_cores() == cores


class Driver:
    """A card with the UUID 1, as devices with these UUIDs of their own."""

    def __init__(self, own):
        self.own = own

    def cuDeviceGetCount(self, count):
        count._obj.value = len(self.own)

    def cuDeviceGet(self, device, index):
        device._obj.value = index

    def cuDeviceGetUuid(self, buffer, device):
        buffer.raw = uuid.UUID(int=1).bytes

    def cuDeviceGetUuid_v2(self, buffer, device):
        buffer.raw = uuid.UUID(int=self.own[device.value]).bytes

    def __getattr__(self, name):
        return lambda *args: 0


@pytest.mark.parametrize(("own", "prefix"), [([1], "GPU"), ([2, 3], "MIG")])
def test_each_mig_slice_has_its_own_uuid(own, prefix, monkeypatch):
    monkeypatch.setattr(cards, "_driver", lambda: Driver(own))
    assert [card.uuid for card in cards.find_cards()] == [f"{prefix}-{uuid.UUID(int=n)}" for n in own]
