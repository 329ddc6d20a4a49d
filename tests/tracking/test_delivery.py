from dataclasses import replace
from itertools import count

import pytest

from tuner.core.result import Rejection
from tuner.core.task import Task
from tuner.tracking.reader import read_runs

from .samples import H100, Store, failure, result, run, template_file


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


def read(store):
    return read_runs(store.folder, pytest.fail)


def test_a_run_as_mlflow_shows_it(store):
    found = result(flops=4e6, traffic_bytes=6000, curve=[(1, 4.0), (5, 2.0)], intervals={"latency_us": (1.9, 2.1)})
    store.add(run(found), run(result(16)))
    [stored] = store.search(f"tags.`shape.N` = '8' and tags.gpu = '{H100}' and tags.kernel = 'scale'")
    assert stored.info.run_name == "scale M=4,N=8 float16 on NVIDIA H100 80GB HBM3, Triton 3.6.0"
    assert stored.data.params == {"BLOCK": "64"}
    figures = {"latency_us": 2, "speedup_default": 2, "speedup_baseline": 1.5, "tflops": 2, "gbps": 3}
    assert figures.items() <= stored.data.metrics.items()
    assert {"source": "source1", "timing": "cold", "driver": "580"}.items() <= stored.data.tags.items()
    assert stored.data.tags["compiler_options"] == "enable_fp_fusion=true"
    curve = store.client.get_metric_history(stored.info.run_id, "best_us")
    assert sorted((point.step, point.value) for point in curve) == [(1, 4), (4, 4), (5, 2), (6, 2)]
    assert (read(store)[0].result, read(store)[0].mlflow_id) == (found, stored.info.run_id)


def test_any_name_and_value_comes_back_exactly(store):
    names = ["a=b", "a,b", "../x", "", "x" * 400, "größe", "it's", "\0", "\udc80", "mlflow.runName"]
    values = [1, 1.0, True, "1", None, "None", "x" * 9000, 2**70, "\0\udc80", ""]
    config = dict(zip(names, values, strict=True)) | {f"p{i}": i for i in range(110)}
    task = Task("it's `a` kernel", "[GPU]", "float16", dict.fromkeys(names, "4") | {"on": True, "n": 1})
    found = result(task=task, config=config, curve=[(i, 1 / i) for i in range(1, 300)])
    store.add(run(found))
    assert repr(read(store)[0].result) == repr(found)
    assert len(store.search()[0].data.params) == len(config)


def test_a_long_rejected_list_is_cut_but_keeps_every_cause(store):
    rejected = [Rejection({"BLOCK": i}, "out_of_resources", "é" * 300) for i in range(3000)]
    rejected.append(Rejection({"BLOCK": -1}, "wrong", "output[3] is 0"))
    store.add(run(result(rejected=rejected)))
    [back] = read(store)
    assert rejected[-1] in back.result.rejected
    assert back.rejected_omitted == 3001 - len(back.result.rejected) > 0
    assert store.search()[0].data.tags["rejected_omitted"] == str(back.rejected_omitted)


def test_the_newest_run_is_kept_in_whatever_order_they_arrive(store):
    oldest, old, new = run(), run(), run(failure())
    store.add(old, new, oldest, old)
    assert [back.id for back in read(store)] == [new.id]
    assert len(store.search(deleted_too=True)) == 3


def test_other_conditions_and_other_templates_are_not_superseded(store, tmp_path):
    files = [template_file(tmp_path / name) for name in "ab"]
    changes = [{}, {"source": "2"}, {"triton": "3.7"}, {"template": "other:scale"}, {"file": files[1]}]
    changes.append({"compiler_options": "enable_fp_fusion=false"})
    store.add(*(run(**{"file": files[0], **change}) for change in changes))
    assert len(read(store)) == len(changes)


def test_a_delivery_that_stops_at_any_step_is_finished_by_the_next(store):
    for step in range(5):
        old, new = run(result(step)), run(result(step, latency_us=1.0, curve=[(1, 1.0)]))
        store.add(old)
        calls = count()

        def stop(calls=calls, step=step):
            if next(calls) == step:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            store.add(new, progress=stop)
        assert replace(read(store)[-1], mlflow_id=None) in [replace(each, mlflow_id=None) for each in (old, new)]
        store.add(new)
        [live] = store.search(f"tags.`shape.N` = '{step}'")
        assert live.data.metrics["latency_us"] == 1.0
        assert len(store.client.get_metric_history(live.info.run_id, "best_us")) == 2
    assert len(store.search(deleted_too=True)) == 10


def test_runs_that_cannot_be_read_are_named_and_strangers_ignored(store):
    store.add(run(result(1)), run(result(2)), run(result(3)))
    store.client.set_terminated(store.client.create_run(store.experiment).info.run_id)
    first, second, third = read(store)
    store.client.set_tag(first.mlflow_id, "tuner.record.0", '{"format": 2}')
    store.client.set_tag(second.mlflow_id, "tuner.record.0", '{"format": 2}')
    warnings = []
    assert read_runs(store.folder, warnings.append) == [third]
    assert "format 2" in warnings[0] and "and 1 more" in warnings[0]
    store.client.delete_run(second.mlflow_id)
    store.client.set_tag(first.mlflow_id, "tuner.record.0", "[]")
    assert read_runs(store.folder, warnings.append) == [third]
    assert warnings[1] == f"left out run {first.mlflow_id}: its record is damaged"
