// Runs the official conformance suite on Node 20 too. It imports fs.globSync, which came with
// Node 22, but calls it only in commands that the tests do not use.

import { type ResolveHook, register } from "node:module";
import { isMainThread } from "node:worker_threads";

const FS = `export * from "node:fs"; export { default } from "node:fs"; export let globSync;`;

export const resolve: ResolveHook = (specifier, context, next) => {
  const isSuite = context.parentURL?.endsWith("/conformance/dist/index.js");
  return isSuite && ["fs", "node:fs"].includes(specifier)
    ? { url: `data:text/javascript,${encodeURIComponent(FS)}`, shortCircuit: true }
    : next(specifier, context);
};

// Node loads this file again, on a thread of its own, to get the hook.
if (isMainThread) {
  register(import.meta.url);
  const suite = "@modelcontextprotocol/conformance/dist/index.js";
  await import(suite);
}
