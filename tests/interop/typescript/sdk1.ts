// Drives @modelcontextprotocol/sdk 1.x, which knows only the legacy era.

import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

import { CLIENT_INFO, headers, serve } from "./driver.js";

await serve(async (target) => {
  const transport = new StreamableHTTPClientTransport(new URL(target.url), {
    requestInit: { headers: headers(target) },
  });
  const client = new Client(CLIENT_INFO);
  await client.connect(transport);

  return {
    client: {
      listTools: () => client.listTools(),
      callTool: (params, options) => client.callTool(params, undefined, options),
      listResources: () => client.listResources(),
      listResourceTemplates: () => client.listResourceTemplates(),
      readResource: (params) => client.readResource(params),
      listPrompts: () => client.listPrompts(),
      getPrompt: (params) => client.getPrompt(params),
      complete: (params) => client.complete(params),
    },
    protocolVersion: transport.protocolVersion,
    async close() {
      await transport.terminateSession();
      await client.close();
    },
  };
});
