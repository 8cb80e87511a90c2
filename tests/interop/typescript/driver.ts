// The loop that both TypeScript drivers share. ../README.md describes its input and output.

import { createInterface } from "node:readline";

export interface Target {
  url: string;
  /** A program to talk to, in place of the URL. */
  command: [string, ...string[]] | null;
  token: string | null;
  /** Whether to offer sampling, elicitation and roots. */
  answers: boolean;
  era: "legacy" | "modern";
}

export interface Session {
  client: Client;
  protocolVersion: string | undefined;
  close(): Promise<void>;
}

/** Answers steps until standard input ends. */
export async function serve(connect: (target: Target) => Promise<Session>): Promise<void> {
  let session: Session | undefined;

  async function perform(step: Step, options: RequestOptions): Promise<unknown> {
    if (step.method === "connect") {
      session = await connect(step.params);
      return { protocolVersion: session.protocolVersion };
    }
    if (!session) {
      throw new Error(`${step.method} before connect`);
    }
    if (step.method === "close") {
      await session.close();
      session = undefined;
      return {};
    }
    return request(session.client, step, options);
  }

  for await (const line of createInterface({ input: process.stdin })) {
    const step = JSON.parse(line) as Step;
    console.log(JSON.stringify(await observe(step, (options) => perform(step, options))));
  }
}

async function observe(
  step: Step,
  action: (options: RequestOptions) => Promise<unknown>,
): Promise<object> {
  const progress: unknown[] = [];
  const abort = new AbortController();
  const onprogress = (report: unknown): void => {
    progress.push(report);
    if (step.onProgress === "cancel") {
      abort.abort();
    }
  };

  try {
    const result = await action(step.onProgress ? { onprogress, signal: abort.signal } : {});
    return { progress, result };
  } catch (error) {
    if (abort.signal.aborted) {
      return { progress, cancelled: true };
    }
    const { code, message, data } = error as Error & { code?: unknown; data?: unknown };
    return { progress, error: { code, message, data } };
  }
}

function request(client: Client, step: Step, options: RequestOptions): Promise<unknown> {
  switch (step.method) {
    case "tools/list":
      return client.listTools();
    case "tools/call":
      return client.callTool(step.params, options);
    case "resources/list":
      return client.listResources();
    case "resources/templates/list":
      return client.listResourceTemplates();
    case "resources/read":
      return client.readResource(step.params);
    case "prompts/list":
      return client.listPrompts();
    case "prompts/get":
      return client.getPrompt(step.params);
    case "completion/complete":
      return client.complete(step.params);
    default:
      throw new Error(`no such step: ${step.method}`);
  }
}

/** What the clients of both major versions offer. */
interface Client {
  listTools(): Promise<unknown>;
  callTool(params: never, options: RequestOptions): Promise<unknown>;
  listResources(): Promise<unknown>;
  listResourceTemplates(): Promise<unknown>;
  readResource(params: never): Promise<unknown>;
  listPrompts(): Promise<unknown>;
  getPrompt(params: never): Promise<unknown>;
  complete(params: never): Promise<unknown>;
}

interface RequestOptions {
  onprogress?: (report: unknown) => void;
  signal?: AbortSignal;
}

interface Step {
  method: string;
  /** The test's business: handed to the SDK unread, whatever type it asks for. */
  params: never;
  onProgress?: "record" | "cancel";
}

export const CLIENT_INFO = { name: "weir-interop", version: "1" };

export function options({ token }: Target): { requestInit: RequestInit } {
  return { requestInit: { headers: token === null ? {} : { authorization: `Bearer ${token}` } } };
}

export const CAPABILITIES = { sampling: {}, elicitation: {}, roots: {} };

/** Each quotes its question, so that a tool's result shows both directions. */
export const ANSWERS = {
  sample: ({ maxTokens }: { maxTokens: number }) => ({
    role: "assistant" as const,
    model: "none",
    content: { type: "text" as const, text: `up to ${maxTokens.toString()} tokens` },
  }),
  elicit: ({ message }: { message: string }) => ({
    action: "accept" as const,
    content: { name: message, response: message, color: "blue" },
  }),
  roots: () => ({ roots: [{ uri: "file:///work", name: "work" }] }),
};
