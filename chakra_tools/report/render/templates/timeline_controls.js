// The pointer, the keys, the search and the address.
const viewer = $("#viewer");
const NARROWEST = 1; // microseconds
let addressTimer;

function changed() {
  draw();
  clearTimeout(addressTimer);
  addressTimer = setTimeout(writeAddress, 100); // browsers limit how often it may change
}

function writeAddress() {
  const parts = { run: runs.indexOf(state.run), view: viewer.dataset.view, open: [...state.open].join(), step: state.step };
  Object.assign(parts, { event: state.selected === null ? "" : addressOf(state.selected), leg: state.leg === null ? "" : state.leg + 1 });
  const given = Object.entries(parts).filter(([name, value]) => value !== "" || name === "open");
  history.replaceState(null, "", "#" + given.map((part) => part.join("=")).join("&"));
}

// A link into the timeline first notes where the reader was, so that Back returns there.
const focusables = () => $$("a, canvas.heat").filter((one) => !one.closest("#details"));

function rememberPlace(origin = document.activeElement) {
  clearTimeout(addressTimer);
  history.replaceState(viewer.contains(origin) ? null : { scrollY, focus: focusables().indexOf(origin) }, "");
}

function returnToPlace() {
  const { scrollY: top, focus } = history.state;
  focusables()[focus]?.focus({ preventScroll: true });
  scrollTo({ top });
}

function setView(from, to) {
  const [first, last] = state.run.whole;
  const margin = (last - first) * 0.01;
  const width = Math.min(last - first + 2 * margin, Math.max(NARROWEST, to - from));
  const start = Math.max(first - margin, Math.min((from + to - width) / 2, last + margin - width));
  state.view = [start, start + width];
}

const viewWidth = () => state.view[1] - state.view[0];
const fit = (from, to, margin = 1) => setView(from - Math.max(5, (to - from) * margin), to + Math.max(5, (to - from) * margin));
const pan = (share) => setView(...state.view.map((time) => time + share * viewWidth()));

function zoom(factor, share = 0.5) {
  const pivot = state.view[0] + share * viewWidth();
  setView(...state.view.map((time) => pivot + (time - pivot) * Math.max(factor, NARROWEST / viewWidth())));
}

function select(event, leg = null) {
  Object.assign(state, { selected: event, leg, twins: event === null ? [] : twinsOf(event) });
  if (event !== null) state.open.add(laneOf[event].rank);
  showDetails();
  drawSteps();
}

function scrollToLane(canvas) {
  draw();
  const room = [$("#controls").offsetHeight + 30, $("#details").offsetHeight + 20];
  canvas.style.scrollMargin = `${room[0]}px 0 ${room[1]}px`;
  canvas.scrollIntoView({ block: "nearest" });
}

// A browser does not scroll to what has the focus if only a sticky panel covers it.
$("#tracks").addEventListener("focusin", ({ target }) => target.matches(":focus-visible") && scrollToLane(target));

function fitSelection() {
  const events = litEvents();
  if (events.length) fit(Math.min(...events.map((one) => state.run.start[one])), Math.max(...events.map((one) => state.run.end[one])));
}

function goTo(event) {
  if (!isInChosenStep(event)) chooseStep("");
  select(event);
  fitSelection();
  scrollToLane(laneOf[event].canvas);
}

function goToLeg(place) {
  const leg = state.run.legs[place];
  if (!leg) return;
  select(leg.event, place);
  fit(leg.from, leg.to, 0.5);
  scrollToLane(laneOf[leg.event].canvas);
}

function walk(by) {
  const { legs } = state.run;
  const inView = by > 0 ? legs.findIndex((leg) => leg.to > state.view[0]) : legs.findLastIndex((leg) => leg.from < state.view[1]);
  goToLeg(state.leg === null ? inView : state.leg + by);
}

function chooseStep(number) {
  const place = data.steps.indexOf(number === "" ? NaN : Number(number));
  $("#step").value = state.step = place < 0 || data.shownStep !== null ? "" : number;
  fit(...(state.step === "" ? state.run.whole : spanOfStep(place)), 0.01);
  search();
}

function chooseRun(place) {
  state.run = runs[place] ?? runs[0];
  $("#run").selectedIndex = runs.indexOf(state.run);
  listLegs();
  select(state.selected);
  chooseStep(state.step);
  fitSelection();
}

// Left and right go along a row; up and down go to the nearest event of the next row.
function moveSelection(along, down) {
  const rows = [...ranks.values()].filter((rank) => state.open.has(rank.rank)).flatMap((rank) => rank.lanes.flatMap(rowsOf));
  const { selected, run } = state;
  const depth = rows.findIndex((row) => row.includes(selected));
  const time = depth < 0 ? state.view[0] : (Math.max(run.start[selected], state.view[0]) + Math.min(run.end[selected], state.view[1])) / 2;
  const row = rows[depth < 0 ? 0 : depth + down];
  const event = row && (depth < 0 || down ? nearestIn(row, time).event : row[row.indexOf(selected) + along]);
  if (event === undefined) return;
  select(event);
  if (run.end[event] < state.view[0] || run.start[event] > state.view[1]) pan((run.start[event] - state.view[0]) / viewWidth() - 0.5);
  scrollToLane(laneOf[event].canvas);
}

// So that "all-reduce" finds all_reduce and AllReduce.
const plainly = (text) => text.toLowerCase().replace(/[-_\s]/g, "");

function isInChosenStep(event) {
  return state.step === "" || data.steps[data.stepOf[event]] === Number(state.step);
}

function search() {
  const sought = plainly($("#search").value);
  const fits = data.texts.map((text) => plainly(text).includes(sought));
  const matches = (event) => fits[data.name[event]] || (calls.has(event) && plainly(calls.get(event).kind).includes(sought));
  const events = sought ? [...ids.keys()].filter((event) => matches(event) && isInChosenStep(event)) : [];
  state.matches = events.sort((a, b) => state.run.start[a] - state.run.start[b]);
  $("#found").value = sought ? `${events.length.toLocaleString("en")} found${events.length ? "; Enter goes to each" : ""}` : "";
}

function nextMatch(by) {
  const { matches, selected } = state;
  if (!matches.length) return;
  const current = matches.indexOf(selected);
  const place = (Math.max(current, by > 0 ? -1 : 0) + by + matches.length) % matches.length;
  goTo(matches[place]);
  $("#found").value = `${(place + 1).toLocaleString("en")} of ${matches.length.toLocaleString("en")}`;
}

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  if (!["view", "event", "leg", "rank", "step"].some((name) => given.has(name))) return;
  if (given.has("run")) chooseRun(Number(given.get("run")));
  viewer.scrollIntoView();
  viewer.focus({ preventScroll: true });
  const [event, rank] = [eventAt(given.get("event") ?? ""), ranks.get(parseInt(given.get("rank")))];
  if (given.has("step") || rank) {
    select(null);
    chooseStep(given.get("step") ?? "");
  }
  if (given.has("leg")) goToLeg(given.get("leg") - 1);
  else if (event !== null) goTo(event);
  else select(null);
  if (rank) {
    state.open.add(rank.rank);
    scrollToLane(rank.box);
  }
  const view = (given.get("view") ?? "").split(",").map(parseFloat);
  if (view[0] < view[1]) setView(...view);
  if (given.has("open")) state.open = new Set(given.get("open").split(",").map(parseFloat).filter((one) => ranks.has(one)));
  changed();
}

const timeUnder = (pointer) => state.view[0] + (pointer.offsetX / pointer.target.clientWidth) * viewWidth();

function eventUnder(lane, pointer) {
  const row = rowsOf(lane)[Math.floor((pointer.offsetY - 1) / ROW)];
  const near = row && nearestIn(row, timeUnder(pointer));
  return near && near.distance < (3 * viewWidth()) / pointer.target.clientWidth ? near.event : null;
}

function stripText(rank, pointer) {
  const pause = state.run.pauses.find((one) => one.rank === rank.rank && one.from <= timeUnder(pointer) && timeUnder(pointer) <= one.to);
  if (pause) return `${rank.label}: ${pause.cause}, ${duration(pause.to - pause.from)}`;
  const { times, kinds } = state.run.strips[rank.place];
  const next = firstWhere(times.length, (at) => times[at] > timeUnder(pointer));
  return next > 0 && next < times.length ? `${rank.label}: ${STRIP_NAMES[kinds[next - 1]]}, ${duration(times[next] - times[next - 1])}` : "";
}

function follow(canvas, describe, click) {
  let drag = null;
  canvas.onpointerdown = (pointer) => {
    drag = { x: pointer.clientX, moved: false };
    canvas.setPointerCapture(pointer.pointerId);
  };
  canvas.onpointermove = (pointer) => {
    showTooltip(pointer, drag ? "" : describe(pointer));
    if (!drag || (!drag.moved && Math.abs(pointer.clientX - drag.x) < 4)) return;
    pan((drag.x - pointer.clientX) / canvas.clientWidth);
    drag = { x: pointer.clientX, moved: true };
    changed();
  };
  canvas.onpointerup = (pointer) => {
    if (drag && !drag.moved) click(pointer);
    drag = null;
    changed();
  };
  canvas.onpointercancel = () => (drag = null);
  canvas.onpointerleave = (pointer) => showTooltip(pointer, "");
  canvas.onwheel = (wheel) => {
    const pixels = wheel.deltaMode ? 16 : 1;
    if (wheel.ctrlKey || wheel.metaKey) zoom(Math.exp(wheel.deltaY * pixels * 0.003), wheel.offsetX / canvas.clientWidth);
    else if (wheel.shiftKey || Math.abs(wheel.deltaX) > Math.abs(wheel.deltaY)) pan(((wheel.deltaX || wheel.deltaY) * pixels) / canvas.clientWidth);
    else return;
    wheel.preventDefault();
    changed();
  };
}

const acting = (action) => (event) => {
  action(event);
  changed();
};

for (const rank of ranks.values()) {
  const fold = () => state.open.delete(rank.rank) || state.open.add(rank.rank);
  rank.button.onclick = acting(fold);
  follow(rank.canvas, (pointer) => stripText(rank, pointer), fold);
  for (const lane of rank.lanes) {
    const describe = (pointer) => {
      const event = eventUnder(lane, pointer);
      return event === null ? "" : `${labelOf(event).slice(0, 160)}\n${duration(state.run.end[event] - state.run.start[event])}`;
    };
    follow(lane.canvas, describe, (pointer) => select(eventUnder(lane, pointer)));
  }
}

const KEYS = {
  a: () => pan(-0.2),
  d: () => pan(0.2),
  w: () => zoom(0.5),
  s: () => zoom(2),
  "+": () => zoom(0.5),
  "-": () => zoom(2),
  0: () => chooseStep(""),
  f: fitSelection,
  "[": () => walk(-1),
  "]": () => walk(1),
  "/": () => $("#search").focus(),
  arrowleft: () => moveSelection(-1, 0),
  arrowright: () => moveSelection(1, 0),
  arrowup: () => moveSelection(0, -1),
  arrowdown: () => moveSelection(0, 1),
  escape: () => select(null),
};
viewer.onkeydown = (press) => {
  const action = KEYS[press.key.toLowerCase()];
  if (!action || press.target.matches("input, select") || press.metaKey || press.ctrlKey !== press.altKey) return;
  press.preventDefault();
  acting(action)();
};

$("#run").append(...runs.map((run) => new Option(run.label)));
$("#step").append(new Option(data.shownStep === null ? "all steps" : `step ${data.steps[data.shownStep]}`, ""));
if (data.shownStep === null) $("#step").append(...data.steps.map((number) => new Option(`step ${number}`, number)));
$("#run").onchange = acting(() => chooseRun($("#run").selectedIndex));
$("#step").onchange = acting(() => chooseStep($("#step").value));
$("#zoom-in").onclick = acting(KEYS["+"]);
$("#zoom-out").onclick = acting(KEYS["-"]);
$("#leg-back").onclick = acting(KEYS["["]);
$("#leg-on").onclick = acting(KEYS["]"]);
$("#search").oninput = acting(search);
$("#search").onkeydown = (press) => void (press.key === "Enter" && acting(() => nextMatch(press.shiftKey ? -1 : 1))());

function drawAll() {
  colours.clear();
  draw();
  drawSteps();
  heatMaps.forEach(drawHeat);
}
addEventListener("theme", drawAll);
addEventListener("resize", drawAll);
addEventListener("hashchange", () => {
  clearTimeout(addressTimer);
  if (history.state) returnToPlace();
  else readAddress();
});
addEventListener("click", ({ target }) => {
  const link = target.closest('a[href^="#"]');
  if (link) rememberPlace(link);
});
state.open.add(ranks.get(data.slowest)?.whole ? data.slowest : data.ranks.find((rank) => rank.whole).rank);
chooseRun(0);
drawAll();
readAddress();
