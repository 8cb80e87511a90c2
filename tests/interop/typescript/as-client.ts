// The command for the conformance suite's client scenarios. weir is the client there: this script
// is the agent behind `weir stdio`, and curl is the browser. The arguments are weir and the URL.

import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import type { Readable } from "node:stream";
import { setTimeout } from "node:timers/promises";

import { Client } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

import { ANSWERS, CAPABILITIES, CLIENT_INFO } from "./driver.js";

interface Call {
  name: string;
  arguments: Record<string, unknown>;
}

interface Context {
  client_id?: string;
  client_secret?: string;
  toolCalls?: Call[];
}

const [weir, url] = process.argv.slice(2) as [string, string];
const scenario = process.env.MCP_CONFORMANCE_SCENARIO ?? "";
const context = JSON.parse(process.env.MCP_CONFORMANCE_CONTEXT ?? "{}") as Context;
const isModern = process.env.MCP_CONFORMANCE_PROTOCOL_VERSION === "2026-07-28";

function config(): string {
  // No weir listens on port 0, so this one serves by itself.
  const lines = ['server.listen = "127.0.0.1:0"', "[[upstream]]", 'name = "server"'];
  lines.push(`url = "${url}"`, "sampling = true");
  if (scenario.startsWith("auth/")) {
    lines.push("[upstream.oauth]");
  }
  if (context.client_id) {
    lines.push(`client_id = "${context.client_id}"`, 'client_secret_env = "CLIENT_SECRET"');
  }
  if (scenario === "auth/basic-cimd") {
    lines.push('client_metadata_url = "https://conformance-test.local/client-metadata.json"');
  }
  return lines.join("\n");
}

let [logins, deadline] = [0, Date.now() + 90_000];

/** Reads from weir's log whether a login can still come, as a busy machine makes them slow. */
function follow(line: string): void {
  console.error(line);
  if (line.includes("login failed")) {
    deadline = 0;
  } else if (line.includes("logged in") && ++logins === 3) {
    // weir is to stop at three. This gives it the time to fail at that.
    deadline = Date.now() + 4000;
  }
}

/** Tries again while weir waits for the browser. */
async function patiently<T>(request: () => Promise<T>): Promise<T> {
  for (;;) {
    try {
      return await request();
    } catch (error) {
      if (Date.now() > deadline || !/log ?in/.test(String(error))) {
        throw error;
      }
      await setTimeout(250);
    }
  }
}

async function exercise(client: Client): Promise<void> {
  const { tools } = await patiently(() => client.listTools());
  const plain = ({ name }: { name: string }): Call => ({ name, arguments: { a: 5, b: 3 } });
  for (const call of context.toolCalls ?? tools.map(plain)) {
    await patiently(() => client.callTool(call));
  }
  for (const { uri } of (await client.listResources()).resources) {
    await client.readResource({ uri });
  }
  for (const { name } of (await client.listPrompts()).prompts) {
    await client.getPrompt({ name });
  }
}

const directory = mkdtempSync(join(tmpdir(), "weir-conformance-"));
const [file, browser] = [join(directory, "weir.toml"), join(directory, "browser")];
writeFileSync(file, config());
writeFileSync(browser, '#!/bin/sh\nexec curl -sSL --noproxy "*" "$1"\n', { mode: 0o700 });

const client = new Client(CLIENT_INFO, {
  versionNegotiation: { mode: isModern ? { pin: "2026-07-28" } : "legacy" },
  capabilities: CAPABILITIES,
});
client.setRequestHandler("sampling/createMessage", ({ params }) => ANSWERS.sample(params));
client.setRequestHandler("roots/list", ANSWERS.roots);
client.setRequestHandler("elicitation/create", ({ params }) => {
  const fields = "requestedSchema" in params ? params.requestedSchema.properties : {};
  const defaults = Object.entries(fields).map(
    ([key, field]) => [key, field.default ?? true] as const,
  );
  return { action: "accept", content: Object.fromEntries(defaults) };
});
try {
  const env = { BROWSER: browser, CLIENT_SECRET: context.client_secret ?? "" };
  const args = ["stdio", "-c", file, "--upstream", "server"];
  const transport = new StdioClientTransport({ command: weir, args, env, stderr: "pipe" });
  createInterface(transport.stderr as Readable).on("line", follow);
  await client.connect(transport);
  await exercise(client);
} finally {
  await client.close();
  rmSync(directory, { recursive: true });
}
