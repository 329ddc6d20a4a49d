// What every chart shares.
"use strict";

const COLOR = { ink: "#16202e", soft: "#5f6b7c", grid: "#edf0f5", blue: "#3d74ee", orange: "#e0793a", grey: "#aab3c2" };
const FONT = getComputedStyle(document.body).fontFamily;
const NARROW = 720;

// Each takes the section's data, the selectors' choice and a width, and gives `traces` and a `layout`. It may add the
// `shapes` that it is limited to, the `parameters` on its axes, and a `key` that says how to read it.
const CHARTS = {};

// Plotly reads tags and entities in any text, and `%{...}` in a template.
const text = (value) => String(value).replace(/[&<>%]/g, (mark) => `&#${mark.charCodeAt(0)};`);
const ratio = (value) => `${value >= 0.1 ? value.toFixed(2) : value.toPrecision(2)}x`;
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const geomean = (values) => Math.exp(mean(values.map(Math.log)));
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);

const ruler = document.createElement("canvas").getContext("2d");

function widthOf(line, size = 12) {
  ruler.font = `${size}px ${FONT}`;
  return ruler.measureText(line).width;
}

// Plotly does not wrap text. Lines break at spaces. A word that is too long for a line breaks at underscores, or anywhere.
function wrap(sentence, width, size = 12) {
  const lines = [""];
  const fits = (line) => widthOf(line.trimEnd(), size) <= width;
  const split = (pieces, at) => pieces.flatMap((piece) => (fits(piece) ? [piece] : piece.split(at)));
  for (const piece of [/(?<= )/, /(?<=_)/, /(?:)/u].reduce(split, [sentence])) {
    if (lines.at(-1) && !fits(lines.at(-1) + piece)) lines.push("");
    lines[lines.length - 1] += piece;
  }
  return lines;
}

const broken = (lines) => lines.map(text).join("<br>");

function axis(title, more) {
  const look = { gridcolor: COLOR.grid, zeroline: false, automargin: true };
  return { title: { text: title, standoff: 8 }, ...look, ...more };
}

// Ticks at 1, 2 and 5 times the powers of ten, or at the powers alone if those would be too close in `length` pixels.
function logAxis(title, low, high, length) {
  const steps = length / Math.log10(high / low) < 140 ? [1] : [1, 2, 5];
  const tickvals = [];
  for (let power = Math.floor(Math.log10(low)); power <= Math.log10(high); power++) {
    tickvals.push(...steps.map((step) => Number(`${step}e${power}`)));
  }
  const ticktext = tickvals.map((tick) => tick.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 1 }));
  return axis(title, { type: "log", range: [Math.log10(low), Math.log10(high)], tickvals, ticktext });
}

// For categories by their place, since two of them may read alike or as numbers. At most `room` are named.
function namedAxis(title, names, width, { room = Infinity, ...more }) {
  const tickvals = names.map((_, i) => i).filter((i) => i % Math.ceil(names.length / room || 1) === 0);
  const ticktext = tickvals.map((i) => broken(wrap(names[i], width)));
  return axis(title, { tickvals, ticktext, showgrid: false, ...more });
}

function figureOf(chart, data, choice, width) {
  const figure = CHARTS[chart](data, choice, width);
  const look = {
    width,
    height: 340,
    margin: { l: 10, r: 10, t: 14, b: 10 },
    font: { family: FONT, size: 12, color: COLOR.soft },
    hoverlabel: { bgcolor: COLOR.ink, bordercolor: COLOR.ink, font: { color: "#fff" }, align: "left" },
    hovermode: "closest",
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger must still scroll the page
    showlegend: false,
  };
  return { ...figure, layout: { ...look, ...figure.layout } };
}

// Always a new plot: an updated one would keep its first ranges for "Reset axes".
function draw(node, data, choice) {
  const { traces, layout, key } = figureOf(node.dataset.chart, data, choice, node.clientWidth);
  const camera = { name: "toImage", title: "Download plot as a PNG", icon: Plotly.Icons.camera, click: () => savePicture(node, data, choice) };
  node.style.height = `${layout.height}px`;
  if (key) node.nextElementSibling.textContent = key;
  return Plotly.newPlot(node, traces, layout, { displaylogo: false, modeBarButtons: [[camera, "resetScale2d"]] });
}
