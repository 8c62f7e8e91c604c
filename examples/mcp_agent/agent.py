"""An agent on the `openai` package that uses an MCP tool. It needs `pip install mcp openai`.

Train it with `--custom-agent-function-path examples/mcp_agent/agent.py:solve`. It would run as it
is against any other OpenAI-compatible server.
"""

import json

from mcp import Client
from mcp.server.mcpserver import MCPServer
from openai import AsyncOpenAI

MOST_TURNS = 4

server = MCPServer("arithmetic", log_level="WARNING")


@server.tool()
def multiply(a: int, b: int) -> int:
    """Multiplies two whole numbers."""
    return a * b


async def solve(base_url: str, prompt: str | list[dict], request_kwargs: dict, **_) -> None:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    async with AsyncOpenAI(base_url=base_url, api_key="unused") as model, Client(server) as mcp:
        tools = [as_function(tool) for tool in (await mcp.list_tools()).tools]
        for _ in range(MOST_TURNS):
            reply = await model.chat.completions.create(
                model="policy", messages=messages, tools=tools, **request_kwargs
            )
            messages.append(turn := reply.choices[0].message)
            if not turn.tool_calls:
                return
            for call in turn.tool_calls:
                arguments = json.loads(call.function.arguments)
                result = await mcp.call_tool(call.function.name, arguments)
                text = "\n".join(part.text for part in result.content)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": text})


def as_function(tool) -> dict:
    schema = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"type": "function", "function": schema}
