from dataclasses import replace

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage

from tuner.core.errors import TunerError
from tuner.core.measurement import Measurement, Trial
from tuner.core.result import Origin
from tuner.core.task import Task
from tuner.search.journal import Journal

ORIGIN = Origin("k:k", "k.py", "source", "harness", "sm_90", "cold", "3.6.0", "2.11", "580")
TASK = Task("k", "card", "float16", {"N": 8, "causal": True})


def trial(block, latency=1.5):
    return Trial(TASK, {"B": block, "cap": None}, Measurement("ok", latency_us=latency, samples=5, binary="abc"))


def test_trials_come_back_whole_across_a_widened_space(tmp_path):
    failed = Trial(TASK, {"B": 2, "cap": None}, Measurement("timeout", "late", limit_s=2.0))
    Journal(tmp_path).add(ORIGIN, trial(1), {"B": (1, 2)})
    Journal(tmp_path).add(ORIGIN, trial(2), {"B": (1, 2)})
    Journal(tmp_path).add(ORIGIN, trial(4), {"B": (4, 2, 1)})
    Journal(tmp_path).add(ORIGIN, failed, {"B": (4, 2, 1)})
    assert Journal(tmp_path).read() == [(ORIGIN, trial(1)), (ORIGIN, trial(4)), (ORIGIN, failed)]


def test_optuna_itself_opens_it_with_a_study_for_each_source_and_version(tmp_path):
    journal = Journal(tmp_path)
    for origin in (ORIGIN, replace(ORIGIN, source="edited"), replace(ORIGIN, triton="3.8.0")):
        journal.add(origin, trial(1), {"B": (1, 2)})
    storage = JournalStorage(JournalFileBackend(str(tmp_path / "journal.log")))
    names = optuna.get_all_study_names(storage)
    assert [optuna.load_study(study_name=name, storage=storage).best_value for name in names] == [1.5] * 3


def test_a_write_torn_anywhere_loses_only_itself(tmp_path):
    path, journal = tmp_path / "journal.log", Journal(tmp_path)
    journal.add(ORIGIN, trial(1), {})
    kept = path.stat().st_size
    journal.add(ORIGIN, trial(2), {})
    whole = path.read_bytes()
    for cut in [*range(0, len(whole), 37), len(whole) - 1]:
        path.write_bytes(whole[:cut])
        resumed = Journal(tmp_path)
        for block in (3, 4, 5):
            resumed.add(ORIGIN, trial(block), {})
        assert [t.config["B"] for _, t in Journal(tmp_path).read()] == [1] * (cut >= kept) + [3, 4, 5]


def test_two_searches_share_it(tmp_path):
    journals = Journal(tmp_path), Journal(tmp_path)
    for block in range(10):
        journals[block % 2].add(ORIGIN, trial(block), {})
    assert [t.config["B"] for _, t in Journal(tmp_path).read()] == list(range(10))


def test_damage_is_named(tmp_path):
    (tmp_path / "journal.log").write_text("not json\n")
    with pytest.raises(TunerError, match=r"journal\.log is damaged at line 1"):
        Journal(tmp_path)
