// Drives @modelcontextprotocol/client 2.x, in either era.

import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";

import { CLIENT_INFO, headers, serve } from "./driver.js";

await serve(async (target) => {
  const transport = new StreamableHTTPClientTransport(new URL(target.url), {
    requestInit: { headers: headers(target) },
  });
  const client = new Client(CLIENT_INFO, {
    versionNegotiation: { mode: target.era === "modern" ? "auto" : "legacy" },
  });
  await client.connect(transport);

  return {
    client,
    protocolVersion: client.getNegotiatedProtocolVersion(),
    async close() {
      await transport.terminateSession();
      await client.close();
    },
  };
});
