"""Both sides of the skills extension: `serve DIRECTORY` on stdio, or `read URL MODE`."""

import asyncio
import sys
from pathlib import Path

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.extensions.skills.client import SkillsClientExtension
from mcp.extensions.skills.server import Skills
from mcp.server.mcpserver import MCPServer


async def read(url: str, mode: str) -> None:
    """Print each valid skill, and how many of its files the SDK has verified."""
    async with (
        httpx2.AsyncClient(timeout=None, trust_env=False) as http,
        Client(
            streamable_http_client(url, http_client=http),
            mode=mode,
            extensions=[SkillsClientExtension()],
        ) as client,
    ):
        skills = client.extension(SkillsClientExtension)
        for listed in (await skills.list_skills()).skills:
            skill = (await skills.get_skill(listed.uri)).skill
            resources = [] if skill.resources == "dynamic" else skill.resources
            files = [await skills.read_file(skill, resource.uri) for resource in resources]
            print(skill.uri, len(files))


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        MCPServer("skills", extensions=[Skills(Path(sys.argv[2]))]).run()
    else:
        asyncio.run(read(sys.argv[2], sys.argv[3]))
