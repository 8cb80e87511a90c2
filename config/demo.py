"""Runs weir on demo.toml in front of two mock servers, and shows how to call it."""

import argparse
import json
import os
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlsplit

CONFIG = Path(__file__).with_name("demo.toml")
HOST = "127.0.0.1"
REVISION = "2026-07-28"
# The flags of the mock behind each upstream of the file.
MOCKS = {
    "modern": ["--era", "modern"],
    "legacy": ["--era", "legacy", "--stateful", "--reply", "sse"],
}
START_SECONDS = 30
STOP_SECONDS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binaries", type=Path, required=True, help="where cargo put weir")
    parser.add_argument("--port", type=int, help="serve here instead; 0 picks a free port")
    args = parser.parse_args()

    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as cleanup:
        serve(args.binaries, args.port, cleanup)


def serve(binaries: Path, port: int | None, cleanup: ExitStack) -> NoReturn:
    """Run the file as it is or, given a port, a copy in which the mocks have moved too."""
    text = CONFIG.read_text()
    written = tomllib.loads(text)

    for upstream in written["upstream"]:
        if flags := MOCKS.get(upstream["name"]):
            listen = f"{HOST}:{vacant(port_of(upstream['url'])) if port is None else 0}"
            url = cleanup.enter_context(mock(binaries, "--listen", listen, *flags))
            text = text.replace(upstream["url"], url)

    listen = written["server"]["listen"]
    if port is None:
        config, port = CONFIG, vacant(port_of(f"//{listen}"))
    else:
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="weir-demo-")))
        config, port = directory / CONFIG.name, vacant(port)
        config.write_text(text.replace(f'"{listen}"', f'"{HOST}:{port}"'))

    token = secrets.token_hex(16)
    environment = os.environ | {"WEIR_TOKEN_DEMO": token}
    weir = cleanup.enter_context(running(binaries / "weir", "serve", "-c", config, env=environment))
    await_listener(weir, port)
    print(instructions(f"http://{HOST}:{port}/mcp", token, config, weir.pid), flush=True)

    if status := weir.wait():
        fail(f"weir exited with status {status}")
    sys.exit()


def instructions(url: str, token: str, config: Path, pid: int) -> str:
    bearer = f"Bearer {token}"
    client = {"type": "http", "url": url, "headers": {"Authorization": bearer}}
    return f"""
weir is running.

URL:    {url}
Token:  {token}
Config: {config} (`kill -HUP {pid}` reloads it)

Call a tool from another terminal:

{curl(url, bearer, "modern__echo", {"message": "Hello through weir"})}

Or add weir to an MCP client:

{json.dumps({"mcpServers": {"weir": client}}, indent=2)}

Ctrl-C stops weir and the demo servers.
"""


def curl(url: str, bearer: str, tool: str, arguments: dict[str, str]) -> str:
    headers = {
        "Authorization": bearer,
        "Content-Type": "application/json",
        "Accept": "application/json, text/event-stream",
        "MCP-Protocol-Version": REVISION,
        "Mcp-Method": "tools/call",
        "Mcp-Name": tool,
    }
    meta = {
        "io.modelcontextprotocol/protocolVersion": REVISION,
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    params = {"name": tool, "arguments": arguments, "_meta": meta}
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    lines = [
        ["curl", "-sS", "-w", r"\n", url],
        *(["-H", f"{name}: {value}"] for name, value in headers.items()),
        ["-d", json.dumps(body, separators=(",", ":"))],
    ]
    return " \\\n  ".join(map(shlex.join, lines))


@contextmanager
def mock(binaries: Path, *flags: str) -> Iterator[str]:
    """Run a mock server, and yield its URL."""
    with running(binaries / "weir-loadtest", "mock", *flags, stdout=subprocess.PIPE) as process:
        greeting = process.stdout.readline() if process.stdout else ""
        if not greeting:
            fail("a demo server did not start")
        yield greeting.split()[-1]


@contextmanager
def running(
    program: Path, *args: str | Path, env: dict[str, str] | None = None, stdout: int | None = None
) -> Iterator[subprocess.Popen[str]]:
    try:
        process = subprocess.Popen([program, *args], env=env, stdout=stdout, text=True)
    except OSError as error:
        fail(f"cannot run {program}: {error.strerror}")
    try:
        yield process
    finally:
        process.terminate()
        # weir drains open calls, which nobody who pressed Ctrl-C wants to sit out.
        with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            process.wait(STOP_SECONDS)
        process.kill()
        process.wait()


def await_listener(weir: subprocess.Popen[str], port: int) -> None:
    deadline = time.monotonic() + START_SECONDS
    while weir.poll() is None and time.monotonic() < deadline:
        # Pausing first also lets the start-up log pass before the instructions.
        time.sleep(0.2)
        with suppress(OSError), socket.create_connection((HOST, port), timeout=1):
            return
    fail("weir did not start")


def vacant(port: int) -> int:
    """Return `port`, or a free one for 0. Exit if it is taken."""
    try:
        with socket.create_server((HOST, port)) as probe:
            return int(probe.getsockname()[1])
    except (OSError, OverflowError) as error:
        reason = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else error
        fail(f"cannot use port {port}: {reason}. Try `make run PORT=N`; 0 picks a free port.")


def port_of(url: str) -> int:
    return urlsplit(url).port or fail(f"{CONFIG}: {url} needs a port")


def fail(message: str) -> NoReturn:
    sys.exit(f"error: {message}")


if __name__ == "__main__":
    main()
