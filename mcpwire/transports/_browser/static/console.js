// The console: signs in, lists what the server has, and keeps those lists current.

import { connect } from "./client.js";
import { button, byId, element, parse, text } from "./dom.js";
import * as entries from "./entries.js";
import { showNumbers } from "./numbers.js";

const METHOD_NOT_FOUND = -32601;
const STATES = {
  connecting: "Connecting",
  open: "Connected",
  reconnecting: "Reconnecting",
  unauthorized: "Not signed in",
  closed: "Closed",
};
// `kind` is as the server names it when the list changes.
const LISTS = [
  { heading: "Tools", kind: "tools", method: "tools/list", key: "tools", open: entries.tool },
  { heading: "Resources", kind: "resources", method: "resources/list", key: "resources", open: entries.resource },
  {
    heading: "Resource templates",
    kind: "resources",
    method: "resources/templates/list",
    key: "resourceTemplates",
    open: entries.resource,
  },
  { heading: "Events", kind: "events", method: "events/list", key: "events", open: entries.event },
  { heading: "Prompts", kind: "prompts", method: "prompts/list", key: "prompts", open: entries.prompt },
];

const nameOf = (entry) => entry.uri ?? entry.uriTemplate ?? entry.name;

function row(mcp, entry, open, within) {
  const removed = new AbortController(), signal = AbortSignal.any([within, removed.signal]);
  const { readOnlyHint, destructiveHint, title } = entry.annotations ?? {};
  const description = [entry.title ?? title, entry.description].filter(Boolean).join("\n");
  const tag = readOnlyHint ? "read-only" : destructiveHint && "destructive";
  const summary = [text("code", nameOf(entry)), tag && text("span.tag", tag), text("span.about", description)];
  const node = element("details.entry", {}, element("summary", {}, summary));
  // Built when it is first opened, since a list may have thousands.
  node.addEventListener("toggle", () => node.append(open(mcp, entry, signal)), { once: true });
  return { node, removed };
}

function section(mcp, { heading, kind, method, key, open }, signal) {
  const list = element("div.card"), problem = element("p.problem", { role: "alert" }), total = text("small");
  const more = button("Show more", () => refresh(++pages));
  const title = element("h2", {}, `${heading} `, total);
  const node = element("section", { hidden: true, ariaLabel: heading }, title, problem, list, more);
  let rows = new Map(), pages = 1, isLoading = false, isStale = false;

  const show = (found, hasMore) => {
    // An entry that has not changed stays as it is, with its form and whatever runs in it.
    const next = new Map(found.map((entry) => [JSON.stringify(entry), entry]));
    for (const [id, entry] of next) next.set(id, rows.get(id) ?? row(mcp, entry, open, signal));
    total.textContent = `${next.size}${hasMore ? "+" : ""}`;
    for (const [id, { node, removed }] of rows) {
      if (!node.classList.toggle("outdated", !next.has(id))) continue;
      // One that has changed or gone must not take a call, or its result, with it.
      if (node.querySelector(".busy, .live, :scope[open] :is(.output, .problem):not(:empty)")) {
        next.set(id, rows.get(id));
        node.ontoggle = () => node.matches(".outdated") && refresh();
        continue;
      }
      removed.abort();
      node.remove();
    }
    let place = list.firstChild;
    for (const { node } of (rows = next).values()) {
      if (node === place) place = place.nextSibling;
      else list.insertBefore(node, place);
    }
    more.hidden = !hasMore;
    node.hidden = !rows.size && !hasMore;
    filter();
  };

  const load = async () => {
    let found = [], cursor;
    for (let page = 0; page < pages && (cursor || !page); page++) {
      const result = await mcp.request(method, { cursor }, { signal });
      found = found.concat(result[key]);
      cursor = result.nextCursor;
    }
    show(found, Boolean(cursor));
    problem.textContent = "";
  };

  const refresh = async () => {
    isStale = true;
    while (isStale && !isLoading && !signal.aborted) {
      [isStale, isLoading] = [false, true];
      await load().catch((error) => {
        if (error.code === METHOD_NOT_FOUND) return show([], false);
        problem.textContent = error.message;
        node.hidden = false;
      });
      isLoading = false;
    }
  };
  more.hidden = true;
  return { node, kind, refresh };
}

function filter() {
  const wanted = byId("filter").value.trim().toLowerCase();
  for (const node of document.querySelectorAll(".entry")) {
    node.hidden = !node.firstChild.textContent.toLowerCase().includes(wanted);
  }
}

function introduce({ _meta, instructions } = {}) {
  const { name, title, version, description } = _meta?.["io.modelcontextprotocol/serverInfo"] ?? {};
  byId("name").textContent = title ?? name ?? "MCP console";
  byId("version").textContent = version ?? "";
  byId("about").textContent = [description, instructions].filter(Boolean).join("\n");
  document.title = name ? `${title ?? name} · MCP console` : "MCP console";
}

let signedIn;

// Nothing that one caller was shown stays on the page for the next.
function clear() {
  signedIn?.abort();
  introduce();
  byId("main").hidden = true;
  for (const id of ["lists", "numbers"]) byId(id).replaceChildren();
}

let client;

function start(token) {
  client?.close();
  clear();
  const { signal } = (signedIn = new AbortController());
  const complain = (error) => signal.aborted || (byId("problem").textContent = error?.message ?? "");
  let connection;

  const showState = (state, error) => {
    connection?.abort();
    Object.assign(byId("state"), { textContent: STATES[state], className: `badge ${state}` });
    // Being asked to sign in is no problem. Having a token refused is one.
    complain(error?.status === 401 && !token && byId("main").hidden ? null : error);
    byId("account").hidden = state === "unauthorized";
    if (state === "unauthorized") {
      clear();
      askForToken();
    } else if (state === "open") {
      connection = new AbortController();
      const current = AbortSignal.any([signal, connection.signal]);
      byId("main").hidden = false;
      mcp.request("server/discover", {}, { signal: current }).then(introduce, (why) => current.aborted || complain(why));
      for (const { refresh } of sections) refresh();
      showNumbers(mcp, byId("numbers"), current);
    }
  };

  const mcp = (client = connect({ url: new URL("..", import.meta.url), token, parse, onState: showState }));
  const sections = LISTS.map((list) => section(mcp, list, signal));
  byId("lists").append(...sections.map(({ node }) => node));
  const changes = Object.fromEntries(LISTS.map(({ kind }) => [`${kind}ListChanged`, true]));
  const changed = (method) => {
    const isFirst = method.endsWith("/acknowledged");
    for (const { kind, refresh } of sections) if (isFirst || method === `notifications/${kind}/list_changed`) refresh();
  };
  mcp.listen(changes, changed, { signal, onError: complain });

  byId("sign-in").hidden = true;
  byId("account").textContent = token ? "Sign out" : "Use a token";
  byId("account").onclick = token ? () => start() : askForToken;
  showState("connecting");
}

function askForToken() {
  byId("sign-in").hidden = false;
  byId("token").focus();
}

byId("stuck").remove();
byId("filter").oninput = filter;
byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  const token = byId("token").value.trim().replace(/^Bearer\s+/i, "");
  event.target.reset();
  start(token);
};
start();
