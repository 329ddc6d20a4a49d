// The charts of the trials, for one shape or for all.
"use strict";

const HEAT = [[0, "#f4f7fd"], [0.45, "#c3d4f7"], [0.8, "#5b8ae8"], [1, "#173f9f"]];
const MAX_WRITTEN_CELLS = 144;

const importances = ({ names }, shapes) => names.map((_, i) => mean(shapes.map((shape) => shape.importance[i])));
const byImportance = (shares) => shares.map((_, i) => i).sort((a, b) => shares[b] - shares[a]);
const chosenShapes = ({ shapes }, choice) => (choice.shape < 0 ? shapes : [shapes[choice.shape]]);

CHARTS.importance = (node, { parameters }, choice) => {
  const shares = importances(parameters, chosenShapes(parameters, choice));
  const order = byImportance(shares).slice(0, 16);
  const bars = {
    type: "bar", orientation: "h", x: order.map((i) => shares[i]), y: order.map((_, y) => y), width: 0.62,
    marker: { color: order.map((i) => (i === choice.x || i === choice.y ? COLOR.blue : COLOR.grey)) },
    texttemplate: "%{x:.0%}", textposition: "outside", cliponaxis: false, hoverinfo: "skip",
  };
  const range = [Math.max(order.length, 5) - 0.5, -0.5];
  return draw(node, [bars], {
    xaxis: axis("", { tickformat: ".0%", range: [0, 1.15 * most([0.05, ...shares])] }),
    yaxis: namedAxis("", order.map((i) => parameters.names[i]), { range, ticklabelstandoff: 8 }),
  });
};

// For each pair of values: how many trials had it, and each shape's best share among them.
function heatCells({ values }, shapes, { x, y }) {
  const cells = values[y].map(() => values[x].map(() => ({ trials: 0, shares: new Map() })));
  for (const shape of shapes) {
    const best = least(shape.us.filter(Boolean));
    shape.us.forEach((us, trial) => {
      const cell = cells[shape.columns[y][trial]][shape.columns[x][trial]];
      cell.trials++;
      if (us) cell.shares.set(shape, Math.max(best / us, cell.shares.get(shape) ?? 0));
    });
  }
  return cells;
}

CHARTS.heatmap = (node, { parameters }, choice) => {
  const { names, values } = parameters;
  const cells = heatCells(parameters, chosenShapes(parameters, choice), choice);
  const z = cells.map((row) => row.map(({ shares }) => (shares.size ? mean([...shares.values()]) : null)));
  const zmin = least([0.9, ...z.flat().filter(Boolean)]);
  const setting = (parameter, place) => text(`${names[parameter]}=${values[parameter][place]}`);
  const hovertext = cells.map((row, y) => row.map((cell, x) =>
    `<b>${setting(choice.x, x)} ${setting(choice.y, y)}</b><br>${(100 * z[y][x]).toFixed(1)}% of the best speed<br>` +
    `${cell.trials} trials; passed on ${cell.shares.size} of the shapes`));
  const annotations = cells.flatMap((row, y) => row.map((cell, x) => ({
    x, y, showarrow: false,
    text: z[y][x] ? `${Math.round(100 * z[y][x])}%` : cell.trials ? "rejected" : "",
    font: { size: 11.5, color: !z[y][x] ? COLOR.orange : (z[y][x] - zmin) / (1 - zmin) > 0.7 ? "#fff" : COLOR.ink },
  })));
  const map = { type: "heatmap", z, zmin, zmax: 1, colorscale: HEAT, xgap: 3, ygap: 3, hovertext, hoverinfo: "text", hoverongaps: false };
  const written = annotations.length <= MAX_WRITTEN_CELLS;
  return draw(node, [{ ...map, showscale: !written, colorbar: { tickformat: ".0%", thickness: 10, outlinewidth: 0 } }], {
    xaxis: namedAxis(text(names[choice.x]), values[choice.x], { ticks: "" }),
    yaxis: namedAxis(text(names[choice.y]), values[choice.y], { ticks: "", ticklabelstandoff: 6 }),
    annotations: written ? annotations.filter((annotation) => annotation.text) : [],
  });
};
