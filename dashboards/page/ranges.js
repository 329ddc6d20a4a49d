// The speed of each range's learned choice, at the shapes that it was not fitted to.
"use strict";

const RANGE_COLORS = [COLOR.blue, COLOR.orange, "#2a9d78", "#9560d6", "#c9457a", COLOR.soft];
const RANGE_SYMBOLS = ["circle", "diamond", "square", "triangle-up", "x"];

CHARTS.ranges = ({ ranges: { ranges, axis: name, rival } }, _, width) => {
  const percent = (share) => `${(100 * share).toFixed(1)}%`;
  const traces = ranges.map(({ label, points, loss }, i) => ({
    mode: "markers",
    name: broken(wrap(`${label}: loss ${percent(loss)}`, width - 90)),
    x: points.map((point) => point.size),
    y: points.map((point) => point.speed),
    marker: { color: RANGE_COLORS[i % RANGE_COLORS.length], symbol: RANGE_SYMBOLS[i % RANGE_SYMBOLS.length], size: 7 },
    hovertext: points.map((p) => `<b>${text(p.label)}</b><br>${p.us} us, ${ratio(p.speed)}<br>loss ${percent(p.loss)}`),
    hoverinfo: "text",
  }));
  const sizes = traces.flatMap((trace) => trace.x);
  const layout = {
    height: 340 + 20 * Math.min(ranges.length, 12),
    xaxis: logAxis(text(name), least(sizes) / 1.3, most(sizes) * 1.3, width),
    yaxis: axis(`speed against ${text(rival)}`, { ticksuffix: "x" }),
    shapes: [{ type: "line", xref: "paper", x0: 0, x1: 1, y0: 1, y1: 1, line: { color: COLOR.grey, width: 1 }, layer: "below" }],
    showlegend: true,
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom" },
  };
  return { traces, layout };
};
