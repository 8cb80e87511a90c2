"""A server on mcp 2.x that owns up to cancelled calls, as neither reference server does."""

import asyncio

from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("cancellable")
stopped: list[str] = []


@server.tool()
async def hang(label: str, ctx: Context) -> None:
    """Report progress once, then wait to be cancelled."""
    try:
        await ctx.report_progress(progress=1)
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        stopped.append(label)
        raise


@server.tool()
async def cancelled() -> list[str]:
    """List the labels of the calls that were cancelled."""
    return stopped


if __name__ == "__main__":
    server.run("streamable-http", host="127.0.0.1", port=0)
