// Runs before MLflow's UI starts. An address that names the tuner's shared view adds that view's columns to those
// that the browser keeps for the experiment. If a step fails, MLflow shows the shared view as it usually does.
"use strict";

function keepTunerView() {
  const [route, query] = location.hash.split("?");
  const experiment = route.match(/^#\/experiments\/(\d+)/)?.[1];
  const options = new URLSearchParams(query);
  if (!experiment || options.get("viewStateShareKey") !== "tuner") return false;

  const request = new XMLHttpRequest();
  request.open("GET", `ajax-api/2.0/mlflow/experiments/get?experiment_id=${experiment}`, false);
  request.send();
  const { tags } = JSON.parse(request.responseText).experiment;
  const view = JSON.parse(tags.find(({ key }) => key === "mlflow.sharedViewState.tuner").value);

  const place = `MLflowLocalStorage-1.1-ExperimentPage-["${experiment}"]-ReactComponentState`;
  const own = JSON.parse(localStorage.getItem(place) ?? "{}");
  const both = (key) => [...new Set([...view[key], ...(own[key] ?? [])])];
  localStorage.setItem(place, JSON.stringify({
    ...own,
    searchFilter: "",
    selectedColumns: both("selectedColumns"),
    columnOrder: both("columnOrder"),
    columnWidths: { ...view.columnWidths, ...own.columnWidths },
  }));
  options.delete("viewStateShareKey");
  history.replaceState(history.state, "", `${route}?${options}`);
  return true;
}

// On a first visit, the panel of MLflow's assistant would open over the result columns.
localStorage.setItem("mlflow.assistant.fab.autoOpenedOnFirstLoad_v1", "true");
addEventListener("hashchange", () => keepTunerView() && location.reload());
keepTunerView();
