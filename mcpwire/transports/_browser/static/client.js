// mcpwire's client for web pages. It speaks MCP 2026-07-28 on one WebSocket, and reconnects.
// docs/browsers.md describes it.

const REVISION = "2026-07-28";
const META = "io.modelcontextprotocol/";
// Ends the reason for closing a socket on which every request that ran has had its reply.
const NONE_CUT = "; unanswered requests did not run";
const LIMIT_EXCEEDED = -31001, UNAVAILABLE = -31002, FORBIDDEN = -31003;
const INTERNAL_ERROR = -32603, UNSUPPORTED_VERSION = -32022, EVENTS_FORBIDDEN = -32024, EVENTS_EXHAUSTED = -32025;
const TRANSIENT = [LIMIT_EXCEEDED, UNAVAILABLE, INTERNAL_ERROR, EVENTS_EXHAUSTED];
// The ways in which a server that has only sessions refuses a stateless request.
const NOT_UNDERSTOOD = [-32600, -32601, -32602, UNSUPPORTED_VERSION];
const TASK_CANCELLED = { code: -31004, message: "The task was cancelled" };
// In milliseconds.
const FIRST_DELAY = 250, LONGEST_DELAY = 10_000, STEADY = 10_000, PATIENCE = 30_000, QUIET = 15_000;
const REMEMBERED_IDS = 10_000;

class MCPError extends Error {
  name = "MCPError";
  constructor({ code, message, data, status, ran }) {
    super(message);
    Object.assign(this, { code, data, status, mayHaveRun: ran !== false });
  }
}

// The server did not answer, as opposed to answering with an error.
class Lost extends MCPError {
  constructor(message, ran) {
    super({ code: UNAVAILABLE, message, ran });
  }
}

const isTransient = (error) => TRANSIENT.includes(error.code) || needsToken(error);
const needsToken = (error) => ["token_expired", "revoked"].includes(error.data?.reason);
const anyOf = (...signals) => AbortSignal.any(signals.filter(Boolean));
// What is sent later, or again, must be what the page gave. Its numbers keep their digits.
const asWritten = (_, value, context) => (typeof value === "number" && JSON.rawJSON?.(context.source)) || value;
const snapshot = (value) => JSON.parse(JSON.stringify(value ?? {}), asWritten);

function meta(canAnswer) {
  const extensions = { [`${META}tasks`]: {}, [`${META}events`]: {} };
  const capabilities = { extensions, elicitation: canAnswer ? { form: {}, url: {} } : undefined };
  return { [`${META}protocolVersion`]: REVISION, [`${META}clientCapabilities`]: capabilities };
}

// A mistake in one of the page's callbacks is reported, and ends nothing else.
function tell(callback, ...values) {
  try {
    callback?.(...values);
  } catch (error) {
    reportError(error);
  }
}

// A promise that `signal` can reject. `start(resolve, reject)` may return what undoes it.
function abortable(signal, start) {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const settle = (how) => (value) => {
      signal?.removeEventListener("abort", abort);
      how(value);
    };
    const abort = () => {
      undo?.();
      reject(signal.reason);
    };
    signal?.addEventListener("abort", abort, { once: true });
    const undo = start(settle(resolve), settle(reject));
  });
}

const race = (work, signal) =>
  abortable(signal, (resolve, reject) => void Promise.resolve().then(work).then(resolve, reject));

const sleep = (milliseconds, signal) =>
  abortable(signal, (resolve) => {
    const timer = setTimeout(resolve, Math.min(milliseconds, 2 ** 31 - 1));
    return () => clearTimeout(timer);
  });

class Backoff {
  #delay = FIRST_DELAY;
  #steadyAt = Infinity;

  connected() {
    this.#steadyAt = Math.min(this.#steadyAt, performance.now() + STEADY);
  }

  wait(signal, error) {
    if (performance.now() > this.#steadyAt) this.#delay = FIRST_DELAY;
    this.#steadyAt = Infinity;
    // The spread keeps a restarted server from meeting all of its pages at once.
    const delay = this.#delay * (0.5 + Math.random() / 2);
    this.#delay = Math.min(2 * this.#delay, LONGEST_DELAY);
    return sleep(Math.max(delay, 1000 * error?.data?.retryAfter || 0), signal);
  }
}

// One socket. Once retired it takes no request, and closes when its calls have their replies.
class Link {
  #socket;
  #calls = new Map();
  #lastId = 0;
  #timer;
  #silences = 0;
  #onRetired;
  isRetired = false;
  retired = new Promise((resolve) => (this.#onRetired = resolve));

  constructor(url, token, parse, signal) {
    const encoded = btoa(token).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
    const protocols = token ? ["mcp", `mcp.bearer.${encoded}`] : ["mcp"];
    const socket = (this.#socket = new WebSocket(url.replace(/^http/, "ws"), protocols));
    const abort = () => this.#end("The client was closed");
    signal.addEventListener("abort", abort);
    this.opened = Promise.race([new Promise((resolve) => (socket.onopen = () => resolve(true))), this.retired]);
    socket.onmessage = ({ data }) => this.#hear(parse(data));
    socket.onclose = ({ reason }) => {
      signal.removeEventListener("abort", abort);
      this.#end(reason.replace(NONE_CUT, "") || "The connection was lost", !reason.endsWith(NONE_CUT));
    };
    this.#timer = setInterval(() => this.#checkPulse(), QUIET);
  }

  get #isOpen() {
    return this.#socket.readyState === WebSocket.OPEN;
  }

  // A page sees no WebSocket pings, so only an answer shows that a quiet socket still works.
  #checkPulse() {
    if (++this.#silences > 2) this.#end("The server does not answer");
    else if (this.#silences > 1) this.#write({ id: 0, method: "ping" });
  }

  #write(message) {
    if (this.#isOpen) this.#socket.send(JSON.stringify({ jsonrpc: "2.0", ...message }));
  }

  send(method, params, { signal, onNotice, canAnswer, lasting } = {}) {
    return abortable(signal, (resolve, reject) => {
      if (this.isRetired || !this.#isOpen) return reject(new Lost("The connection is closing", false));
      const id = ++this.#lastId, progressToken = onNotice && !lasting ? id : undefined;
      this.#write({ id, method, params: { ...params, _meta: { ...params._meta, ...meta(canAnswer), progressToken } } });
      this.#calls.set(id, { resolve, reject, onNotice, lasting });
      return () => this.#cancel(id);
    });
  }

  #take(id) {
    const call = this.#calls.get(id);
    this.#calls.delete(id);
    if (this.isRetired && !this.#calls.size) this.#socket.close();
    return call;
  }

  #cancel(requestId) {
    this.#write({ method: "notifications/cancelled", params: { requestId } });
    return this.#take(requestId);
  }

  #hear({ id, method, params = {}, result, error }) {
    this.#silences = 0;
    if (method === "notifications/mcpwire/token_expired") {
      this.retire(new Lost("The token has expired"));
    } else if (method === "notifications/cancelled") {
      this.#take(params.requestId)?.reject(new Lost("The server ended the request"));
    } else if (method) {
      // By id, not by URI: a collection's subscriber is told the URIs of its children.
      const call = this.#calls.get(params._meta?.[`${META}subscriptionId`] ?? params.progressToken);
      call?.onNotice?.(method, params);
    } else if (error) {
      const failure = new MCPError(error);
      this.#take(id)?.reject(failure);
      // This worker is going away, or needs a new token. Either takes a new socket.
      if (!failure.mayHaveRun && (error.code === UNAVAILABLE || needsToken(error))) this.retire(failure);
    } else {
      this.#take(id)?.resolve(result);
    }
  }

  retire(error) {
    this.isRetired = true;
    this.error ??= error;
    this.#onRetired(false);
    for (const [id, { lasting }] of this.#calls) if (lasting) this.#cancel(id).reject(new Lost(error.message));
    if (!this.#calls.size) this.#socket.close();
  }

  #end(reason, ran = true) {
    clearInterval(this.#timer);
    for (const { reject } of this.#calls.values()) reject(new Lost(reason, ran));
    this.#calls.clear();
    this.retire(new Lost(reason));
  }
}

// A browser does not say why a socket failed to open. The same request by HTTP does.
async function diagnose(url, token, signal) {
  const method = "server/discover", json = "application/json";
  const headers = { "Content-Type": json, Accept: json, "MCP-Protocol-Version": REVISION, "Mcp-Method": method };
  const response = await fetch(url, {
    method: "POST",
    headers: token ? { ...headers, Authorization: `Bearer ${token}` } : headers,
    body: JSON.stringify({ jsonrpc: "2.0", id: 1, method, params: { _meta: meta() } }),
    redirect: "manual",
    signal: anyOf(signal, AbortSignal.timeout(QUIET)),
  }).catch(() => null);
  if (!response) return new Lost("The server cannot be reached", false);
  if (response.ok) return new Lost("The server answers HTTP, but its WebSocket did not open", false);
  // An app may send a stranger to its sign-in page.
  const status = response.type === "opaqueredirect" ? 401 : response.status;
  const { error, detail } = (await response.json().catch(() => null)) ?? {};
  const message = [error?.message, detail, `The server answered HTTP ${status}`].find((it) => typeof it === "string");
  const code = status === 401 || status === 403 ? FORBIDDEN : UNAVAILABLE;
  return new MCPError({ code, message, data: error?.data, status, ran: false });
}

class Client {
  #options;
  #state = "connecting";
  #life = new AbortController();
  #link;
  #waiting = new Set();

  // The URL keeps its last slash, without which an app's Mount does not reach an endpoint at its root.
  constructor({ url = new URL(".", import.meta.url), token, onState, parse = JSON.parse } = {}) {
    const getToken = typeof token === "function" ? token : () => token;
    this.#options = { url: new URL(url, location.href).href.replace(/^ws/, "http"), getToken, onState, parse };
    this.#stayConnected().catch((error) => this.#finish("closed", error));
  }

  get state() {
    return this.#state;
  }

  close() {
    this.#finish("closed");
  }

  #finish(state, error) {
    if (this.#life.signal.aborted) return;
    this.#life.abort(error ?? new Lost("The client was closed", false));
    tell(this.#options.onState, (this.#state = state), error);
  }

  async #stayConnected() {
    const { signal } = this.#life, backoff = new Backoff();
    for (let denials = 0; ; ) {
      const error = await this.#connectOnce(signal, backoff);
      signal.throwIfAborted();
      denials = error.status && error.code === FORBIDDEN ? denials + 1 : 0;
      // The first may be of a token that has just expired, or of a server that has just come up.
      if (denials > 1) return this.#finish("unauthorized", error);
      if (denials) continue;
      tell(this.#options.onState, (this.#state = "reconnecting"), error);
      await backoff.wait(signal, error);
    }
  }

  // Returns why the connection ended or never began, and throws if no other could do better.
  async #connectOnce(signal, backoff) {
    const { url, getToken, parse } = this.#options;
    let token;
    try {
      token = (await race(getToken, anyOf(signal, AbortSignal.timeout(PATIENCE)))) ?? "";
    } catch (error) {
      return new Lost(`The page could not get a token: ${error?.message}`, false);
    }
    signal.throwIfAborted();
    if (/[^ -~]/.test(token)) throw new TypeError("A token must be printable ASCII, as in an HTTP header");
    const link = new Link(url, token, parse, signal);
    if (!(await link.opened)) return diagnose(url, token, signal);
    const refusal = await link.send("server/discover", {}).then(() => null, (error) => error);
    if (NOT_UNDERSTOOD.includes(refusal?.code)) {
      const message = `This client needs MCP revision ${REVISION}, which the server does not offer: ${refusal.message}`;
      throw new MCPError({ code: UNSUPPORTED_VERSION, message, data: refusal.data, ran: false });
    }
    if (!link.isRetired) {
      backoff.connected();
      this.#link = link;
      for (const resolve of this.#waiting) resolve(link);
      this.#waiting.clear();
      tell(this.#options.onState, (this.#state = "open"));
    }
    await link.retired;
    return link.error;
  }

  #connected(signal) {
    return abortable(signal, (resolve) => {
      if (this.#link && !this.#link.isRetired) return resolve(this.#link);
      this.#waiting.add(resolve);
      return () => this.#waiting.delete(resolve);
    });
  }

  // Sends it again only if it is certain that it did not run.
  async #send(method, params, options) {
    const backoff = new Backoff(), patience = AbortSignal.timeout(PATIENCE);
    const waiting = anyOf(options.signal, this.#life.signal, patience);
    let failure = new Lost("The server cannot be reached", false);
    try {
      for (;;) {
        const link = await this.#connected(waiting);
        try {
          return await link.send(method, params, options);
        } catch (error) {
          if (error?.mayHaveRun !== false || !isTransient(error)) throw error;
          await backoff.wait(waiting, (failure = error));
        }
      }
    } catch (error) {
      throw patience.aborted && error === patience.reason ? failure : error;
    }
  }

  async request(method, given, { signal, onProgress, onQuestion } = {}) {
    const onNotice = (_, { progress, total, message }) => tell(onProgress, { progress, total, message });
    const options = { signal, onNotice: onProgress && onNotice, canAnswer: Boolean(onQuestion) };
    const params = snapshot(given), asking = anyOf(signal, this.#life.signal);
    const ask = async ({ params }, signal = asking) =>
      snapshot((await race(() => onQuestion(params, { signal }), signal)) || { action: "cancel" });
    let result = await this.#send(method, params, options);
    try {
      while (result.resultType === "input_required") {
        const answers = [];
        for (const [key, each] of Object.entries(result.inputRequests ?? {})) answers.push([key, await ask(each)]);
        if (!answers.length) await sleep(FIRST_DELAY, asking);
        const round = { inputResponses: Object.fromEntries(answers), requestState: result.requestState };
        result = await this.#send(method, { ...params, ...round }, options);
      }
      return result.resultType === "task" ? await this.#outcome(result.taskId, options, ask) : result;
    } catch (error) {
      // Whatever became of a later request, the first has run.
      throw error instanceof MCPError ? new MCPError({ ...error, message: error.message }) : error;
    }
  }

  call(name, args = {}, options = {}) {
    return this.request("tools/call", { name, arguments: args }, options);
  }

  async read(uri, options = {}) {
    return (await this.request("resources/read", { uri }, options)).contents;
  }

  // Waits for a task, on whichever worker the socket reaches, and answers its questions.
  async #outcome(taskId, { signal, onNotice }, ask) {
    const over = new AbortController(), questions = new Map();
    const send = (method, params) => this.#send(method, { taskId, ...params }, { signal: over.signal });
    let task, progress, turn = Promise.resolve();
    const wait = (resolve, reject) => {
      const onError = (error) => isTransient(error) || reject(error);
      const put = (question) => {
        const entry = { withdrawn: new AbortController() }, asking = anyOf(over.signal, entry.withdrawn.signal);
        // In turn, since a person is the one to answer.
        turn = turn.then(async () => (entry.answer = await ask(question, asking)));
        turn = turn.then(() => void refresh(), (error) => asking.aborted || reject(error));
        return entry;
      };
      const refresh = latest(over.signal, onError, async () => {
        for (const [key, { answer }] of questions) {
          if (answer) await send("tasks/update", { inputResponses: { [key]: answer } });
        }
        task = await send("tasks/get");
        const now = task._meta?.["mcpwire/progress"] ?? {}, open = new Map(Object.entries(task.inputRequests ?? {}));
        if ("progress" in now && progress !== JSON.stringify(now)) onNotice?.("notifications/progress", now);
        progress = JSON.stringify(now);
        if (task.result) resolve(task.result);
        else if (task.error || task.status === "cancelled") reject(new MCPError(task.error ?? TASK_CANCELLED));
        for (const [key, { withdrawn }] of questions) if (!open.has(key) && questions.delete(key)) withdrawn.abort();
        for (const [key, question] of open) if (!questions.has(key)) questions.set(key, put(question));
      });
      // While a limit keeps the listen out, each refusal is a poll.
      const orPoll = (error) => (isTransient(error) ? refresh() : reject(error));
      this.listen({ taskIds: [taskId] }, refresh, { signal: over.signal, onError: orPoll });
    };
    try {
      return await abortable(anyOf(signal, this.#life.signal), wait);
    } catch (error) {
      // Nobody else has its id, so it would run on for nothing.
      if (!task?.error) this.#send("tasks/cancel", { taskId }, {}).catch(() => {});
      throw error;
    } finally {
      over.abort();
    }
  }

  // Runs `attempt(link, signal, confirm)` again whenever it ends, until it is refused. Returns what stops it.
  #persist({ signal, onError = reportError }, attempt) {
    const stop = new AbortController(), wanted = anyOf(signal, stop.signal);
    const running = anyOf(wanted, this.#life.signal), backoff = new Backoff();
    const run = async () => {
      for (;;) {
        const link = await this.#connected(running);
        const error = await attempt(link, running, () => backoff.connected()).catch((error) => error);
        running.throwIfAborted();
        if (error && !isTransient(error)) throw error;
        if (link.isRetired) continue;
        if (error && !(error instanceof Lost)) tell(onError, error);
        await backoff.wait(running, error);
      }
    };
    run().catch((why) => wanted.aborted || why instanceof Lost || tell(onError, Object.assign(why, { ended: true })));
    return () => stop.abort();
  }

  listen(filter, onNotice, options = {}) {
    const notifications = snapshot(filter);
    return this.#persist(options, async (link, signal, confirm) => {
      const hear = (method, params) => {
        if (method === "notifications/subscriptions/acknowledged") confirm();
        tell(onNotice, method, params);
      };
      await link.send("subscriptions/listen", { notifications }, { signal, onNotice: hear, lasting: true });
    });
  }

  follow(uri, onValue, { signal, onError = reportError } = {}) {
    const stop = new AbortController(), wanted = anyOf(signal, stop.signal);
    const running = anyOf(wanted, this.#life.signal);
    const refresh = latest(running, onError, async () => {
      const contents = await this.read(uri, { signal: running });
      if (!running.aborted) tell(onValue, contents);
    });
    const fail = (error) => {
      if (error.ended) stop.abort();
      tell(onError, error);
    };
    // The first read follows the acknowledgement, which leaves no gap for a change to fall into.
    this.listen({ resourceSubscriptions: [uri] }, refresh, { signal: wanted, onError: fail });
    return () => stop.abort();
  }

  events(name, args, onEvent, { cursor = null, onGap, ...options } = {}) {
    const seen = new Set(), given = snapshot(args), wanted = () => ({ name, arguments: given, cursor });
    const gap = () => (onGap ? tell(onGap) : console.warn(`Some events of ${name} were missed`));
    const deliver = ({ _meta, ...event }) => {
      if (seen.has(event.eventId)) return;
      if (seen.add(event.eventId).size > REMEMBERED_IDS) seen.delete(seen.values().next().value);
      tell(onEvent, event);
    };
    const stream = async (link, signal, confirm) => {
      let ending;
      const onNotice = (method, params) => {
        cursor = params.cursor ?? cursor;
        if (method === "notifications/events/active") confirm();
        if (params.truncated) gap();
        if (method === "notifications/events/event") deliver(params);
        if (method === "notifications/events/terminated") ending = new MCPError(params.error);
      };
      await link.send("events/stream", wanted(), { signal, onNotice, lasting: true });
      // It may be only the token that was refused. If it is the caller, the next attempt is refused too.
      if (ending && ending.code !== EVENTS_FORBIDDEN && ending.data?.reason !== "schema_changed") throw ending;
    };
    const poll = async (link, signal, confirm) => {
      for (;;) {
        const page = await link.send("events/poll", wanted(), { signal });
        confirm();
        if (page.truncated) gap();
        for (const event of page.events) {
          signal.throwIfAborted();
          // A poll has one cursor, which is safe to save only after its last event.
          deliver({ ...event, cursor: event === page.events.at(-1) ? page.cursor : cursor });
        }
        cursor = page.cursor;
        if (!page.hasMore) await sleep(page.nextPollMs ?? 1000, signal);
      }
    };
    const orPoll = (error, on) => (error.data?.feature === "deliveryMode" ? poll(...on) : Promise.reject(error));
    return this.#persist(options, (...on) => stream(...on).catch((error) => orPoll(error, on)));
  }
}

// Returns a function that asks for `work`. One run is in flight and one more is pending at most, so
// every reply is used, and the last run begins after the last request for one.
function latest(signal, onError, work) {
  let running = false, stale = false;
  return async () => {
    stale = true;
    if (running) return;
    running = true;
    for (let backoff = new Backoff(); stale && !signal.aborted; ) {
      stale = false;
      try {
        await work();
        backoff = new Backoff();
      } catch (error) {
        if (signal.aborted) break;
        if (!(error instanceof Lost)) tell(onError, error);
        stale ||= isTransient(error);
        if (stale) await backoff.wait(signal, error).catch(() => {});
      }
    }
    running = false;
  };
}

export const connect = (options) => new Client(options);
