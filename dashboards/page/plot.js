// What every chart shares.
"use strict";

const COLOR = { ink: "#16202e", soft: "#5f6b7c", grid: "#edf0f5", blue: "#3d74ee", orange: "#e0793a", grey: "#aab3c2" };
const CHARTS = {};

// Plotly reads tags and entities in any text, and `%{...}` in a template.
const text = (value) => String(value).replace(/[&<>%]/g, (mark) => `&#${mark.charCodeAt(0)};`);
const ratio = (value) => `${value >= 0.1 ? value.toFixed(2) : value.toPrecision(2)}x`;
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const geomean = (values) => Math.exp(mean(values.map(Math.log)));
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);

function axis(title, more) {
  const look = { gridcolor: COLOR.grid, zeroline: false, automargin: true };
  return { title: { text: title, standoff: 8 }, ...look, ...more };
}

// Ticks at 1, 2 and 5 times the powers of ten, or at the powers alone over a wide range.
function logAxis(title, low, high, more) {
  const steps = high / low > 3000 ? [1] : [1, 2, 5];
  const tickvals = [];
  for (let power = Math.floor(Math.log10(low)); power <= Math.log10(high); power++) {
    tickvals.push(...steps.map((step) => Number(`${step}e${power}`)));
  }
  const ticktext = tickvals.map((tick) => tick.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 1 }));
  return axis(title, { type: "log", range: [Math.log10(low), Math.log10(high)], tickvals, ticktext, ...more });
}

// For categories by their place, since two of them may read alike or as numbers.
function namedAxis(title, names, more) {
  return axis(title, { tickvals: names.map((_, i) => i), ticktext: names.map(text), showgrid: false, ...more });
}

function draw(node, traces, layout) {
  const look = {
    height: 340,
    margin: { l: 10, r: 10, t: 14, b: 10 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: COLOR.soft },
    hoverlabel: { bgcolor: COLOR.ink, bordercolor: COLOR.ink, font: { color: "#fff" }, align: "left" },
    hovermode: "closest",
    showlegend: false,
  };
  node.style.height = `${layout.height ?? look.height}px`;
  return Plotly.react(node, traces, { ...look, ...layout }, {
    responsive: true,
    displaylogo: false,
    modeBarButtons: [["toImage", "resetScale2d"]],
    toImageButtonOptions: { filename: node.dataset.chart, scale: 2, width: null, height: null },
  });
}
