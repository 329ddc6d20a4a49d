// Shows the section that the address names, and draws its charts when it is first seen.
"use strict";

function drawCharts(section, data, names) {
  const choice = Object.fromEntries([...section.querySelectorAll("select")].map((s) => [s.name, Number(s.value)]));
  const nodes = [...section.querySelectorAll("[data-chart]")].filter((node) => names.includes(node.dataset.chart));
  return Promise.all(nodes.map((node) => CHARTS[node.dataset.chart](node, data, choice)));
}

function fillControls(section, data) {
  const { names, shapes } = data.parameters;
  const [shape, x, y] = section.querySelectorAll("select");
  if (shapes.length > 1) shape.add(new Option(`all ${shapes.length}`, -1));
  shapes.forEach(({ label }, i) => shape.add(new Option(label, i)));
  const [first, second = first] = byImportance(importances(data.parameters, shapes));
  for (const [select, chosen] of [[x, first], [y, second]]) {
    names.forEach((name, i) => select.add(new Option(name, i, false, i === chosen)));
  }
  section.addEventListener("change", () => drawCharts(section, data, ["importance", "heatmap"]));
}

async function show() {
  const sections = [...document.querySelectorAll("section")];
  const section = sections[location.hash.slice(1) - 1] ?? sections[0];
  sections.forEach((each) => (each.hidden = each !== section));
  document.querySelectorAll("nav a").forEach((link, i) => link.setAttribute("aria-current", sections[i] === section));
  if (section.dataset.state) return;
  section.dataset.state = "drawing";
  const data = JSON.parse(section.querySelector("script").textContent);
  if (data.parameters) fillControls(section, data);
  await drawCharts(section, data, Object.keys(CHARTS));
  section.dataset.state = "drawn";
}

addEventListener("hashchange", show);
show();
