// Gives a script `call` and `console`, and starts it. The value of this file is that function.

/**
 * @typedef {{ content?: { text?: string }[], isError?: boolean, _meta?: Record<string, unknown> }} Result
 * @typedef {{ result?: Result, error?: { message: string, data?: unknown } }} Answer
 * @typedef {{ resolve: (result: Result) => void, reject: (error: Error) => void, error: Error }} Waiter
 */

(function start(
  /** @type {() => Promise<unknown>} */ main,
  /** @type {(name: string, json: string) => number} */ send,
  /** @type {(line: string) => void} */ print,
  /** @type {(isReturn: boolean, text: string, stack: string) => void} */ finish,
) {
  /** @type {Map<number, Waiter>} */
  const waiters = new Map();
  /** @param {unknown} value */
  const show = (value) =>
    typeof value === "object" && !(value instanceof Error) ? JSON.stringify(value) : String(value);
  /** @param {unknown[]} values */
  const log = (...values) => print(values.map(show).join(" ").toWellFormed());
  /**
   * @param {unknown} name
   * @param {unknown} [args]
   * @returns {Promise<Result>}
   */
  const call = (name, args) => {
    // Made now, so that it has the line of the call.
    const error = new Error();
    return new Promise((resolve, reject) => {
      waiters.set(send(String(name), JSON.stringify(args ?? {})), { resolve, reject, error });
    });
  };
  Object.assign(globalThis, {
    call,
    console: { log, info: log, warn: log, error: log, debug: log },
  });

  main()
    .then((value) => finish(true, JSON.stringify(value) ?? "null", ""))
    .catch((/** @type {unknown} */ error) =>
      finish(false, show(error).toWellFormed(), (error instanceof Error && error.stack) || ""),
    );

  /**
   * @param {number} id
   * @param {string} json
   */
  function settle(id, json) {
    const waiter = waiters.get(id);
    waiters.delete(id);
    /** @type {Answer} */
    const { result, error } = JSON.parse(json);
    if (result && !result.isError) {
      waiter?.resolve(result);
    } else {
      const message = error?.message ?? result?.content?.map((block) => block.text).join("\n");
      const data = error?.data ?? result?._meta?.["weir/error"];
      waiter?.reject(Object.assign(waiter.error, { message, data, result }));
    }
  }
  return settle;
});
