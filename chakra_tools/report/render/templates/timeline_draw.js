// Draw the axis, each rank's outline and lanes, and the steps side by side.
const ROW = 15;
const EVENT_COLOURS = ["operator", "compute", "transfer", "after_host_sync", "unexplained"];
const STRIP_COLOURS = ["compute", "bubble", "waiting", "transfer", "dispatch", "unrecorded_graph", "unexplained", "paper"];
const STRIP_NAMES = ["compute", "pipeline bubble", "waiting for ranks", "transfer", "dispatch", "unrecorded graph", "stall", "idle"];
const MOST_STEPS_SIDE_BY_SIDE = 40;
const colours = new Map();

function colour(name) {
  if (!colours.has(name)) {
    const probe = document.body.appendChild(element("i", { style: `color: var(--${name})` }));
    colours.set(name, getComputedStyle(probe).color);
    probe.remove();
  }
  return colours.get(name);
}

function penFor(canvas, height, [from, to] = state.view) {
  const width = canvas.clientWidth;
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  canvas.style.height = `${height}px`;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle", width, from, to });
  pen.x = (time) => Math.max(-4, Math.min(width + 4, ((time - from) / (to - from)) * width));
  pen.bar = (name, start, end, y, tall, least = 1) => {
    pen.fillStyle = colour(name);
    pen.fillRect(pen.x(start), y, Math.max(least, pen.x(end) - pen.x(start)), tall);
  };
  return pen;
}

function drawAxis() {
  const pen = penFor($("#axis"), 24);
  const rough = ((pen.to - pen.from) / pen.width) * 90;
  const decade = 10 ** Math.floor(Math.log10(rough));
  const tick = decade * [1, 2, 5, 10].find((times) => decade * times >= rough);
  for (let count = Math.ceil(pen.from / tick); count * tick < pen.to; count++) {
    const text = `${inMs(count * tick || 0, Math.max(0, 3 - Math.floor(Math.log10(tick) + 1e-9)))} ms`;
    pen.bar("soft", count * tick, count * tick, 4, 20);
    if (pen.x(count * tick) + 4 + pen.measureText(text).width < pen.width) pen.fillText(text, pen.x(count * tick) + 4, 12);
  }
}

function drawStrip(pen, rank, tall) {
  const { times, kinds } = state.run.strips[rank.place];
  for (let at = Math.max(0, firstWhere(times.length, (one) => times[one] > pen.from) - 1); at + 1 < times.length && times[at] < pen.to; at++) {
    pen.bar(STRIP_COLOURS[kinds[at]], times[at], times[at + 1], 1, tall, 0);
  }
}

function drawLegs(pen, isOwn, y) {
  state.run.legs.forEach((leg, place) => {
    const tall = place === state.leg ? 4 : 2;
    if (isOwn(laneOf[leg.event]) && leg.to > pen.from && leg.from < pen.to) pen.bar("critical", leg.from, leg.to, y, tall);
  });
}

function drawPauses(pen, isOwn, y, tall) {
  for (const pause of state.run.pauses) {
    if (!isOwn(pause) || pause.to < pen.from || pause.from > pen.to) continue;
    pen.bar("pause", pause.from, pause.to, y, tall, 2);
    const left = Math.max(0, pen.x(pause.from)) + 3;
    pen.fillStyle = "#0d1420";
    if (tall > ROW / 2 && left + pen.measureText(pause.cause).width < pen.x(pause.to)) pen.fillText(pause.cause, left, y + tall / 2);
  }
}

function outline(pen, event, y, tall) {
  const [left, right] = [state.run.start[event], state.run.end[event]].map(pen.x);
  Object.assign(pen, { strokeStyle: colour("ink"), lineWidth: 2 });
  pen.setLineDash(event === state.selected ? [] : [4, 2]);
  pen.strokeRect(left - 1, y, Math.max(1, right - left) + 2, tall);
}

const litEvents = () => (state.selected === null ? [] : [state.selected, ...state.twins]);

function drawOutline(rank) {
  const pen = penFor(rank.canvas, 20);
  drawStrip(pen, rank, 14);
  drawPauses(pen, (pause) => pause.rank === rank.rank, 0, 4);
  for (const bound of state.run.steps[rank.place]) pen.bar("ink", bound, bound, 0, 20);
  drawLegs(pen, (lane) => lane.rank === rank.rank, 16);
  for (const event of litEvents()) if (laneOf[event].rank === rank.rank) outline(pen, event, 1, 14);
}

function drawEvent(pen, event, y) {
  const [start, end] = [state.run.start[event], state.run.end[event]];
  const [left, right] = [Math.max(0, pen.x(start)), Math.min(pen.width, pen.x(end))];
  pen.bar(EVENT_COLOURS[data.kind[event]], start, end, y, ROW - 1);
  if (calls.has(event)) {
    pen.bar("waiting", start, Math.min(end, start + state.run.waiting[calls.get(event).place] * data.tickUs), y, ROW - 1, 0);
  }
  if (right - left > 4) pen.clearRect(pen.x(end) - 0.5, y, 0.5, ROW - 1);
  if (right - left > 34) {
    let text = labelOf(event).slice(0, (right - left) / 4);
    const isCut = () => text.length < labelOf(event).length;
    while (text && pen.measureText(text + (isCut() ? "…" : "")).width > right - left - 6) text = text.slice(0, -2);
    pen.fillStyle = "#0d1420";
    pen.fillText(text + (isCut() ? "…" : ""), left + 3, y + ROW / 2);
  }
}

function drawLane(lane) {
  const { start, end } = state.run;
  const rows = rowsOf(lane);
  const isOwnPause = (pause) => pause.rank === lane.rank && lane.kind === "thread" && pause.thread === lane.number;
  const bottom = (rows.length + state.run.pauses.some(isOwnPause)) * ROW; // pauses have a row below the events
  const pen = penFor(lane.canvas, bottom + 5);
  const matches = new Set(state.matches);
  rows.forEach((row, depth) => {
    let drawnTo = -Infinity;
    for (let at = firstWhere(row.length, (one) => end[row[one]] >= pen.from); at < row.length && start[row[at]] <= pen.to; at++) {
      pen.globalAlpha = matches.size && !matches.has(row[at]) ? 0.3 : 1;
      if (pen.x(end[row[at]]) < drawnTo && !matches.has(row[at])) continue;
      drawEvent(pen, row[at], depth * ROW + 1);
      drawnTo = Math.max(pen.x(start[row[at]]) + 1, pen.x(end[row[at]]));
    }
  });
  pen.globalAlpha = 1;
  drawPauses(pen, isOwnPause, rows.length * ROW + 1, ROW - 1);
  drawLegs(pen, (other) => other === lane, bottom + 1);
  for (const event of litEvents()) {
    if (laneOf[event] === lane) outline(pen, event, rows.findIndex((row) => row.includes(event)) * ROW + 1, ROW - 1);
  }
}

function drawSteps() {
  const holder = $("#side-by-side");
  if (!holder || data.shownStep !== null) return;
  const selected = state.selected === null ? null : ranks.get(laneOf[state.selected].rank);
  const rank = selected ?? ranks.get(data.slowest) ?? ranks.values().next().value;
  const bounds = state.run.steps[rank.place];
  const shown = data.steps.slice(0, MOST_STEPS_SIDE_BY_SIDE);
  const longest = Math.max(1, ...shown.map((_, place) => bounds[2 * place + 1] - bounds[2 * place]));
  const which = shown.length < data.steps.length ? `The first ${shown.length} steps` : "The steps";
  holder.replaceChildren(element("p", { className: "lead" }, `${which} of ${rank.label}, ${state.run.label}, in the timeline's colours:`));
  shown.forEach((number, place) => {
    const canvas = element("canvas");
    holder.append(element("div", { className: "track" }, element("a", { href: `#step=${number}` }, `step ${number}`), canvas));
    const pen = penFor(canvas, 16, [bounds[2 * place], bounds[2 * place] + longest]);
    drawStrip(pen, rank, 14);
    pen.clearRect(pen.x(bounds[2 * place + 1]), 0, pen.width, 16);
  });
}

function draw() {
  drawAxis();
  for (const rank of ranks.values()) {
    const isOpen = state.open.has(rank.rank);
    rank.box.hidden &&= !isOpen;
    rank.button.ariaExpanded = isOpen;
    rank.inside.hidden = !isOpen;
    if (!rank.box.hidden) drawOutline(rank);
    if (isOpen) rank.lanes.forEach(drawLane);
  }
  $("#viewer").dataset.view = state.view.map((time) => time.toFixed(1));
}

for (const rank of ranks.values()) {
  const track = (label, canvas) => element("div", { className: "track" }, label, canvas);
  rank.canvas = element("canvas");
  rank.button = element("button", {}, rank.label);
  for (const lane of rank.lanes) lane.canvas = element("canvas");
  const lanes = rank.lanes.map((lane) => track(element("span", {}, lane.label), lane.canvas));
  const partial = element("p", {}, `Only the events that this page leads to. For all: chakra report --ranks ${rank.rank}`);
  rank.inside = element("div", {}, ...(rank.whole ? [] : [partial]), ...lanes);
  rank.box = element("div", { className: "rank", id: `rank-${rank.rank}`, hidden: !rank.whole }, track(rank.button, rank.canvas), rank.inside);
  $("#tracks").append(rank.box);
}
