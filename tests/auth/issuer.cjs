// A real authorization server on loopback: node-oidc-provider, whose one user consents at once.
const { generateKeyPairSync } = require("node:crypto");
const { createServer } = require("node:http");
const { Provider } = require("oidc-provider");

const port = Number(process.argv[2]);
const seconds = Number(process.env.TOKEN_SECONDS);
const key = generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey;
const machine = { grant_types: ["client_credentials"], response_types: [], redirect_uris: [] };

const provider = new Provider(`http://127.0.0.1:${port}`, {
  jwks: { keys: [key.export({ format: "jwk" })] },
  cookies: { keys: ["for tests"] },
  clients: [
    { ...machine, client_id: "robot", client_secret: "s3cret: +/%" },
    {
      ...machine,
      client_id: "signer",
      token_endpoint_auth_method: "private_key_jwt",
      jwks: { keys: [JSON.parse(process.env.SIGNER_KEY)] },
    },
    {
      client_id: "desk",
      client_secret: "desk-secret",
      application_type: "native",
      grant_types: ["authorization_code", "refresh_token"],
      redirect_uris: ["http://127.0.0.1/back"],
    },
  ],
  findAccount: (_, id) => ({ accountId: id, claims: () => ({ sub: id }) }),
  issueRefreshToken: (_, client) => client.grantTypeAllowed("refresh_token"),
  // A refresh token that is used twice then revokes its whole grant.
  rotateRefreshToken: true,
  expiresWithSession: () => false,
  ttl: { AccessToken: seconds, ClientCredentials: seconds },
  features: {
    devInteractions: { enabled: false },
    clientCredentials: { enabled: true },
    registration: { enabled: true },
    revocation: { enabled: true },
    resourceIndicators: {
      enabled: true,
      getResourceServerInfo: (_, audience) => ({
        audience,
        scope: "mcp orders:write admin",
        accessTokenFormat: "jwt",
      }),
    },
  },
  // The official SDK registers a client for the scopes that it is about to ask for.
  scopes: ["openid", "offline_access", "mcp", "orders:write", "admin"],
});

const seen = [];
provider.on("grant.success", (ctx) => seen.push(ctx.oidc.params.grant_type));
provider.on("grant.error", (_, error) => seen.push(error.error));
provider.on("grant.revoked", () => seen.push("revoked"));
provider.on("registration_create.success", () => seen.push("registered"));

async function consent(request, response) {
  const { params } = await provider.interactionDetails(request, response);
  if (request.headers["x-decline"]) {
    return provider.interactionFinished(request, response, { error: "access_denied" });
  }
  const grant = new provider.Grant({ accountId: "ada", clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  grant.addResourceScope(params.resource, params.scope);
  const result = { login: { accountId: "ada" }, consent: { grantId: await grant.save() } };
  return provider.interactionFinished(request, response, result);
}

const rest = provider.callback();
createServer((request, response) => {
  if (request.url === "/seen") response.end(JSON.stringify(seen));
  else if (request.url.startsWith("/interaction/")) consent(request, response);
  else rest(request, response);
}).listen(port, "127.0.0.1");
