// Lets @modelcontextprotocol/client 2.x find its own way into the URL in the first argument, and
// prints the result of calling the tool in the second.

import {
  Client,
  type OAuthClientProvider,
  type StoredOAuthClientInformation,
  type StoredOAuthTokens,
  StreamableHTTPClientTransport,
  UnauthorizedError,
} from "@modelcontextprotocol/client";

import { CLIENT_INFO } from "./driver.js";

const [url, name] = process.argv.slice(2) as [string, string];
const REDIRECT = "http://127.0.0.1/never-requested";

/** Follows redirects as a browser would, up to the one that leads back to the client. */
async function browse(start: URL): Promise<URLSearchParams> {
  const cookies = new Map<string, string>();
  let at = start;
  while (!at.href.startsWith(REDIRECT)) {
    const headers = { cookie: [...cookies.values()].join("; ") };
    const response = await fetch(at, { headers, redirect: "manual" });
    for (const [pair] of response.headers.getSetCookie().map((cookie) => cookie.split(";"))) {
      cookies.set(pair.split("=")[0], pair);
    }
    const location = response.headers.get("location");
    if (location === null) {
      throw new Error(`${at.pathname}: ${await response.text()}`);
    }
    at = new URL(location, at);
  }
  return at.searchParams;
}

let client: StoredOAuthClientInformation | undefined;
let tokens: StoredOAuthTokens | undefined;
let verifier = "";
let callback = new URLSearchParams();
const authProvider: OAuthClientProvider = {
  redirectUrl: REDIRECT,
  clientMetadata: {
    redirect_uris: [REDIRECT],
    token_endpoint_auth_method: "none",
    grant_types: ["authorization_code", "refresh_token"],
  },
  clientInformation: () => client,
  saveClientInformation: (saved) => void (client = saved),
  tokens: () => tokens,
  saveTokens: (saved) => void (tokens = saved),
  codeVerifier: () => verifier,
  saveCodeVerifier: (saved) => void (verifier = saved),
  redirectToAuthorization: async (start) => void (callback = await browse(start)),
};

const open = () => new StreamableHTTPClientTransport(new URL(url), { authProvider });
const first = open();
await new Client(CLIENT_INFO).connect(first).then(
  () => Promise.reject(new Error("the server asked for no token")),
  (error: unknown) => {
    if (!(error instanceof UnauthorizedError)) {
      throw error;
    }
    return first.finishAuth(callback);
  },
);
const session = new Client(CLIENT_INFO);
await session.connect(open());
console.log(JSON.stringify(await session.callTool({ name, arguments: {} })));
await session.close();
