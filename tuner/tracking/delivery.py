"""Writing one run to MLflow. Stopped at any step and started again, it still leaves exactly one."""

from collections.abc import Callable, Iterator

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag, ViewType

from tuner.core.errors import TunerError
from tuner.tracking import layout
from tuner.tracking.owner import Stamp, owners
from tuner.tracking.run import DAMAGE, Run

_BATCH = 100  # MLflow's limit on the params, and on the tags, of one request


def deliver(client: MlflowClient, experiment: str, run: Run, progress: Callable[[], None]) -> None:
    """Calls `progress` each time that the store has answered."""
    begun = client.search_runs([experiment], f"tags.`{layout.ID_TAG}` = '{run.id}'", ViewType.ALL)
    progress()
    if begun:
        info = begun[0].info
    else:
        keys = {layout.ID_TAG: run.id, layout.SLOT_TAG: run.slot}
        info = client.create_run(experiment, run.recorded_ms, keys, layout.name_of(run)).info
        progress()
    if info.status == "RUNNING" and info.lifecycle_stage == "active":
        for metrics, params, tags in _batches(run):
            client.log_batch(info.run_id, metrics, params, tags, synchronous=True)
            progress()
        # Readers skip a run until this has marked it whole.
        client.set_terminated(info.run_id, "FINISHED" if run.result.status == "ok" else "FAILED", run.recorded_ms)
        progress()
    _supersede(client, experiment, run, info.run_id, progress)


def _batches(run: Run) -> Iterator[tuple[list[Metric], list[Param], list[RunTag]]]:
    metrics = [Metric(key, value, run.recorded_ms, step) for key, value, step in layout.metrics_of(run)]
    params = [Param(key, value) for key, value in layout.params_of(run).items()]
    tags = [RunTag(key, value) for key, value in layout.tags_of(run).items()]
    for start in range(0, max(len(metrics), len(params), len(tags)), _BATCH):
        batch = slice(start, start + _BATCH)
        yield metrics[batch], params[batch], tags[batch]


def _supersede(client: MlflowClient, experiment: str, run: Run, mlflow_id: str, progress: Callable[[], None]) -> None:
    """Soft-deletes all but the newest run of the slot. That may not be this one, if it waited in an outbox."""
    rivals = []
    for found in client.search_runs([experiment], f"tags.`{layout.SLOT_TAG}` = '{run.slot}'"):
        if found.info.status == "RUNNING":
            if found.data.tags.get(layout.ID_TAG) == run.id and found.info.run_id != mlflow_id:
                client.delete_run(found.info.run_id)  # a server that hung has acted on an abandoned request
            continue
        try:
            other = layout.run_from_tags(found.data.tags, found.info.run_id)
        except (TunerError, *DAMAGE):
            continue
        if len(set(owners([Stamp.of(each.origin, each.result.task) for each in (run, other)]).values())) == 1:
            rivals.append((other.id, found.info.run_id))
    for _, superseded in sorted(rivals)[:-1]:
        progress()
        client.delete_run(superseded)
