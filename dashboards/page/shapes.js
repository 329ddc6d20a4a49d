// The charts with one mark for each shape.
"use strict";

const RIVALS = { default: "over the default", baseline: "over the baseline", median: "over the median config" };
const MAX_LABELLED = 48;
const TIE = 1.02;

const describe = (shape) => `<b>${text(shape.label)}</b><br>${shape.us} us<br>${text(shape.config)}`;

function verdictColor([value, low, high]) {
  return value > TIE && low > 1 ? COLOR.blue : value < 1 / TIE && high < 1 ? COLOR.orange : COLOR.grey;
}

CHARTS.speedups = (node, { shapes }) => {
  const rivals = Object.keys(RIVALS).filter((rival) => shapes.some((shape) => shape.speedups[rival]));
  const labelled = shapes.length <= MAX_LABELLED;
  const range = [shapes.length - 0.4, -0.6];
  const layout = {
    height: labelled ? 70 + 21 * Math.max(shapes.length, 2) : 520,
    margin: { l: 10, r: 10, t: 26, b: 10 },
    yaxis: labelled
      ? namedAxis("", shapes.map((shape) => shape.label), { range, ticklabelstandoff: 8 })
      : axis(`${shapes.length} shapes, in the table's order`, { range, showticklabels: false, showgrid: false }),
    annotations: [],
    shapes: [],
  };
  const traces = rivals.flatMap((rival, panel) => {
    const rows = shapes.map((shape, y) => ({ shape, y, found: shape.speedups[rival] })).filter((row) => row.found);
    const [value, low, high] = [0, 1, 2].map((i) => rows.map((row) => row.found[i]));
    const [from, to] = [least([1, ...low]), most([1, ...high])];
    const room = Math.max(to - from, 0.2);
    const suffix = panel ? panel + 1 : "";
    const domain = [panel / rivals.length + (panel ? 0.02 : 0), (panel + 1) / rivals.length - 0.02];
    layout[`xaxis${suffix}`] = axis("", { domain, range: [from - 0.04 * room, to + 0.14 * room], ticksuffix: "x" });
    layout.shapes.push({ type: "line", xref: `x${suffix}`, yref: "paper", x0: 1, x1: 1, y0: 0, y1: 1, line: { color: COLOR.ink, width: 1 } });
    layout.annotations.push({
      text: `<b>${ratio(geomean(value))}</b> ${RIVALS[rival]}`, font: { color: COLOR.ink, size: 13 }, showarrow: false,
      xref: "paper", yref: "paper", x: domain[0], y: 1, xanchor: "left", yanchor: "bottom",
    });
    const place = { xaxis: `x${suffix}`, y: rows.map((row) => row.y) };
    const marks = {
      ...place,
      ...(labelled
        ? { type: "bar", orientation: "h", base: 1, x: value.map((v) => v - 1), width: 0.66 }
        : { mode: "markers", x: value }),
      marker: { color: rows.map((row) => verdictColor(row.found)), size: 5 },
      error_x: {
        array: high.map((v, i) => v - value[i]), arrayminus: low.map((v, i) => value[i] - v), symmetric: false,
        color: labelled ? COLOR.ink : COLOR.grid, thickness: 1, width: labelled ? 2.5 : 0,
      },
      hovertext: rows.map(({ shape }, i) => `${describe(shape)}<br>${ratio(value[i])} (${ratio(low[i])} to ${ratio(high[i])})`),
      hoverinfo: "text",
    };
    const figures = {
      ...place, mode: "text", x: high.map((v) => Math.max(v, 1) + 0.012 * room), text: value.map(ratio),
      textposition: "middle right", textfont: { size: 11 }, hoverinfo: "skip", cliponaxis: false,
    };
    return labelled ? [marks, figures] : [marks];
  });
  return draw(node, traces, layout);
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

CHARTS.roofline = (node, { shapes, ceilings: { tflops, gbps } }) => {
  const known = shapes.filter((shape) => shape.intensity && shape.tflops);
  const ridge = (1000 * tflops) / gbps;
  const intensities = [ridge, ...known.map((shape) => shape.intensity)];
  const [from, to] = [least(intensities) / 2, most(intensities) * 3];
  const slope = (x) => (x * gbps) / 1000;
  const rates = [tflops, slope(from), ...known.map((shape) => shape.tflops)];
  const middle = Math.sqrt(from * ridge);
  return draw(node, [roof([from, ridge, to], [slope(from), tflops, tflops]), winners(known, "intensity", "tflops", "TFLOP/s")], {
    xaxis: logAxis("FLOPs per byte", from, to),
    yaxis: logAxis("TFLOP/s", least(rates) / 1.3, most(rates) * 2.2),
    annotations: [
      roofLabel(`${Math.round(tflops)} TFLOP/s`, Math.log10(to), Math.log10(tflops), { yshift: 4 }),
      roofLabel(`${Math.round(gbps).toLocaleString("en")} GB/s`, Math.log10(middle), Math.log10(slope(middle)), { xshift: -4 }),
    ],
  });
};

CHARTS.bandwidth = (node, { shapes, ceilings: { gbps } }) => {
  const known = shapes.filter((shape) => shape.gbps).map((shape) => ({ ...shape, megabytes: shape.bytes / 1e6 }));
  const sizes = known.map((shape) => shape.megabytes);
  const [from, to] = [least(sizes) / 3, most(sizes) * 3];
  return draw(node, [roof([from, to], [gbps, gbps]), winners(known, "megabytes", "gbps", "GB/s")], {
    xaxis: logAxis("MB read and written", from, to),
    yaxis: axis("GB/s", { rangemode: "tozero" }),
    annotations: [roofLabel(`${Math.round(gbps).toLocaleString("en")} GB/s`, Math.log10(from), gbps, { xanchor: "left" })],
  });
};

CHARTS.convergence = (node, { shapes }) => {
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
  return draw(node, [...each.map((trace) => ({ ...trace, showlegend: false })), named], {
    xaxis: logAxis("trials of one shape", 1, last),
    yaxis: axis("", { tickformat: ".0%" }),
    showlegend: known.length > 1,
    legend: { x: 1, y: 0.02, xanchor: "right", yanchor: "bottom" },
  });
};
