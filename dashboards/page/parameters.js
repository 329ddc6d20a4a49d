// The charts of the trials, for one shape or for all.
"use strict";

const HEAT = [[0, "#f4f7fd"], [0.45, "#c3d4f7"], [0.8, "#5b8ae8"], [1, "#173f9f"]];
const MAX_WRITTEN_ROWS = 16;
const LEAST_WRITTEN_PX = 36;

const importances = ({ names }, shapes) => names.map((_, i) => mean(shapes.map((shape) => shape.importance[i])));
const byImportance = (shares) => shares.map((_, i) => i).sort((a, b) => shares[b] - shares[a]);
const chosenShapes = ({ shapes }, choice) => (choice.shape < 0 ? shapes : [shapes[choice.shape]]);

CHARTS.importance = ({ parameters }, choice, width) => {
  const shapes = chosenShapes(parameters, choice);
  const shares = importances(parameters, shapes);
  const order = byImportance(shares).slice(0, 16);
  const bars = {
    type: "bar", orientation: "h", x: order.map((i) => shares[i]), y: order.map((_, y) => y), width: 0.62,
    marker: { color: order.map((i) => (i === choice.x || i === choice.y ? COLOR.blue : COLOR.grey)) },
    texttemplate: "%{x:.0%}", textposition: "outside", cliponaxis: false, hoverinfo: "skip",
  };
  const range = [Math.max(order.length, 5) - 0.5, -0.5];
  const layout = {
    xaxis: axis("", { tickformat: ".0%", tickangle: 0, nticks: Math.floor(width / 90), range: [0, 1.2 * most([0.05, ...shares])] }),
    yaxis: namedAxis("", order.map((i) => parameters.names[i]), 0.45 * width, { range, ticklabelstandoff: 8 }),
  };
  return { traces: [bars], layout, shapes };
};

// A mean over fewer shapes says more about those shapes than about the pair.
const leastCoverage = (count) => Math.max(Math.min(count, 2), Math.ceil(count / 3));

// For each pair of values: its trials, the shapes on which it passed, and the mean of its best share on those.
// With one parameter there is no `y`, and one row.
function heatCells({ values }, shapes, { x, y }) {
  const cells = (values[y] ?? [""]).map((_, row) => values[x].map((_, column) => ({ x: column, y: row, trials: 0, shares: new Map() })));
  for (const shape of shapes) {
    const best = least(shape.us.filter(Boolean));
    shape.us.forEach((us, trial) => {
      const cell = cells[shape.columns[y]?.[trial] ?? 0][shape.columns[x][trial]];
      cell.trials++;
      if (us) cell.shares.set(shape, Math.max(best / us, cell.shares.get(shape) ?? 0));
    });
  }
  for (const cell of cells.flat()) {
    cell.passed = cell.shares.size;
    cell.share = cell.passed ? mean([...cell.shares.values()]) : null;
    cell.covered = cell.passed >= leastCoverage(shapes.length);
  }
  return cells;
}

function cellNote({ trials, passed, share }, count) {
  if (!passed) return trials ? `all ${trials} of its trials were rejected` : "never tried";
  return `${(100 * share).toFixed(1)}% of the best speed<br>${trials} trials; passed on ${passed} of ${count} shapes`;
}

function cellLabel({ x, y, passed, share, covered }, count, zmin) {
  const coverage = count > 1 ? `<br><span style="font-size:9.5px">${passed}/${count}</span>` : "";
  const color = !passed ? COLOR.orange : !covered ? COLOR.soft : (share - zmin) / (1 - zmin) > 0.7 ? "#fff" : COLOR.ink;
  return { x, y, showarrow: false, text: passed ? `${Math.round(100 * share)}%${coverage}` : "\u00d7", font: { size: passed ? 11.5 : 16, color } };
}

function heatKey(count, written) {
  const coverage = `A cell is the mean over the shapes on which its pair passed${written ? ", and counts them" : ""}. Grey: fewer than ${leastCoverage(count)} of the ${count} shapes, too few to rank it. `;
  const rejected = written ? ". A cross: always rejected" : ", or it was always rejected";
  return `${count > 1 ? coverage : ""}Blank: the search never tried the pair, or the rules forbid it${rejected}.`;
}

CHARTS.heatmap = ({ parameters }, choice, width) => {
  const { names, values } = parameters;
  const shapes = chosenShapes(parameters, choice);
  const cells = heatCells(parameters, shapes, choice);
  const grid = (value) => cells.map((row) => row.map(value));
  const z = grid((cell) => (cell.covered ? cell.share : null));
  const zmin = least([0.9, ...z.flat().filter(Boolean)]);
  const axes = ["x", "y"].filter((name) => name in choice);
  const settings = (cell) => axes.map((name) => text(`${names[choice[name]]}=${values[choice[name]][cell[name]]}`)).join(" ");
  const hovertext = grid((cell) => `<b>${settings(cell)}</b><br>${cellNote(cell, shapes.length)}`);
  const written = cells.length <= MAX_WRITTEN_ROWS && (width - 90) / cells[0].length >= LEAST_WRITTEN_PX;
  const map = { type: "heatmap", xgap: written ? 3 : 0, ygap: written ? 3 : 0, hovertext, hoverinfo: "text" };
  const colorbar = { tickformat: ".0%", thickness: 10, outlinewidth: 0 };
  const traces = [
    { ...map, z, zmin, zmax: 1, colorscale: HEAT, showscale: !written, colorbar },
    { ...map, z: grid((cell) => (cell.passed && !cell.covered ? 1 : null)), colorscale: [[0, "#e9e9e9"], [1, "#e9e9e9"]], showscale: false },
  ];
  const layout = {
    height: Math.max(cells.length > 1 ? 340 : 140, written ? 70 + 36 * cells.length : 0),
    xaxis: namedAxis(broken(wrap(names[choice.x], 0.6 * width, 14)), values[choice.x], 0.3 * width, { ticks: "", room: written ? Infinity : width / 50 }),
    yaxis: namedAxis(text(names[choice.y] ?? ""), values[choice.y] ?? [], 0.3 * width, { ticks: "", ticklabelstandoff: 6, room: MAX_WRITTEN_ROWS }),
    annotations: written ? cells.flat().filter((cell) => cell.trials).map((cell) => cellLabel(cell, shapes.length, zmin)) : [],
  };
  return { traces, layout, shapes, parameters: axes.map((name) => names[choice[name]]), key: heatKey(shapes.length, written) };
};
