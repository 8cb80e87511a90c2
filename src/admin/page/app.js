// The status page. Text from the API only ever becomes a text node.

/**
 * @typedef {{ total: number, errors: number, seconds: number }} Calls
 * @typedef {{ address: string, breaker: string, drained: boolean }} Endpoint
 * @typedef {{ name: string, display_name?: string, state: string, era?: string, last_error?: string,
 *   fix?: string, endpoints?: Endpoint[], calls?: Calls, budget?: { used: number },
 *   catalog?: { tools: { offered: number, exposed: number } }, skills?: { error?: string } }} Upstream
 * @typedef {{ id: string, state: string, caller: string, resource: string, arguments: string }} Approval
 * @typedef {{ upstream: string, tool: string, pinned?: string, current: string, sha256: string }} Change
 * @typedef {{ time: string, request_id: string, caller: string, upstream: string, item: string,
 *   kind: string, reason: string }} Failure
 * @typedef {{ name: string, description: string, decision?: string, reason?: string, detail?: string }} Tool
 * @typedef {string | Node} Content
 */

const PERIOD_MS = 1000;
const POINTS = 60;
/** @type {Map<string, { at: number, calls: Calls, points: number[][] }>} */
const history = new Map();
/** What each table was last drawn from. @type {Map<string, string>} */
const drawn = new Map();

/** @param {string} id */
const byId = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));

/**
 * @param {string} tag
 * @param {string} className
 * @param {Content[]} children
 */
function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

/**
 * @template T
 * @param {string} path
 * @param {object} [body] Makes it a POST.
 * @returns {Promise<T>}
 */
async function api(path, body) {
  const response = await fetch(`v1/${path}`, {
    method: body ? "POST" : "GET",
    headers: { authorization: `Bearer ${sessionStorage.getItem("token")}` },
    body: JSON.stringify(body),
  });
  const answer = await response.json();
  if (response.status === 401) sessionStorage.removeItem("token");
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

/**
 * Redraws only on a change, so that a button is not replaced under the pointer.
 * @template T
 * @param {string} id
 * @param {string[]} headings
 * @param {T[]} items
 * @param {(item: T) => Content[]} cells
 */
function table(id, headings, items, cells) {
  if (drawn.get(id) === JSON.stringify(items) && id !== "upstreams") return;
  drawn.set(id, JSON.stringify(items));
  /** @type {(tag: string, all: Content[]) => HTMLElement} */
  const row = (tag, all) => element("tr", "", ...all.map((cell) => element(tag, "", cell)));
  const rows = items.map((item) => row("td", cells(item)));
  byId(id).replaceChildren(row("th", rows.length ? headings : ["None"]), ...rows);
}

/**
 * @param {string} label
 * @param {string} path
 */
function button(label, path, body = {}) {
  const node = element("button", "", label);
  node.onclick = () =>
    api(path, body)
      .then(refresh)
      .then(showTools)
      .catch((error) => alert(error));
  return node;
}

/**
 * @param {number[]} values
 * @param {string} unit
 */
function chart(values, unit) {
  const [svg, line] = ["svg", "polyline"].map((tag) =>
    document.createElementNS("http://www.w3.org/2000/svg", tag),
  );
  const [top, last] = [Math.max(...values, 1e-9), values.at(-1) ?? 0];
  const points = values.map(
    (value, at) => `${(112 * at) / (values.length - 1 || 1)},${23 - (22 * value) / top}`,
  );
  line.setAttribute("points", points.join(" "));
  svg.append(line);
  return element("div", "", `${last.toFixed(last < 100 ? 1 : 0)}${unit}`, svg);
}

/** Shows what could pass unseen, such as a change of direction, as an escape. @param {string} json */
const verbatim = (json) =>
  element(
    "pre",
    "",
    json.replace(/[\p{Cf}\p{Co}]/gu, (letter) => `\\u{${letter.codePointAt(0)?.toString(16)}}`),
  );

/**
 * @param {Upstream} upstream
 * @param {number} budget
 */
function upstreamCells(upstream, budget) {
  const {
    name,
    state,
    endpoints = [],
    catalog,
    calls = { total: 0, errors: 0, seconds: 0 },
  } = upstream;
  const [at, last] = [performance.now() / 1000, history.get(name)];
  const points = last?.points.slice(1 - POINTS) ?? [];
  if (last) {
    const [count, span] = [Math.max(calls.total - last.calls.total, 0), at - last.at];
    const latency = count ? (1000 * (calls.seconds - last.calls.seconds)) / count : 0;
    const errors = Math.max(calls.errors - last.calls.errors, 0) / span;
    points.push([count / span, latency, errors, (100 * (upstream.budget?.used ?? 0)) / budget]);
  }
  history.set(name, { at, calls, points });
  const trouble = state === "down" ? upstream.last_error : upstream.skills?.error;
  return [
    element(
      "div",
      "",
      element("strong", "", upstream.display_name ?? name),
      element("div", "faint", upstream.era ?? ""),
    ),
    element(
      "div",
      "",
      element("strong", { up: "good", down: "bad" }[state] ?? "faint", state),
      element("div", "", trouble ?? ""),
      element("div", "faint", upstream.fix ? `Fix: ${upstream.fix}` : ""),
    ),
    element(
      "div",
      "",
      ...endpoints.map(({ address, breaker, drained }) =>
        element(
          "div",
          breaker === "closed" ? "" : "bad",
          `${address} ${drained ? "drained" : breaker}`,
        ),
      ),
    ),
    catalog ? `${catalog.tools.exposed} of ${catalog.tools.offered}` : "",
    ...["", " ms", "", " %"].map((unit, index) =>
      chart(
        points.map((point) => point[index]),
        unit,
      ),
    ),
  ];
}

async function refresh() {
  /** @type {[{ upstreams: Upstream[] }, { responses: { total: number, used: number } }, { failures: Failure[] }]} */
  const [{ upstreams }, { responses }, { failures }] = await Promise.all([
    api("upstreams"),
    api("budget"),
    api("failures"),
  ]);
  const [up, mib] = [upstreams.filter(({ state }) => state === "up").length, 2 ** 20];
  byId("summary").textContent =
    `${up} of ${upstreams.length} upstreams up · ${(responses.used / mib).toFixed(1)} of ${responses.total / mib} MiB of the budget held`;
  const headings = [
    "Name",
    "State",
    "Breakers",
    "Tools",
    "Calls/s",
    "Mean latency",
    "Errors/s",
    "Budget",
  ];
  table("upstreams", headings, upstreams, (upstream) => upstreamCells(upstream, responses.total));
  table(
    "failures",
    ["Time (UTC)", "Request", "Caller", "Item", "Kind", "Reason"],
    failures.slice(0, 15),
    (failure) => [
      failure.time.slice(11, 19),
      element("code", "", failure.request_id),
      failure.caller,
      `${failure.upstream}/${failure.item}`,
      element("span", "bad", failure.kind),
      failure.reason,
    ],
  );
  /** @type {[{ approvals: Approval[] }, { changes: Change[] }]} */
  const [{ approvals }, { changes }] = await Promise.all([api("approvals"), api("pins")]);
  const pending = approvals.filter(({ state }) => state === "pending");
  table("approvals", ["Caller", "Resource", "Arguments", ""], pending, (approval) => [
    approval.caller,
    approval.resource,
    verbatim(approval.arguments),
    element(
      "div",
      "",
      button("Approve", `approvals/${approval.id}/approve`),
      button("Deny", `approvals/${approval.id}/deny`),
    ),
  ]);
  table(
    "pins",
    ["Tool", "Pinned", "Now", ""],
    changes,
    ({ upstream, tool, pinned, current, sha256 }) => [
      `${upstream}/${tool}`,
      verbatim(pinned ?? "(new)"),
      verbatim(current),
      button("Accept", `pins/${upstream}/accept`, { tool, sha256 }),
    ],
  );
}

async function showTools() {
  const [q, caller] = [byId("search").value, byId("caller").value];
  try {
    /** @type {{ tools: Tool[], total: number }} */
    const { tools, total } = await api(
      `tools?${new URLSearchParams({ q, limit: "50", ...(caller && { caller }) })}`,
    );
    if (q !== byId("search").value) return;
    byId("found").textContent = `${tools.length} of ${total}`;
    table("tools", ["Name", "Use", "Description"], tools, (tool) => [
      element("code", "", tool.name),
      tool.decision ?? element("span", "bad", `left out (${tool.reason}): ${tool.detail}`),
      tool.description.slice(0, 240),
    ]);
  } catch (error) {
    byId("found").textContent = String(error);
  }
}

async function watch() {
  void showTools();
  while (sessionStorage.getItem("token")) {
    [byId("login").hidden, byId("status").hidden] = [true, false];
    byId("notice").textContent = await refresh().then(() => "", String);
    await new Promise((resolve) => setTimeout(resolve, PERIOD_MS));
  }
  [byId("login").hidden, byId("status").hidden] = [false, true];
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim());
  void watch();
};
byId("search").oninput = byId("caller").onchange = showTools;
if (sessionStorage.getItem("token")) void watch();
