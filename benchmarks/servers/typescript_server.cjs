// The official TypeScript SDK. Version 2 has no HTTP+SSE server, so that transport runs on 1.x.
// CommonJS, because only `require` looks in NODE_PATH.
const { randomUUID } = require("node:crypto");
const { z } = require("zod");

const [transport, port] = process.argv.slice(2);
const { McpServer, createMcpHandler } = require(
  transport === "sse" ? "@modelcontextprotocol/sdk/server/mcp.js" : "@modelcontextprotocol/server",
);

// These match __init__.py.
const TOOLS = Number(process.env.BENCH_TOOLS ?? 10);
const JSON_REPLIES = !process.env.BENCH_STREAM;
const JWKS_URL = process.env.BENCH_JWKS_URL;
const CLAIMS = { issuer: "https://issuer.invalid", audience: "https://bench.invalid/mcp" };
const STEPS = 3;
const DOCUMENT = "0123456789abcdef".repeat(64);

// Stateless HTTP builds a server for each request, so the schemas are made once, out here.
const tool = (description, shape) => ({ description, inputSchema: z.object(shape) });
const ECHO = tool("Return the text.", { text: z.string() });
const PUBLISH = tool("Announce a change.", { uri: z.string() });
const FILLER = tool("Take up a place in the list.", {
  query: z.string(),
  limit: z.number().int().default(10),
});
const ORDERS = process.env.BENCH_MODELS && orderTool();
const reply = (text) => ({ content: [{ type: "text", text }] });
let stateless;

// This matches orders.py.
function orderTool() {
  const address = z.object({ street: z.string(), city: z.string(), country: z.string().length(2) });
  const item = z.object({
    sku: z.string(),
    quantity: z.number().int().positive(),
    cents: z.number().int(),
    tags: z.array(z.string()).default([]),
  });
  const order = z.object({
    reference: z.string(),
    shipping: z.enum(["standard", "express"]),
    customer: z.object({ name: z.string(), address, note: z.string().nullable().default(null) }),
    items: z.array(item),
  });
  const outputSchema = z.object({ order, total_cents: z.number().int() });
  return { ...tool("Add an order up.", { order }), outputSchema };
}

async function placeOrder({ order }) {
  const total_cents = order.items.reduce((sum, item) => sum + item.quantity * item.cents, 0);
  const receipt = { order, total_cents };
  return { ...reply(JSON.stringify(receipt)), structuredContent: receipt };
}

async function steps({ text }, context) {
  const { progressToken } = (context.mcpReq ?? context)._meta;
  const notify = context.mcpReq?.notify ?? context.sendNotification;
  for (let progress = 1; progress <= STEPS; progress++) {
    const params = { progressToken, progress, total: STEPS };
    await notify({ method: "notifications/progress", params });
  }
  return reply(text);
}

function build() {
  const capabilities = { resources: { subscribe: true } };
  const server = new McpServer({ name: "bench", version: "1" }, { capabilities });
  server.registerTool("echo", ECHO, async ({ text }) => reply(text));
  server.registerTool("echo_sync", ECHO, ({ text }) => reply(text));
  server.registerTool("steps", ECHO, steps);
  server.registerTool("publish", PUBLISH, async ({ uri }) => {
    stateless.notify.resourceUpdated(uri);
    return reply(uri);
  });
  for (let index = 0; index < TOOLS - 4; index++) {
    server.registerTool(`filler_${index}`, FILLER, async (a) => reply(a.query.slice(0, a.limit)));
  }
  if (ORDERS) server.registerTool("place_order", ORDERS, placeOrder);
  server.registerResource("document", "bench://document", {}, async (uri) => ({
    contents: [{ uri: uri.href, text: DOCUMENT }],
  }));
  return server;
}

// The SDK leaves checking a token to the app.
function withTokens(handle) {
  const { createRemoteJWKSet, jwtVerify } = require("jose");
  const keys = createRemoteJWKSet(new URL(JWKS_URL));
  return async (request, response, body) => {
    const token = request.headers.authorization?.slice("Bearer ".length);
    try {
      const { payload } = await jwtVerify(token, keys, CLAIMS);
      request.auth = { token, clientId: payload.client_id, scopes: payload.scope.split(" ") };
    } catch {
      return response.writeHead(401).end();
    }
    return handle(request, response, body);
  };
}

// Handing the SDK a parsed body is its documented way to skip the web-stream adapter.
function serve(handle) {
  if (JWKS_URL) handle = withTokens(handle);
  const server = require("node:http").createServer((request, response) => {
    const chunks = [];
    request.on("data", (chunk) => chunks.push(chunk));
    request.on("end", () => {
      handle(request, response, chunks.length ? JSON.parse(Buffer.concat(chunks)) : undefined);
    });
  });
  server.listen({ port: Number(port), host: "127.0.0.1", backlog: 2048 });
}

const sessions = new Map();

if (transport === "stdio") {
  require("@modelcontextprotocol/server/stdio").serveStdio(build);
} else if (transport === "http") {
  stateless = createMcpHandler(build, { maxSubscriptions: 20000 });
  serve(require("@modelcontextprotocol/node").toNodeHandler(stateless));
} else if (transport === "http-session") {
  const { NodeStreamableHTTPServerTransport } = require("@modelcontextprotocol/node");
  serve(async (request, response, body) => {
    let session = sessions.get(request.headers["mcp-session-id"]);
    if (!session) {
      session = new NodeStreamableHTTPServerTransport({
        sessionIdGenerator: randomUUID,
        enableJsonResponse: JSON_REPLIES,
        onsessioninitialized: (id) => sessions.set(id, session),
        onsessionclosed: (id) => sessions.delete(id),
      });
      await build().connect(session);
    }
    await session.handleRequest(request, response, body);
  });
} else {
  const { SSEServerTransport } = require("@modelcontextprotocol/sdk/server/sse.js");
  serve(async (request, response, body) => {
    if (request.method === "POST") {
      await sessions.get(request.url.split("=")[1]).handlePostMessage(request, response, body);
      return;
    }
    const session = new SSEServerTransport("/mcp/messages", response);
    sessions.set(session.sessionId, session);
    response.on("close", () => sessions.delete(session.sessionId));
    await build().connect(session);
  });
}
