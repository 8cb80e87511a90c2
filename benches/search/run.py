"""Measures weir's tool search over the catalogs of real servers. See docs/search-quality.md."""

import argparse
import json
import math
import os
import secrets
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NoReturn

Json = dict[str, Any]

HERE = Path(__file__).resolve().parent
INSTALLED = HERE.parents[1] / "target" / "tools" / "search"
HOST = "127.0.0.1"
REVISION = "2026-07-28"
MODES = ("list", "search", "code")
SEPARATOR = "__"
LIMIT = 5
SIZES = (5_000, 50_000)
ROUNDS = 10
WAIT_SECONDS = 300
STOP_SECONDS = 10


@dataclass(frozen=True)
class Query:
    text: str
    # Any one of these does the task.
    tools: frozenset[str]


class Client:
    """One kept-alive connection to weir, with a caller for each catalog mode."""

    def __init__(self, pid: int, port: int, tokens: dict[str, str]) -> None:
        self.pid = pid
        self.connection = HTTPConnection(HOST, port, timeout=WAIT_SECONDS)
        self.tokens = tokens
        # Of the last answer: the size of its body, and the time until its last byte.
        self.size = 0
        self.seconds = 0.0

    def request(self, mode: str, method: str, params: Json) -> Json:
        meta = {
            "io.modelcontextprotocol/protocolVersion": REVISION,
            "io.modelcontextprotocol/clientCapabilities": {},
        }
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params | {"_meta": meta}}
        headers = {
            "Authorization": f"Bearer {self.tokens[mode]}",
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
            "MCP-Protocol-Version": REVISION,
            "Mcp-Method": method,
        }
        if "name" in params:
            headers["Mcp-Name"] = params["name"]
        body = json.dumps(message).encode()

        start = time.perf_counter()
        self.connection.request("POST", "/mcp", body, headers)
        response = self.connection.getresponse()
        body = response.read()
        self.size, self.seconds = len(body), time.perf_counter() - start

        # A slow answer turns into a stream, for the sake of heartbeats.
        if response.headers.get_content_type() == "text/event-stream":
            body = body.rpartition(b"\ndata:")[2]
        result: Json | None = json.loads(body).get("result") if response.status == 200 else None
        if result is None or result.get("isError"):
            fail(f"{method} got {response.status}: {body[:500]!r}")
        return result

    def tools(self, mode: str) -> tuple[list[Json], int]:
        """Return what is listed, and the bytes of all its pages."""
        tools: list[Json] = []
        size, params = 0, Json()
        while True:
            page = self.request(mode, "tools/list", params)
            tools += page["tools"]
            size += self.size
            if "nextCursor" not in page:
                return tools, size
            params = {"cursor": page["nextCursor"]}

    def search(self, query: Query, mode: str = "search") -> Json:
        arguments = {"query": query.text, "limit": LIMIT}
        result = self.request(mode, "tools/call", {"name": "weir_search", "arguments": arguments})
        if missing := result.get("structuredContent", {}).get("unavailable"):
            fail(f"some upstreams were not searched: {missing}")
        return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weir", type=Path, required=True, help="the binary to measure")
    parser.add_argument("--misses", action="store_true", help="show those of the tuning half")
    parser.add_argument("--no-timing", action="store_true", help="skip the large catalogs")
    args = parser.parse_args()

    queries = read_queries()
    install()
    with weir(args.weir, (HERE / "servers.toml").read_text()) as client:
        catalogs = by_upstream(client.tools("list")[0])
        check_labels(queries, catalogs)
        report_catalogs(catalogs)
        report_recall(client, queries, args.misses)
        report_bytes(client, queries)
    if not args.no_timing:
        report_times(args.weir, catalogs, queries)


def read_queries() -> list[Query]:
    lines = (HERE / "queries.tsv").read_text().splitlines()
    rows = (line.split("\t") for line in lines if not line.startswith("#"))
    return [Query(text, frozenset(tools.split())) for text, tools in rows]


def install() -> None:
    lock, stamp = (HERE / "package-lock.json").read_bytes(), INSTALLED / ".installed"
    if stamp.exists() and stamp.read_bytes() == lock:
        return
    npm = shutil.which("npm") or fail("the servers need Node.js 20 or later, with npm")
    INSTALLED.mkdir(parents=True, exist_ok=True)
    for name in ("package.json", "package-lock.json"):
        shutil.copy(HERE / name, INSTALLED)
    command = [npm, "ci", "--ignore-scripts", "--no-audit", "--no-fund"]
    if subprocess.run(command, cwd=INSTALLED, stdout=sys.stderr, check=False).returncode:
        fail("npm could not install the servers")
    stamp.write_bytes(lock)


def by_upstream(tools: list[Json]) -> dict[str, list[Json]]:
    """Take the merged list apart again."""
    catalogs: dict[str, list[Json]] = {}
    for tool in tools:
        upstream, found, name = tool["name"].partition(SEPARATOR)
        if found:
            catalogs.setdefault(upstream, []).append(tool | {"name": name})
    return catalogs


def check_labels(queries: list[Query], catalogs: dict[str, list[Json]]) -> None:
    known = {name + SEPARATOR + tool["name"] for name, tools in catalogs.items() for tool in tools}
    if unknown := {tool for query in queries for tool in query.tools} - known:
        fail(f"queries.tsv names tools that no server lists: {', '.join(sorted(unknown))}")


def report_catalogs(catalogs: dict[str, list[Json]]) -> None:
    heading("Upstream", "Tools")
    for name, tools in catalogs.items():
        row(name, len(tools))
    row("all", sum(map(len, catalogs.values())))


def report_recall(client: Client, queries: list[Query], shows_misses: bool) -> None:
    heading("Half", "Queries", "Recall at 1", f"Recall at {LIMIT}")
    misses = []
    for half, part in {"tuning": queries[::2], "held out": queries[1::2]}.items():
        hits = Counter[int]()
        for query in part:
            found = [tool["name"] for tool in client.search(query)["structuredContent"]["tools"]]
            hits.update(rank for rank in (1, LIMIT) if query.tools.intersection(found[:rank]))
            if half == "tuning" and query.tools.isdisjoint(found):
                misses.append((query.text, " ".join(sorted(query.tools)), " ".join(found)))
        shares = (f"{hits[rank] / len(part):.2f} ({hits[rank]})" for rank in (1, LIMIT))
        row(half, len(part), *shares)
    if shows_misses:
        heading("Missed", "Wanted", "Found")
        for miss in misses:
            row(*miss)


def report_bytes(client: Client, queries: list[Query]) -> None:
    heading("Mode", "Tools listed", "Bytes of tools/list", "Median answer", "Its text")
    for mode in MODES:
        tools, listed = client.tools(mode)
        bodies, texts = [], []
        for query in queries if mode != "list" else []:
            texts.append(len(client.search(query, mode)["content"][0]["text"].encode()))
            bodies.append(client.size)
        medians = (statistics.median_low(sizes) if sizes else "" for sizes in (bodies, texts))
        row(mode, len(tools), listed, *medians)


def report_times(binary: Path, catalogs: dict[str, list[Json]], queries: list[Query]) -> None:
    heading("Tools", "Upstreams", "Median, ms", "p99, ms", "weir's CPU, ms", "Load average")
    for size in (sum(map(len, catalogs.values())), *SIZES):
        copies = multiply(catalogs, size)
        with mock(copies) as url:
            config = '[defaults]\nrequired = true\ntimeout.discover = "5m"\n' + "".join(
                f'[[upstream]]\nname = "{name}"\nurl = "{url}/{name}"\n' for name in copies
            )
            with weir(binary, config) as client:
                if (listed := sum(map(len, by_upstream(client.tools("list")[0]).values()))) != size:
                    fail(f"weir lists {listed} of {size} tools")
                client.search(queries[0])
                times, before = [], cpu_seconds(client.pid)
                for query in queries * ROUNDS:
                    client.search(query)
                    times.append(client.seconds * 1000)
                cpu = (cpu_seconds(client.pid) - before) * 1000 / len(times)
        p99 = sorted(times)[math.ceil(0.99 * len(times)) - 1]
        figures = (statistics.median(times), p99, cpu, os.getloadavg()[0])
        row(size, len(copies), *(f"{figure:.2f}" for figure in figures))


def cpu_seconds(pid: int) -> float:
    """Return a process's user and system time, or NaN where there is no /proc."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return math.nan
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def multiply(catalogs: dict[str, list[Json]], size: int) -> dict[str, list[Json]]:
    """Repeat the catalogs under numbered names, until they have `size` tools in all."""
    copies: dict[str, list[Json]] = {}
    for number, (name, tools) in enumerate(islice(cycle(catalogs.items()), size)):
        if size <= 0:
            break
        copies[f"{name}-{number}"] = tools[:size]
        size -= len(tools)
    return copies


@contextmanager
def mock(catalogs: dict[str, list[Json]]) -> Iterator[str]:
    """Serve each catalog at /NAME, and yield the URL before that."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            results: dict[str, Json] = {
                "server/discover": {"supportedVersions": [REVISION], "capabilities": {"tools": {}}},
                "tools/list": {"tools": catalogs[self.path[1:]]},
            }
            answer = {"jsonrpc": "2.0", "id": request.get("id")}
            if result := results.get(request["method"]):
                hints = {"resultType": "complete", "ttlMs": 3_600_000, "cacheScope": "public"}
                answer["result"] = result | hints
            else:
                answer["error"] = {"code": -32601, "message": "Method not found"}
            body = json.dumps(answer, separators=(",", ":")).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 1024

    with Server((HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{HOST}:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def weir(binary: Path, upstreams: str) -> Iterator[Client]:
    """Run weir in an empty directory, which is also its children's home."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    tokens = {mode: secrets.token_hex(16) for mode in MODES}
    text = f'[server]\nlisten = "{HOST}:{port}"\nthreads = 1\n[catalog]\nmode = "search"\n'
    for mode in MODES:
        text += f'[[caller]]\nname = "{mode}"\ntoken_env = "TOKEN_{mode}"\nmode = "{mode}"\n'

    with tempfile.TemporaryDirectory(prefix="weir-search-") as directory:
        config, log = Path(directory, "weir.toml"), Path(directory, "weir.log")
        config.write_text(text + upstreams)
        path = f"{INSTALLED / 'node_modules' / '.bin'}{os.pathsep}{os.environ['PATH']}"
        environment = {"PATH": path, "HOME": directory}
        environment |= {f"TOKEN_{mode}": token for mode, token in tokens.items()}
        command = [str(binary.resolve()), "serve", "-c", str(config), "--log-level", "warn"]
        try:
            with log.open("w") as errors:
                process = subprocess.Popen(command, env=environment, stderr=errors)
        except OSError as error:
            fail(f"cannot run {binary}: {error.strerror}")
        try:
            await_listener(process, port)
            client = Client(process.pid, port, tokens)
            with closing(client.connection):
                yield client
        except BaseException:
            print(log.read_text()[-4000:], file=sys.stderr)
            raise
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOP_SECONDS)
            process.kill()
            process.wait()


def await_listener(process: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + WAIT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection((HOST, port), timeout=1):
            return
        time.sleep(0.1)
    fail("weir did not start")


def heading(*titles: str) -> None:
    print()
    row(*titles)
    print("|-" * len(titles) + "|")


def row(*cells: str | int) -> None:
    texts = (f"{cell:,}" if isinstance(cell, int) else cell for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def fail(message: str) -> NoReturn:
    sys.exit(f"error: {message}")


if __name__ == "__main__":
    main()
