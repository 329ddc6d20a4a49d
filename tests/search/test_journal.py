import fcntl
import json
import os
import re
import stat
from dataclasses import replace

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage

from tuner.bench.interface import Problem
from tuner.core.domain import RuleDomain
from tuner.core.errors import TunerError
from tuner.core.measurement import Measurement, Trial
from tuner.core.result import Origin
from tuner.core.space import Space
from tuner.core.task import Task
from tuner.search.journal import Journal
from tuner.search.studies import Studies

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


def optuna_storage(folder):
    return JournalStorage(JournalFileBackend(str(folder / "journal.log")))


def changes(value):
    """The value with one key renamed or one leaf replaced, at any depth."""
    yield from (None, "x", 99, -1.5, [[]], {"x": {}})
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield {(f"{name}_" if name == key else name): each for name, each in value.items()}
        yield from (value | {key: changed} for changed in changes(inner))


def test_any_changed_key_or_value_is_named_or_harmless(tmp_path):
    path, named = tmp_path / "journal.log", 0
    Journal(tmp_path).add(ORIGIN, trial(1), {"B": (1, 2)})
    logs = [json.loads(line) for line in path.read_text().splitlines()]
    for number, log in enumerate(logs):
        for changed in changes(log):
            lines = (json.dumps(each, separators=(",", ":")) for each in [*logs[:number], changed, *logs[number + 1 :]])
            path.write_text("".join(f"{line}\n" for line in lines))
            try:
                journal = Journal(tmp_path)
                stored = journal.recall(ORIGIN, {TASK})
                assert all(isinstance(origin.file, str) for origin, _ in journal.read())
            except TunerError as error:
                assert re.search(r"journal\.log (is damaged at line [1-3]|needs a format|has format)", str(error))
                named += 1
                continue
            studies = Studies([Problem(TASK, RuleDomain(Space({"B": (1, 2), "cap": (None,)}), {}))])
            for each in stored:
                studies.recall(each)
            journal.add(ORIGIN, trial(2), {})
            assert Journal(tmp_path).read()[-1] == (ORIGIN, trial(2))
    assert named > 100


@pytest.mark.parametrize("key", ["op_code", "study_id", "value", "params", "distributions", "origin", "gpu", "B"])
def test_a_changed_key_is_named(tmp_path, key):
    path = tmp_path / "journal.log"
    Journal(tmp_path).add(ORIGIN, trial(1), {})
    path.write_text(path.read_text().replace(f'"{key}"', '"other"', 1))
    with pytest.raises(TunerError, match=r"journal\.log is damaged at line \d"):
        Journal(tmp_path).read()


@pytest.mark.parametrize("resumed", [False, True])
def test_optuna_never_takes_a_rejected_config_for_the_best(tmp_path, resumed):
    journal, wrong = Journal(tmp_path), replace(trial(1), measurement=Measurement("wrong", "at a neighbour"))
    journal.add(ORIGIN, trial(1, 1.0), {"B": (1, 2)})
    journal.add(ORIGIN, trial(2, 2.0), {"B": (1, 2)})
    if resumed:
        (journal := Journal(tmp_path)).recall(ORIGIN, {TASK})
    journal.add(ORIGIN, wrong, {"B": (1, 2)})
    assert optuna.load_study(study_name=None, storage=optuna_storage(tmp_path)).best_params == trial(2).config
    assert Journal(tmp_path).recall(ORIGIN, {TASK}) == [trial(2, 2.0), wrong]


def test_what_optuna_writes_in_it_changes_nothing_else(tmp_path):
    journal, other = Journal(tmp_path), replace(trial(2), task=replace(TASK, dtype="int8"))
    journal.add(ORIGIN, trial(1), {})
    storage = optuna_storage(tmp_path)
    (name,) = optuna.get_all_study_names(storage)
    optuna.create_study(storage=storage, study_name=name, load_if_exists=True).optimize(lambda trial: 0.5, 1)
    optuna.create_study(storage=storage).optimize(lambda trial: trial.suggest_float("x", 0, 1), 2)
    journal.add(ORIGIN, other, {})
    assert Journal(tmp_path).read() == [(ORIGIN, trial(1)), (ORIGIN, other)]
    optuna.delete_study(study_name=name, storage=storage)
    journal.add(ORIGIN, trial(3), {})
    assert Journal(tmp_path).read() == [(ORIGIN, other), (ORIGIN, trial(3))]
    assert optuna.load_study(study_name=name, storage=storage).best_params == trial(3).config


def test_a_search_parses_its_own_studies_and_a_few_trials_of_other_tasks(tmp_path, monkeypatch):
    monkeypatch.setattr("tuner.search.journal._MAX_HISTORY", 2)
    journal, path = Journal(tmp_path), tmp_path / "journal.log"
    others = [replace(trial(block), task=replace(TASK, dtype="int8")) for block in range(3)]
    for unneeded in {"template": "other"}, {"timing": "warm"}, {"source": "old"}, {"compiler_options": "other"}:
        journal.add(replace(ORIGIN, **unneeded), trial(7), {})
    journal.add(ORIGIN, others[0], {})
    path.write_bytes(path.read_bytes().replace(b'"params"', b'"broken"'))
    for each in trial(1), *others[1:]:
        journal.add(ORIGIN, each, {})
    assert Journal(tmp_path).recall(ORIGIN, {TASK}) == [trial(1), *others[1:]]


def test_trials_under_the_first_releases_shorter_hashes_are_reused(tmp_path):
    now = replace(ORIGIN, harness="harness+data", reference="r", older_hashes=("source", "harness"))
    journal = Journal(tmp_path)
    for origin, each in (ORIGIN, trial(1)), (ORIGIN, trial(2)), (now, trial(2, 3.0)):
        journal.add(origin, each, {})
    journal.add(replace(now, harness="harness+other"), trial(3), {})
    assert Journal(tmp_path).recall(now, {TASK}) == [trial(1), trial(2, 3.0)]


def test_a_journal_that_is_moved_away_is_begun_again(tmp_path):
    journal = Journal(tmp_path)
    journal.add(ORIGIN, trial(1), {})
    (tmp_path / "journal.log").unlink()
    journal.add(ORIGIN, trial(2), {})
    assert Journal(tmp_path).read() == [(ORIGIN, trial(2))]


def test_the_lock_is_on_the_file_and_a_writer_has_it_open_for_writing_as_nfs_requires(tmp_path, monkeypatch):
    locks = []

    def flock(file, operation):
        regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        locks.append((operation, regular, fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE))

    monkeypatch.setattr(fcntl, "flock", flock)
    Journal(tmp_path).add(ORIGIN, trial(1), {})
    Journal(tmp_path)
    assert locks == [(fcntl.LOCK_EX, True, os.O_RDWR), (fcntl.LOCK_SH, True, os.O_RDONLY)]
