"""Drives mcp 1.x, which knows only the legacy era."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import httpx
from mcp import ClientSession, types
from mcp.client.streamable_http import streamable_http_client
from pydantic import AnyUrl, BaseModel

from driver import Json, OnProgress, Target, serve


@dataclass
class Session:
    client: ClientSession
    protocol_version: str

    async def request(self, method: str, params: Json, on_progress: OnProgress | None) -> BaseModel:
        match method:
            case "tools/list":
                return await self.client.list_tools()
            case "tools/call":
                return await self._call_tool(params, on_progress)
            case "resources/list":
                return await self.client.list_resources()
            case "resources/templates/list":
                return await self.client.list_resource_templates()
            case "resources/read":
                return await self.client.read_resource(AnyUrl(params["uri"]))
            case "prompts/list":
                return await self.client.list_prompts()
            case "prompts/get":
                return await self.client.get_prompt(**params)
            case "completion/complete":
                ref = types.CompleteRequestParams.model_validate(params).ref
                return await self.client.complete(ref, params["argument"])
        raise ValueError(f"no such step: {method}")

    async def _call_tool(self, params: Json, on_progress: OnProgress | None) -> BaseModel:
        # This SDK leaves cancelling to its user, yet has no public way to learn a request's id.
        request_id = self.client._request_id
        try:
            return await self.client.call_tool(**params, progress_callback=on_progress)
        except asyncio.CancelledError:
            cancelled = types.CancelledNotification(
                params=types.CancelledNotificationParams(requestId=request_id)
            )
            await self.client.send_notification(types.ClientNotification(cancelled))
            raise


@asynccontextmanager
async def connect(target: Target) -> AsyncIterator[Session]:
    async with (
        httpx.AsyncClient(headers=target.headers, timeout=None, trust_env=False) as http,
        streamable_http_client(target.url, http_client=http) as (read, write, _),
        ClientSession(read, write) as client,
    ):
        greeting = await client.initialize()
        yield Session(client, str(greeting.protocolVersion))


if __name__ == "__main__":
    asyncio.run(serve(connect))
