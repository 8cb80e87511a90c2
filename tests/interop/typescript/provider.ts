// An authorization server on oidc-provider, whose one person agrees to everything.
//
// It registers any client, and issues JWTs for any resource. Refresh tokens rotate, and using one
// twice revokes the grant. GET /grants counts the requests for tokens by their grant type.

import { type IncomingMessage, type ServerResponse, createServer } from "node:http";
import type { AddressInfo } from "node:net";

import Provider from "oidc-provider";

const server = createServer();
await new Promise<void>((listening) => server.listen(0, "127.0.0.1", listening));
const issuer = `http://127.0.0.1:${(server.address() as AddressInfo).port.toString()}`;

const SCOPE = "mcp";
const provider = new Provider(issuer, {
  clients: [
    {
      client_id: "service",
      client_secret: "secret-of-the-service",
      grant_types: ["client_credentials"],
      response_types: [],
      redirect_uris: [],
    },
  ],
  scopes: ["openid", "offline_access", SCOPE],
  features: {
    clientCredentials: { enabled: true },
    devInteractions: { enabled: false },
    registration: { enabled: true },
    resourceIndicators: {
      enabled: true,
      getResourceServerInfo: (_, audience) => ({
        scope: SCOPE,
        audience,
        accessTokenFormat: "jwt",
      }),
    },
  },
  rotateRefreshToken: true,
  // The token of a login is short-lived if the first argument says so, and a refreshed one is not.
  ttl: {
    AccessToken: (context) =>
      context.oidc.params?.grant_type === "refresh_token" ? 3600 : Number(process.argv[2]),
  },
  findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub }) }),
});

const grants: Record<string, number> = {};
provider.use(async (context, next) => {
  await next();
  const type = (context.oidc as { params?: { grant_type?: string } } | undefined)?.params
    ?.grant_type;
  if (type) {
    grants[type] = (grants[type] ?? 0) + 1;
  }
});

async function agree(request: IncomingMessage, response: ServerResponse): Promise<void> {
  const { params } = await provider.interactionDetails(request, response);
  const grant = new provider.Grant({ accountId: "ann", clientId: params.client_id as string });
  grant.addOIDCScope(params.scope as string);
  grant.addResourceScope(params.resource as string, SCOPE);
  const result = { login: { accountId: "ann" }, consent: { grantId: await grant.save() } };
  await provider.interactionFinished(request, response, result);
}

const serve = provider.callback();
server.on("request", (request, response) => {
  if (request.url === "/grants") {
    response.end(JSON.stringify(grants));
  } else {
    void (request.url?.startsWith("/interaction/") ? agree : serve)(request, response);
  }
});
console.error(`running on ${issuer}`);
