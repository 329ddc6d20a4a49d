// Saving a chart as a PNG that says what it shows.
"use strict";

const PICTURE_WIDTH = 900;
const MAX_FILE_NAME = 200;

function savePicture(node, data, choice) {
  const { kernel, gpu, dtype, common } = data.subject;
  const { traces, layout, key = "", parameters = [], shapes = data.shapes } = figureOf(node.dataset.chart, data, choice, PICTURE_WIDTH);
  const [heading, about] = [...node.parentElement.querySelectorAll("h2, p")].map((each) => each.innerText);
  const which = shapes.length > 1 ? `${shapes.length} shapes` : shapes[0].label;
  const subject = [`${kernel} on ${gpu}`, dtype, ...new Set([which, common])].filter(Boolean).join(", ");
  const lines = [subject, `${about} ${key}`].flatMap((sentence) => wrap(sentence, PICTURE_WIDTH - 40));
  const room = 48 + 16 * lines.length;
  const title = {
    text: `<b>${text(heading)}</b>`, font: { size: 17, color: COLOR.ink }, subtitle: { text: broken(lines), font: { size: 12, color: COLOR.soft } },
    xref: "container", x: 20 / PICTURE_WIDTH, yref: "container", y: 1, yanchor: "top", pad: { t: 16 },
  };
  const titled = { ...layout, title, height: layout.height + room, margin: { ...layout.margin, t: layout.margin.t + room } };
  const filename = [node.dataset.chart, ...parameters, kernel, gpu, dtype, which].join("-").replace(/[^\p{L}\p{N}_=]+/gu, "-").slice(0, MAX_FILE_NAME);
  return Plotly.downloadImage({ data: traces, layout: titled }, { format: "png", filename, scale: 2, width: PICTURE_WIDTH, height: titled.height });
}
