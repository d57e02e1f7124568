"use strict";
// Names from a trace reach the page only through fillText and textContent.
const data = JSON.parse(document.getElementById("data").textContent);
const canvas = document.getElementById("canvas");
const tooltip = document.getElementById("tooltip");
const context = canvas.getContext("2d");
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const FILLS = ["host", "part0", "part2", "part6"].map(colour);
const [INK, SOFT, LINE, PAPER, CRITICAL] = ["ink", "soft", "line", "paper", "critical"].map(colour);
const LEFT = 176, AXIS = 22, HOST_ROW = 4, STREAM_ROW = 11, LEAST_VIEW = 20;
const FIELDS = 6; // name, colour and critical mark, start, length, and how the simulated start and length differ

const rows = [], labels = [], bands = [];
let height = AXIS, total = 1;
for (const { rank, lanes } of data.ranks) {
  labels.push({ x: 0, y: height + 12, text: `rank ${rank}`, bold: true });
  for (const simulated of [false, true]) {
    const top = height;
    labels.push({ x: 62, y: height + 12, text: simulated ? "simulated" : "profiled" });
    height += 3;
    for (const lane of lanes) {
      const laneTop = height;
      for (const events of lane.rows) {
        const size = lane.host ? HOST_ROW : STREAM_ROW;
        rows.push({ y: height, size, events, simulated, place: `rank ${rank}, ${lane.label}` });
        height += size;
      }
      height = Math.max(height, laneTop + STREAM_ROW) + 1;
      labels.push({ x: LEFT - 5, y: laneTop + 9, text: lane.label, right: true });
    }
    height = Math.max(height + 2, top + 16);
    if (simulated) bands.push([top, height]);
  }
  height += 5;
}

function spanOf(row, at) {
  const e = row.events;
  return row.simulated ? [e[at + 2] + e[at + 4], e[at + 3] + e[at + 5]] : [e[at + 2], e[at + 3]];
}
for (const row of rows) {
  for (let at = 0; at < row.events.length; at += FIELDS) {
    const [start, length] = spanOf(row, at);
    total = Math.max(total, start + length);
  }
}

const view = { from: 0, to: total };
const plotWidth = () => Math.max(1, canvas.clientWidth - LEFT);
const timeAt = (x) => view.from + ((x - LEFT) / plotWidth()) * (view.to - view.from);
const inMs = (ticks, digits = 3) => `${((ticks * data.tickUs) / 1000).toFixed(digits)} ms`;

function drawAxis(scale) {
  const rough = 110 / scale, power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => power * factor >= rough);
  const digits = Math.max(0, -Math.floor(Math.log10((step * data.tickUs) / 1000)));
  for (let time = Math.ceil(view.from / step) * step; time <= view.to; time += step) {
    const x = LEFT + (time - view.from) * scale;
    context.fillStyle = LINE;
    context.fillRect(x, AXIS - 6, 1, height);
    context.fillStyle = SOFT;
    context.fillText(inMs(time, digits), x + 2, 11);
  }
}

function drawRow(row, scale, width) {
  let painted = 0;
  for (let at = 0; at < row.events.length; at += FIELDS) {
    const [start, length] = spanOf(row, at);
    if (start > view.to || start + length < view.from) continue;
    const x = Math.max(LEFT, LEFT + (start - view.from) * scale);
    const span = Math.min(width, LEFT + (start + length - view.from) * scale) - x;
    if (x + span < painted) continue; // many events share a pixel
    const drawn = Math.max(span > 4 ? span - 0.7 : span, 0.6), mark = row.events[at + 1];
    painted = x + drawn + 0.4;
    context.fillStyle = FILLS[mark >> 1];
    context.fillRect(x, row.y, drawn, row.size - 1);
    if (row.size === STREAM_ROW && span > 50) {
      context.fillStyle = mark >> 1 === 1 ? "white" : INK;
      context.fillText(data.names[row.events[at]].slice(0, span / 6.5), x + 3, row.y + 8);
    }
    if (mark & 1 && row.simulated) {
      context.fillStyle = CRITICAL;
      context.fillRect(x, row.y + row.size - 2, drawn, row.size === STREAM_ROW ? 2 : 1);
    }
  }
}

function draw() {
  const ratio = window.devicePixelRatio, width = canvas.clientWidth, scale = plotWidth() / (view.to - view.from);
  canvas.style.height = `${height}px`;
  canvas.width = width * ratio;
  canvas.height = height * ratio;
  context.scale(ratio, ratio);
  context.fillStyle = PAPER;
  for (const [top, bottom] of bands) context.fillRect(58, top, width, bottom - top);
  context.font = "10px system-ui, sans-serif";
  drawAxis(scale);
  for (const row of rows) drawRow(row, scale, width);
  for (const label of labels) {
    context.font = `${label.bold ? "600 11px" : "10px"} system-ui, sans-serif`;
    context.fillStyle = label.bold ? INK : SOFT;
    context.textAlign = label.right ? "right" : "left";
    context.fillText(label.text, label.x, label.y);
  }
  canvas.dataset.view = `${inMs(view.from)} to ${inMs(view.to)}`;
}

let frame = 0;
function show(from, length) {
  length = Math.min(total, Math.max(LEAST_VIEW, length));
  view.from = Math.min(Math.max(0, from), total - length);
  view.to = view.from + length;
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(draw);
}
function zoom(factor, around = (view.from + view.to) / 2) {
  const length = view.to - view.from, wanted = Math.max(LEAST_VIEW, length * factor);
  show(around - ((around - view.from) * wanted) / length, wanted);
}

function describe(x, y) {
  const row = rows.find((one) => y >= one.y && y < one.y + one.size);
  if (!row || x < LEFT) return "";
  const time = timeAt(x), e = row.events;
  let best = -1, nearest = timeAt(x + 2) - time;
  for (let at = 0; at < e.length; at += FIELDS) {
    const [start, length] = spanOf(row, at), distance = Math.max(start - time, time - start - length);
    if (distance < nearest) [best, nearest] = [at, distance];
  }
  if (best < 0) return "";
  return [
    data.names[e[best]],
    row.place + (e[best + 1] & 1 ? ", on the critical path" : ""),
    `profiled: ${inMs(e[best + 3])} from ${inMs(e[best + 2])}`,
    `simulated: ${inMs(e[best + 3] + e[best + 5])} from ${inMs(e[best + 2] + e[best + 4])}`,
  ].join("\n");
}

let grabbed = null;
canvas.addEventListener("wheel", (event) => {
  if (event.offsetX < LEFT) return; // the page still scrolls over the labels
  event.preventDefault();
  zoom(Math.exp(Math.sign(event.deltaY) * 0.3), timeAt(event.offsetX));
}, { passive: false });
canvas.addEventListener("pointerdown", (event) => {
  grabbed = timeAt(event.offsetX);
  canvas.setPointerCapture(event.pointerId);
});
canvas.addEventListener("pointerup", () => (grabbed = null));
canvas.addEventListener("pointerleave", () => (tooltip.hidden = true));
canvas.addEventListener("pointermove", (event) => {
  if (grabbed !== null) show(view.from + grabbed - timeAt(event.offsetX), view.to - view.from);
  tooltip.textContent = grabbed === null ? describe(event.offsetX, event.offsetY) : "";
  tooltip.hidden = !tooltip.textContent;
  tooltip.style.left = `${Math.max(0, Math.min(event.clientX + 12, window.innerWidth - 440))}px`;
  tooltip.style.top = `${Math.min(event.clientY + 14, window.innerHeight - tooltip.offsetHeight)}px`;
});
document.getElementById("zoom-in").addEventListener("click", () => zoom(0.5));
document.getElementById("zoom-out").addEventListener("click", () => zoom(2));
document.getElementById("reset").addEventListener("click", () => show(0, total));
window.addEventListener("resize", draw);
draw();
