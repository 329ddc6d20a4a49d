// Shows the section that the address names, and draws its charts. The address also holds the selectors' choices,
// as in `#2?x=BLOCK_M`, so that a reload or a link brings them back.
"use strict";

const SECTIONS = [...document.querySelectorAll("section")];
const TABS = [...document.querySelectorAll("nav a")];
const loaded = new Map();

const selectsOf = (section) => [...section.querySelectorAll("select")];
const choiceOf = (section) => Object.fromEntries(selectsOf(section).map((select) => [select.name, Number(select.value)]));

async function drawCharts(section, names = Object.keys(CHARTS)) {
  const nodes = [...section.querySelectorAll("[data-chart]")].filter((node) => names.includes(node.dataset.chart));
  section.dataset.state = "drawing";
  await Promise.all(nodes.map((node) => draw(node, loaded.get(section), choiceOf(section))));
  section.dataset.state = "drawn";
}

// Choosing the other axis's parameter swaps the two, since one parameter against itself shows nothing.
function choose(section, select, value) {
  const other = select.name !== "shape" && selectsOf(section).find(({ name }) => name !== "shape" && name !== select.name);
  if (other && other.value === value) other.value = select.dataset.before;
  select.value = value;
  for (const each of selectsOf(section)) each.dataset.before = each.value;
}

// In the address, and in the section's tab.
function remember(section) {
  const chosen = new URLSearchParams(selectsOf(section).map((select) => [select.name, select.selectedOptions[0].text]));
  history.replaceState(null, "", `#${SECTIONS.indexOf(section) + 1}?${chosen}`);
  TABS[SECTIONS.indexOf(section)]?.setAttribute("href", location.hash);
}

function fillControls(section, { names, shapes }) {
  const [shape, ...axes] = selectsOf(section);
  if (shapes.length > 1) shape.add(new Option(`all ${shapes.length}`, -1));
  shapes.forEach(({ label }, i) => shape.add(new Option(label, i)));
  const leading = byImportance(importances({ names }, shapes));
  axes.forEach((select, place) => {
    names.forEach((name, i) => select.add(new Option(name, i, false, i === leading[place])));
    select.dataset.before = select.value;
  });
  section.addEventListener("change", ({ target }) => {
    choose(section, target, target.value);
    remember(section);
    drawCharts(section, ["importance", "heatmap"]);
  });
}

function show() {
  const [number, query] = location.hash.slice(1).split("?");
  const section = SECTIONS[number - 1] ?? SECTIONS[0];
  SECTIONS.forEach((each) => (each.hidden = each !== section));
  TABS.forEach((tab, i) => tab.setAttribute("aria-current", SECTIONS[i] === section));
  if (!loaded.has(section)) {
    loaded.set(section, JSON.parse(section.querySelector("script").textContent));
    if (loaded.get(section).parameters) fillControls(section, loaded.get(section).parameters);
  }
  for (const select of selectsOf(section)) {
    const option = [...select.options].find(({ text }) => text === new URLSearchParams(query).get(select.name));
    if (option) choose(section, select, option.value);
  }
  if (query) remember(section);
  drawCharts(section);
}

// A chart's layout depends on its width.
function redrawIfResized() {
  const section = SECTIONS.find((each) => !each.hidden);
  const nodes = [...section.querySelectorAll("[data-chart]")].filter((node) => node.layout?.width !== node.clientWidth);
  if (nodes.length) drawCharts(section, nodes.map((node) => node.dataset.chart));
}

let resizing;
new ResizeObserver(() => {
  clearTimeout(resizing);
  resizing = setTimeout(redrawIfResized, 100);
}).observe(document.body);
addEventListener("hashchange", show);
show();
