"""Drives mcp 2.x, in either era."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import httpx2
from mcp import Client, types
from mcp.client.streamable_http import streamable_http_client
from pydantic import BaseModel

from driver import Json, OnProgress, Target, serve


@dataclass
class Session:
    client: Client
    protocol_version: str

    async def request(self, method: str, params: Json, on_progress: OnProgress | None) -> BaseModel:
        match method:
            case "tools/list":
                return await self.client.list_tools()
            case "tools/call":
                return await self.client.call_tool(**params, progress_callback=on_progress)
            case "resources/list":
                return await self.client.list_resources()
            case "resources/templates/list":
                return await self.client.list_resource_templates()
            case "resources/read":
                return await self.client.read_resource(**params)
            case "prompts/list":
                return await self.client.list_prompts()
            case "prompts/get":
                return await self.client.get_prompt(**params)
            case "completion/complete":
                ref = types.CompleteRequestParams.model_validate(params).ref
                return await self.client.complete(ref, params["argument"])
        raise ValueError(f"no such step: {method}")


@asynccontextmanager
async def connect(target: Target) -> AsyncIterator[Session]:
    mode = "auto" if target.era == "modern" else "legacy"
    async with (
        httpx2.AsyncClient(headers=target.headers, timeout=None, trust_env=False) as http,
        Client(streamable_http_client(target.url, http_client=http), mode=mode) as client,
    ):
        yield Session(client, client.protocol_version)


if __name__ == "__main__":
    asyncio.run(serve(connect))
