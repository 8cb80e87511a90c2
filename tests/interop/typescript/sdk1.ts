// Drives @modelcontextprotocol/sdk 1.x, which knows only the legacy era.

import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { SSEClientTransport } from "@modelcontextprotocol/sdk/client/sse.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import type { Transport } from "@modelcontextprotocol/sdk/shared/transport.js";
import {
  CreateMessageRequestSchema,
  ElicitRequestSchema,
  ListRootsRequestSchema,
} from "@modelcontextprotocol/sdk/types.js";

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
  const client = new Client(CLIENT_INFO, { capabilities: target.answers ? CAPABILITIES : {} });
  if (target.answers) {
    client.setRequestHandler(CreateMessageRequestSchema, ({ params }) => ANSWERS.sample(params));
    client.setRequestHandler(ElicitRequestSchema, ({ params }) => ANSWERS.elicit(params));
    client.setRequestHandler(ListRootsRequestSchema, ANSWERS.roots);
  }
  // The client tells its transport which revision was agreed, and nobody else.
  let protocolVersion: string | undefined;
  const setVersion = transport.setProtocolVersion?.bind(transport);
  transport.setProtocolVersion = (version) => {
    protocolVersion = version;
    setVersion?.(version);
  };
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
    protocolVersion,
    async close() {
      if (transport instanceof StreamableHTTPClientTransport) {
        await transport.terminateSession();
      }
      await client.close();
    },
  };
});
