"""A program of the Agents SDK, with its defaults. It runs in the SDK's own environment, and prints what came of it."""

import asyncio
import json
import sys

from agents import Agent, Runner, function_tool
from pydantic import BaseModel

calls = []


class Advice(BaseModel):
    city: str
    umbrella: bool


@function_tool
def get_weather(city: str) -> str:
    """The weather in a city."""
    calls.append(city)
    return {"Paris": "rain, 11 degrees", "東京": "sun, 17 degrees"}[city]


@function_tool
def book(city: str, nights: int = 1) -> str:
    """Book a room."""
    calls.append([city, nights])
    return "room 42"


async def main(way):
    booker = Agent(name="Booker", instructions="Book rooms.", tools=[book], output_type=Advice)
    planner = Agent(name="Planner", instructions="Plan trips.", tools=[get_weather], handoffs=[booker])
    question, deltas = "Where is it dry?", []
    if way == "streamed":
        result = Runner.run_streamed(planner, question)
        async for event in result.stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                deltas.append(event.data.delta)
    else:
        result = await Runner.run(planner, question, auto_previous_response_id=way == "stored")
    outcome = {"agent": result.last_agent.name, "advice": result.final_output.model_dump(), "calls": calls}
    print(json.dumps(outcome | {"streamed": "".join(deltas), "tokens": result.context_wrapper.usage.input_tokens}))


asyncio.run(main(sys.argv[1]))
