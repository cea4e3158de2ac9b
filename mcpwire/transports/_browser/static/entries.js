// What opens under an entry of each list: its form, and what the server answers.

import { button, clock, element, parse, pretty, text } from "./dom.js";
import { fields } from "./forms.js";

const MOST_CHARACTERS = 100_000, MOST_EVENTS = 100;
// Pictures that cannot hold a script or a URL. Their bytes come in the result, so nothing is fetched.
const PICTURES = ["image/png", "image/jpeg", "image/gif", "image/webp"];
const VARIABLES = /\{([+#./;?&]?)([^{}]*)\}/g;

function clipped(value) {
  const cut = value.length - MOST_CHARACTERS;
  return cut > 0 ? `${value.slice(0, MOST_CHARACTERS)}\n… and ${cut} more characters` : value;
}

const code = (value) => element("pre", { textContent: clipped(value), tabIndex: 0 });

function prose(value) {
  try {
    return code(/^\s*[[{]/.test(value) ? pretty(parse(value)) : value);
  } catch {
    return code(value);
  }
}

function content(block) {
  if (block.resource) return element("div", {}, text("p.hint", block.resource.uri), content(block.resource));
  if (typeof block.text === "string") return prose(block.text);
  const bytes = block.data ?? block.blob;
  if (bytes === undefined) return code(pretty(block));
  if (PICTURES.includes(block.mimeType)) {
    return element("img", { alt: block.mimeType, src: `data:${block.mimeType};base64,${bytes}` });
  }
  return text("p.hint", `${block.mimeType ?? "Binary data"}, about ${Math.round(bytes.length * 0.75)} bytes`);
}

const folded = (label, value) => element("details.folded", {}, text("summary", label), code(pretty(value)));

// The parts that every entry has. One thing runs in it at a time, until `signal` ends them all.
class Panel {
  #running;
  #signal;
  #submit;
  #form;

  constructor(schema, signal) {
    this.#signal = signal;
    this.#form = fields(schema);
    this.stop = element("button.plain", { type: "button", hidden: true, onclick: () => this.end(this.whenStopped) });
    this.actions = element("div.row");
    this.status = element("span.status", { role: "status" });
    this.progress = element("progress", { hidden: true, ariaLabel: "Progress" });
    this.questions = element("div.questions");
    this.problem = element("p.problem", { role: "alert" });
    this.output = element("div.output");
    this.form = element("form", { onsubmit: (event) => event.preventDefault() }, this.#form.node);
    this.form.append(element("div.row", {}, this.actions, this.stop, this.status));
    this.node = element("div.panel", {}, this.form, this.progress, this.questions, this.problem, this.output);
  }

  #add(label, start) {
    const onclick = () => this.form.reportValidity() && start(this.#form.read());
    const kind = this.#submit ? "button.plain" : "button";
    const node = element(kind, { type: this.#submit ? "button" : "submit", onclick }, label);
    this.#submit ??= node;
    this.actions.append(node);
    return this;
  }

  #begin(status, stopLabel, whenStopped) {
    this.end(status);
    this.#running = new AbortController();
    Object.assign(this.stop, { hidden: false, textContent: stopLabel });
    this.whenStopped = whenStopped;
    this.problem.textContent = "";
    this.output.replaceChildren();
    return AbortSignal.any([this.#signal, this.#running.signal]);
  }

  end(status) {
    this.#running?.abort();
    if (document.activeElement === this.stop) this.#submit.focus();
    this.stop.hidden = this.progress.hidden = true;
    this.node.classList.remove("live", "busy");
    this.status.textContent = status;
  }

  // `work(values, options)` makes one request, and gives the nodes that show its result.
  request(label, work) {
    return this.#add(label, async (values) => {
      // A second click must not send a call again.
      if (this.node.classList.contains("busy")) return;
      const signal = this.#begin("Running", "Cancel", "Cancelled"), began = performance.now();
      this.node.classList.add("busy");
      const options = { signal, onProgress: this.#advance.bind(this), onQuestion: this.#ask.bind(this) };
      try {
        this.output.replaceChildren(...(await work(values, options)));
        this.end(`${this.problem.textContent ? "Failed" : "Done"} in ${Math.round(performance.now() - began)} ms`);
      } catch (error) {
        if (signal.aborted) return;
        const isUnknown = error.code === -31002 && error.mayHaveRun;
        this.problem.textContent = isUnknown ? `${error.message}. The request may have run.` : error.message;
        this.end("Failed");
      }
    });
  }

  // `start(values, options)` subscribes.
  subscription(label, start) {
    return this.#add(label, (values) => {
      const signal = this.#begin("Following", "Stop", "Stopped");
      this.node.classList.add("live");
      const onError = (error) => {
        this.problem.textContent = error.message;
        if (error.ended) this.end("Ended by the server");
      };
      start(values, { signal, onError });
    });
  }

  #advance({ progress, total, message }) {
    this.progress.hidden = false;
    if (total > 0) Object.assign(this.progress, { max: total, value: progress });
    else this.progress.removeAttribute("value");
    this.status.textContent = `${progress}${total > 0 ? ` of ${total}` : ""}${message ? ` · ${message}` : ""}`;
  }

  #ask({ message, mode, url, requestedSchema }, { signal }) {
    return new Promise((resolve) => {
      const form = fields(requestedSchema ?? {});
      const answer = (action, content) => {
        if (node.contains(document.activeElement)) this.#submit.focus();
        node.remove();
        resolve({ action, content });
      };
      const onsubmit = (event) => {
        event.preventDefault();
        answer("accept", mode === "url" ? undefined : form.read());
      };
      const buttons = [element("button", { type: "submit" }, "Accept"), button("Decline", () => answer("decline"))];
      const address = mode === "url" ? [text("p.hint", "Open this yourself, if you trust it:"), code(`${url}`)] : [];
      const parts = [text("p.asked", message), ...address, form.node, element("div.row", {}, buttons)];
      const node = element("form.question", { onsubmit, ariaLabel: "The server asks" }, parts);
      signal.addEventListener("abort", () => answer("cancel"));
      this.questions.append(node);
      node.querySelector("input, select, textarea, button").focus();
    });
  }
}

export function tool(mcp, { name, inputSchema }, signal) {
  const panel = new Panel(inputSchema, signal).request("Call", async (values, options) => {
    const { content: blocks = [], structuredContent: structured, isError } = await mcp.call(name, values, options);
    if (isError) panel.problem.textContent = blocks.map((block) => block.text ?? "").join("\n") || "The tool failed";
    const nodes = blocks.filter((block) => !isError || block.type !== "text").map(content);
    if (structured === undefined) return nodes;
    return [...nodes, nodes.length ? folded("Structured result", structured) : code(pretty(structured))];
  });
  return panel.node;
}

export function prompt(mcp, { name, arguments: wanted = [] }, signal) {
  const properties = Object.fromEntries(wanted.map(({ name, description }) => [name, { type: "string", description }]));
  const required = wanted.filter((each) => each.required).map((each) => each.name);
  return new Panel({ properties, required }, signal).request("Get", async (values, options) => {
    const { messages } = await mcp.request("prompts/get", { name, arguments: values }, options);
    return messages.flatMap((message) => [text("p.hint", message.role), content(message.content)]);
  }).node;
}

// The forms of RFC 6570 that have strings for values.
function expand(template, values) {
  return template.replace(VARIABLES, (_, operator, names) => {
    const isNamed = operator && ";?&".includes(operator);
    const parts = names.split(",").flatMap((written) => {
      const name = written.replace(/[*:].*/, "");
      if (!Object.hasOwn(values, name)) return [];
      const escaped = encodeURIComponent(values[name]);
      const spans = !isNamed && (operator === "+" || operator === "#" || written.endsWith("*"));
      return (isNamed ? `${name}=` : "") + (spans ? escaped.replace(/%(2F|3A|40)/g, decodeURIComponent) : escaped);
    });
    const separator = { "": ",", "+": ",", "#": ",", "?": "&" }[operator] ?? operator;
    return parts.length ? operator.replace("+", "") + parts.join(separator) : "";
  });
}

export function resource(mcp, { uri, uriTemplate = "" }, signal) {
  const variables = [...uriTemplate.matchAll(VARIABLES)].flatMap(([, operator, names]) =>
    names.split(",").map((name) => ({ name: name.replace(/[*:].*/, ""), isRequired: "+".includes(operator) })),
  );
  const properties = Object.fromEntries(variables.map(({ name }) => [name, { type: "string" }]));
  const required = variables.filter((each) => each.isRequired).map((each) => each.name);
  const uriFor = (values) => uri ?? expand(uriTemplate, values);
  const panel = new Panel({ properties, required }, signal);
  panel.request("Read", async (values, options) => (await mcp.read(uriFor(values), options)).map(content));
  panel.subscription("Follow", (values, options) => {
    const show = (contents) => {
      panel.problem.textContent = "";
      panel.output.replaceChildren(text("p.hint", `${uriFor(values)} at ${clock()}`), ...contents.map(content));
    };
    mcp.follow(uriFor(values), show, options);
  });
  return panel.node;
}

export function event(mcp, { name, inputSchema, payloadSchema }, signal) {
  const panel = new Panel(inputSchema, signal).subscription("Follow", (values, options) => {
    const log = element("ol.log", { reversed: true, tabIndex: 0, ariaLabel: "Events, newest first" });
    const add = (when, node) => {
      panel.problem.textContent = "";
      log.prepend(element("li", {}, text("time", clock(when)), node));
      if (log.childElementCount > MOST_EVENTS) log.lastChild.remove();
    };
    const show = ({ timestamp, data }) => add(new Date(timestamp), text("code", clipped(JSON.stringify(data))));
    const onGap = () => add(new Date(), text("span.gap", "Some events were missed here."));
    panel.output.append(log);
    mcp.events(name, values, show, { ...options, onGap });
  });
  if (payloadSchema) panel.node.append(folded("Payload schema", payloadSchema));
  return panel.node;
}
