// Asks for the numbers of the process that holds this page's socket, and charts them.

import { element, text } from "./dom.js";

const INTERVAL_MS = 1000, SAMPLES = 120;
const WIDTH = 120, HEIGHT = 32;
const FORBIDDEN = -31003, METHOD_NOT_FOUND = -32601;

const sum = (counts) => Object.values(counts).reduce((total, count) => total + count, 0);
const count = (value) => value.toLocaleString();
const milliseconds = (value) => `${(value * 1000).toFixed(value < 0.01 ? 1 : 0)} ms`;

function bytes(value) {
  const power = Math.min(3, Math.floor(Math.log2(value || 1) / 10));
  return `${+(value / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

// A label, its key in the snapshot, how to write it, and a floor for the top of its chart.
const CHARTS = [
  ["Connections", "connections"],
  ["Sessions", "sessions"],
  ["Subscribers", "subscribers"],
  ["Subscriptions", "subscriptions"],
  ["Calls in flight", "calls_in_flight"],
  ["Tasks", "tasks"],
  ["Subscriber lag", "lag_seconds", milliseconds, 0.01],
  ["Queued", "queued_bytes", bytes, 1024],
  ["Drops", "drops"],
  ["Refusals", "refusals"],
  ["Webhook failures", "webhook_failures"],
];

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function chart([label, key, format = count, floor = 1]) {
  const samples = [], value = text("strong"), parts = text("p.hint");
  const line = shape("polyline", {}), area = shape("polygon", {});
  const frame = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img" };
  const picture = shape("svg", frame, area, line);
  const node = element("div.chart", {}, text("h3", label), value, parts, picture);
  const update = (stats) => {
    const given = stats[key] ?? 0, isSplit = typeof given === "object";
    if (samples.push(isSplit ? sum(given) : given) > SAMPLES) samples.shift();
    value.textContent = format(samples.at(-1));
    const named = Object.entries(isSplit ? given : {}).filter(([, each]) => each);
    parts.textContent = named.map(([name, each]) => `${count(each)} ${name}`).join(", ");
    const most = Math.max(...samples), top = 1.15 * Math.max(most, floor);
    const drawn = samples.length > 1 ? samples : [...samples, ...samples];
    const step = WIDTH / (drawn.length - 1);
    const points = drawn.map((each, at) => `${step * at},${(HEIGHT - 1) * (1 - each / top)}`).join(" ");
    line.setAttribute("points", points);
    area.setAttribute("points", `0,${HEIGHT} ${points} ${WIDTH},${HEIGHT}`);
    picture.ariaLabel = node.title = `At most ${format(most)} in the last ${samples.length} s`;
  };
  return { node, update };
}

export function showNumbers(mcp, place, signal) {
  const note = text("p.hint"), grid = element("div.charts");
  place.replaceChildren(text("h2", "Numbers"), note, grid);
  let charts, process;

  const show = (stats) => {
    // After a reconnection they may be another worker's, which the same line must not join.
    if (stats.process !== process) grid.replaceChildren(...(charts = CHARTS.map(chart)).map(({ node }) => node));
    process = stats.process;
    note.textContent = `Of process ${process} only.${stats.redis ? ` Redis is ${stats.redis}.` : ""}`;
    for (const { update } of charts) update(stats);
  };

  const ask = async () => {
    try {
      if (!signal.aborted) show(await mcp.request("mcpwire/stats", {}, { signal }));
    } catch (error) {
      if (signal.aborted) return;
      note.textContent = error.data?.requiredScopes ? `Not shown to this caller. ${error.message}` : error.message;
      if (error.code === FORBIDDEN || error.code === METHOD_NOT_FOUND) {
        process = undefined;
        return grid.replaceChildren();
      }
    }
    if (!signal.aborted) setTimeout(ask, INTERVAL_MS);
  };
  ask();
}
