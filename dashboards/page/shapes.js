// The charts with one mark for each shape.
"use strict";

const MAX_LABELLED = 48;
const TIE = 1.02;
const FIGURE_PX = 46;
const GAP_PX = 32;

const describe = (shape) => `<b>${text(shape.label)}</b><br>${shape.us} us<br>${text(shape.config)}`;

function verdictColor([value, low, high]) {
  return value > TIE && low > 1 ? COLOR.blue : value < 1 / TIE && high < 1 ? COLOR.orange : COLOR.grey;
}

// One rival's bars, or dots for many shapes, and the range of the axis that leaves room for their figures.
function speedupMarks(shapes, rival, width) {
  const labelled = shapes.length <= MAX_LABELLED;
  const rows = shapes.map((shape, y) => ({ shape, y, found: shape.speedups[rival] })).filter((row) => row.found);
  const [value, low, high] = [0, 1, 2].map((i) => rows.map((row) => row.found[i]));
  const [from, to] = [least([1, ...low]), most([1, ...high])];
  const room = Math.max(to - from, 0.2);
  const y = rows.map((row) => row.y);
  const marks = {
    ...(labelled ? { type: "bar", orientation: "h", base: 1, x: value.map((v) => v - 1), width: 0.66 } : { mode: "markers", x: value }),
    y,
    marker: { color: rows.map((row) => verdictColor(row.found)), size: 5 },
    error_x: {
      array: high.map((v, i) => v - value[i]), arrayminus: low.map((v, i) => value[i] - v), symmetric: false,
      color: labelled ? COLOR.ink : COLOR.grid, thickness: 1, width: labelled ? 2.5 : 0,
    },
    hovertext: rows.map(({ shape }, i) => `${describe(shape)}<br>${ratio(value[i])} (${ratio(low[i])} to ${ratio(high[i])})`),
    hoverinfo: "text",
  };
  const figures = {
    mode: "text", x: high.map((v) => Math.max(v, 1) + 0.012 * room), y, text: value.map(ratio),
    textposition: "middle right", textfont: { size: 11 }, hoverinfo: "skip", cliponaxis: false,
  };
  const range = [from - 0.04 * room, to + (room * FIGURE_PX) / (width - FIGURE_PX)];
  return { traces: labelled ? [marks, figures] : [marks], range, typical: geomean(value) };
}

// The axis of the shapes, and the pixels that it takes.
function shapeAxis(shapes, width) {
  const range = [shapes.length - 0.4, -0.6];
  if (shapes.length > MAX_LABELLED) {
    const look = axis(`${shapes.length} shapes, in the table's order`, { range, showticklabels: false, showgrid: false });
    return { look, width: 40, height: 450 };
  }
  const labels = shapes.map((shape) => shape.label);
  const lines = labels.map((label) => wrap(label, Math.min(0.5 * width, 340)));
  return {
    look: namedAxis("", labels, Math.min(0.5 * width, 340), { range, ticklabelstandoff: 6, automargin: false }),
    width: Math.ceil(most(lines.flat().map((line) => widthOf(line)))) + 12,
    height: most(lines.map(({ length }) => (length > 1 ? 12 : 5) + 16 * length)) * Math.max(shapes.length, 2),
  };
}

// A panel for each rival: side by side, or one above the other on a narrow page.
CHARTS.speedups = ({ shapes, rivals: names }, _, width) => {
  const rivals = Object.keys(names).filter((rival) => shapes.some((shape) => shape.speedups[rival]));
  const side = shapeAxis(shapes, width);
  const stacked = width < NARROW;
  const [columns, rows] = stacked ? [1, rivals.length] : [rivals.length, 1];
  const inner = width - side.width - 10;
  const panelWidth = (inner - GAP_PX * (columns - 1)) / columns;
  const panels = rivals.map((rival) => speedupMarks(shapes, rival, panelWidth));
  const titles = panels.map(({ typical }, i) => wrap(`${ratio(typical)} over ${names[rivals[i]]}`, (stacked ? width - 50 : panelWidth) - 10, 13));
  const top = 10 + 17 * most(titles.map((lines) => lines.length));
  const step = side.height + top + GAP_PX;
  const plotted = rows * step - top - GAP_PX;
  const layout = { height: rows * step, margin: { l: side.width, r: 10, t: top, b: GAP_PX }, annotations: [], shapes: [] };
  const traces = panels.flatMap(({ traces, range }, i) => {
    const [xaxis, yaxis] = [`x${i ? i + 1 : ""}`, `y${i && stacked ? i + 1 : ""}`];
    const left = stacked ? 0 : (i * (panelWidth + GAP_PX)) / inner;
    const upper = stacked ? 1 - (i * step) / plotted : 1;
    const across = [left, Math.min(1, left + panelWidth / inner)];
    const up = [Math.max(0, upper - side.height / plotted), upper];
    const nticks = Math.max(3, Math.floor(panelWidth / 60));
    layout[xaxis.replace("x", "xaxis")] = axis("", { domain: across, anchor: yaxis, range, nticks, tickangle: 0, ticksuffix: "x", automargin: false });
    layout[yaxis.replace("y", "yaxis")] ??= { ...structuredClone(side.look), domain: up, anchor: xaxis };
    layout.shapes.push({ type: "line", xref: xaxis, yref: "paper", x0: 1, x1: 1, y0: up[0], y1: up[1], line: { color: COLOR.ink, width: 1 } });
    layout.annotations.push({
      text: broken(titles[i]).replace(/^\S+/, "<b>$&</b>"), font: { color: COLOR.ink, size: 13 }, align: "left", showarrow: false,
      xref: "paper", yref: "paper", x: left, y: upper, xanchor: "left", yanchor: "bottom", xshift: stacked ? -side.width : 0,
    });
    return traces.map((trace) => ({ ...trace, xaxis, yaxis }));
  });
  return { traces, layout };
};

const roof = (x, y) => ({ x, y, mode: "lines", line: { color: COLOR.ink, width: 1.5 }, hoverinfo: "skip" });

function winners(shapes, x, y, unit) {
  return {
    x: shapes.map((shape) => shape[x]), y: shapes.map((shape) => shape[y]), mode: "markers",
    marker: { color: COLOR.blue, size: 9, opacity: 0.8, line: { color: "#fff", width: 1 } },
    hovertext: shapes.map((shape) => `${describe(shape)}<br>${shape[y]} ${unit}`), hoverinfo: "text",
  };
}

function roofLabel(label, x, y, more) {
  return { text: label, x, y, showarrow: false, xanchor: "right", yanchor: "bottom", font: { color: COLOR.ink }, ...more };
}

CHARTS.roofline = ({ shapes, ceilings: { tflops, gbps } }, _, width) => {
  const known = shapes.filter((shape) => shape.intensity && shape.tflops);
  const ridge = (1000 * tflops) / gbps;
  const intensities = [ridge / 50, ridge, ...known.map((shape) => shape.intensity)];
  const [from, to] = [least(intensities) / 2, most(intensities) * 3];
  const slope = (x) => (x * gbps) / 1000;
  const rates = [tflops, slope(from), ...known.map((shape) => shape.tflops)];
  const labelled = ridge / 3;
  const layout = {
    xaxis: logAxis("FLOPs per byte", from, to, width),
    yaxis: logAxis("TFLOP/s", least(rates) / 1.3, most(rates) * 2.2, 600),
    annotations: [
      roofLabel(`${Math.round(tflops)} TFLOP/s`, Math.log10(to), Math.log10(tflops), { yshift: 4 }),
      roofLabel(`${Math.round(gbps).toLocaleString("en")} GB/s`, Math.log10(labelled), Math.log10(slope(labelled)), { xshift: -4 }),
    ],
  };
  return { traces: [roof([from, ridge, to], [slope(from), tflops, tflops]), winners(known, "intensity", "tflops", "TFLOP/s")], layout };
};

CHARTS.bandwidth = ({ shapes, ceilings: { gbps } }, _, width) => {
  const known = shapes.filter((shape) => shape.gbps).map((shape) => ({ ...shape, megabytes: shape.bytes / 1e6 }));
  const sizes = known.map((shape) => shape.megabytes);
  const [from, to] = [least(sizes) / 3, most(sizes) * 3];
  const layout = {
    xaxis: logAxis("MB read and written", from, to, width),
    yaxis: axis("GB/s", { rangemode: "tozero" }),
    annotations: [roofLabel(`${Math.round(gbps).toLocaleString("en")} GB/s`, Math.log10(from), gbps, { xanchor: "left" })],
  };
  return { traces: [roof([from, to], [gbps, gbps]), winners(known, "megabytes", "gbps", "GB/s")], layout };
};

CHARTS.convergence = ({ shapes }, _, width) => {
  const known = shapes.filter((shape) => shape.curve.length);
  const last = most([2, ...known.map((shape) => shape.trials)]);
  // Before a shape's first passing trial, it has no speed.
  const share = ({ curve }, trial) => curve.at(-1)[1] / (curve.findLast(([number]) => number <= trial)?.[1] ?? Infinity);
  const line = (trials, y, look) => ({ x: trials, y, mode: "lines", line: { shape: "hv", ...look } });
  const drawn = known.filter((_, i) => i % Math.ceil(known.length / MAX_LABELLED) === 0);
  const each = drawn.map((shape) => {
    const trials = [...shape.curve.map(([number]) => number), shape.trials];
    const trace = line(trials, trials.map((trial) => share(shape, trial)), { color: "rgba(95, 107, 124, .28)", width: 1 });
    return { ...trace, hovertemplate: `<b>${text(shape.label)}</b><br>%{y:.1%} at trial %{x}<extra></extra>` };
  });
  const trials = [...new Set([1, ...known.flatMap((shape) => shape.curve.map(([number]) => number)), last])].sort((a, b) => a - b);
  const all = line(trials, trials.map((trial) => mean(known.map((shape) => share(shape, trial)))), { color: COLOR.blue, width: 2.5 });
  const named = { ...all, name: "mean of the shapes", showlegend: true, hovertemplate: "%{y:.1%} at trial %{x}<extra></extra>" };
  const layout = {
    xaxis: logAxis("trials of one shape", 1, last, width),
    yaxis: axis("", { tickformat: ".0%" }),
    showlegend: known.length > 1,
    legend: { x: 1, y: 0.02, xanchor: "right", yanchor: "bottom" },
  };
  return { traces: [...each.map((trace) => ({ ...trace, showlegend: false })), named], layout };
};
