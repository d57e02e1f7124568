// The timeline's data, unpacked, and what is in view. An event is an index into the lists; times are microseconds.
const data = JSON.parse($("#data").textContent);

function sums(differences, scale = 1) {
  let total = 0;
  return differences.map((difference) => (total += difference) * scale);
}

const ids = sums(data.id);
data.stepOf = sums(data.stepOf);
const laneOf = sums(data.lane).map((place) => data.lanes[place]);
const ranks = new Map(data.ranks.map((rank, place) => [rank.rank, { ...rank, place, lanes: [] }]));
const LANE_ORDER = ["thread", "stream", "worker"];
for (const lane of data.lanes) {
  Object.assign(lane, { label: lane.number === "-1" ? "no kernel" : `${lane.kind} ${lane.number}`, events: [] });
  ranks.get(lane.rank).lanes.push(lane);
}
for (const rank of ranks.values()) {
  rank.label = `rank ${rank.rank}` + (rank.stage === null ? "" : `, stage ${rank.stage}`);
  rank.lanes.sort((a, b) => LANE_ORDER.indexOf(a.kind) - LANE_ORDER.indexOf(b.kind) || a.number - b.number);
}
laneOf.forEach((lane, event) => lane.events.push(event));

const calls = new Map(
  data.calls.map(([event, kind, group, bytes, collective, isBatch], place) => [
    event,
    { place, kind: data.texts[kind], group: data.texts[group], bytes, collective, isBatch },
  ]),
);
const nameOf = (event) => data.texts[data.name[event]];
const labelOf = (event) => (calls.has(event) ? `${calls.get(event).kind}: ${nameOf(event)}` : nameOf(event));
const addressOf = (event) => `${laneOf[event].rank}.${ids[event]}`;

function eventAt(address) {
  const [rank, id] = address.split(".").map(Number);
  const event = ids.findIndex((own, place) => own === id && laneOf[place].rank === rank);
  return event < 0 ? null : event;
}

function twinsOf(event) {
  const collective = calls.get(event)?.collective ?? -1;
  return collective < 0 ? [] : data.calls.filter((call) => call[4] === collective && call[0] !== event).map((call) => call[0]);
}

const runs = data.runs.map((run) => {
  const start = sums(run.start, data.tickUs);
  const end = start.map((time, event) => time + run.length[event] * data.tickUs);
  const strips = run.strips.map(([times, kinds]) => ({ times: sums(times, data.tickUs), kinds }));
  const steps = run.steps.map((bounds) => sums(bounds, data.tickUs));
  const legs = run.legs.map(([event, count, from, to]) => ({ event, count, from: from * data.tickUs, to: to * data.tickUs }));
  const pauses = run.pauses.map(([rank, thread, from, to, cause]) => ({ rank, thread, from: from * data.tickUs, to: to * data.tickUs, cause }));
  const first = Math.min(...strips.map((strip) => strip.times[0]));
  const last = Math.max(first + 1, ...strips.map((strip) => strip.times.at(-1)));
  return { ...run, start, end, strips, steps, legs, pauses, whole: [first, last], rows: new Map() };
});

const state = { run: runs[0], view: runs[0].whole, selected: null, twins: [], leg: null, step: "", open: new Set(), matches: [] };

// Each event goes in the first row that is free, which puts a child below its parent.
function rowsOf(lane) {
  const { start, end, rows } = state.run;
  if (!rows.has(lane)) {
    const found = [];
    for (const event of lane.events.toSorted((a, b) => start[a] - start[b] || end[b] - end[a] || a - b)) {
      const free = found.find((row) => end[row.at(-1)] <= start[event] + data.tickUs / 2);
      if (free) free.push(event);
      else found.push([event]);
    }
    rows.set(lane, found);
  }
  return rows.get(lane);
}

function firstWhere(count, test) {
  let [low, high] = [0, count];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (test(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}

function nearestIn(row, time) {
  const { start, end } = state.run;
  const place = firstWhere(row.length, (at) => end[row[at]] >= time);
  const distance = (event) => Math.max(0, start[event] - time, time - end[event]);
  const [event] = row.slice(Math.max(0, place - 1), place + 1).sort((a, b) => distance(a) - distance(b));
  return { event, distance: distance(event) };
}

function spanOfStep(place) {
  const bounds = state.run.steps;
  return [Math.min(...bounds.map((own) => own[2 * place])), Math.max(...bounds.map((own) => own[2 * place + 1]))];
}

const inMs = (us, digits = 3) => (us / 1000).toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });
const duration = (us) => (us < 1000 ? `${+us.toFixed(1)} µs` : `${inMs(us)} ms`);

function byteSize(count) {
  const power = Math.min(4, Math.floor(Math.log10(count || 1) / 3));
  return power ? `${(count / 1000 ** power).toFixed(1)} ${" kMGT"[power]}B` : `${count} B`;
}
