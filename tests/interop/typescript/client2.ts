// Drives @modelcontextprotocol/client 2.x, in either era.

import {
  Client,
  SSEClientTransport,
  StreamableHTTPClientTransport,
  type Transport,
} from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

import { ANSWERS, CAPABILITIES, CLIENT_INFO, type Target, options, serve } from "./driver.js";

function open(target: Target): Transport {
  if (target.command) {
    const [command, ...args] = target.command;
    return new StdioClientTransport({ command, args });
  }
  const url = new URL(target.url);
  return url.pathname.startsWith("/sse")
    ? // eslint-disable-next-line @typescript-eslint/no-deprecated -- old clients are the point
      new SSEClientTransport(url, options(target))
    : new StreamableHTTPClientTransport(url, options(target));
}

await serve(async (target) => {
  const transport = open(target);
  const client = new Client(CLIENT_INFO, {
    versionNegotiation: { mode: target.era === "modern" ? "auto" : "legacy" },
    capabilities: target.answers ? CAPABILITIES : {},
  });
  if (target.answers) {
    client.setRequestHandler("sampling/createMessage", ({ params }) => ANSWERS.sample(params));
    client.setRequestHandler("elicitation/create", ({ params }) => ANSWERS.elicit(params));
    client.setRequestHandler("roots/list", ANSWERS.roots);
  }
  await client.connect(transport);

  return {
    client,
    protocolVersion: client.getNegotiatedProtocolVersion(),
    async close() {
      if (transport instanceof StreamableHTTPClientTransport) {
        await transport.terminateSession();
      }
      await client.close();
    },
  };
});
