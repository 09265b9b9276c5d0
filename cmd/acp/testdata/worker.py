"""A worker for the tests. The first word of an input selects what it does, and the rest is the argument."""

import asyncio
import json
import os
import sys
from pathlib import Path

from acp_worker import Abort, RequestError, Turn, gather_all, serve_agent

raw_output = os.dup(1)
directory = Path(sys.argv[1])


async def wait_for_file(name: str) -> None:
    while not (directory / name).exists():
        await asyncio.sleep(0.02)


def record_line(name: str, line: str) -> None:
    with (directory / name).open("a") as file:
        print(line, file=file)


async def respond(turn: Turn) -> None:
    command, _, argument = turn.text.partition(" ")

    async def charge(key: str) -> object:
        record_line("charges", f"{command} {key}")
        return {"cents": 2**63 + 1, "note": None}

    match command:
        case "pid":
            print("diagnostics do not reach the protocol")
            turn.write(str(os.getpid()))
        case "echo":
            turn.write(argument + "".join(Path(path).read_text() for path in turn.attachments))
        case "account":
            turn.write(json.dumps(turn.account))
        case "hold":
            await turn.run_step("charge", charge)
            record_line("attempts", f"{argument} {turn.attempt}")
            turn.write("holding ")
            try:
                await wait_for_file(argument)
            except asyncio.CancelledError:
                record_line("cancelled", argument)
                raise
            turn.write(json.dumps(await turn.run_step("second", charge)))
        case "crash":
            record_line("crashes", str(turn.attempt))
            os._exit(7)
        case "exit":
            sys.exit(2)
        case "exit_subtask":

            async def exit_process() -> None:
                sys.exit(2)

            await asyncio.create_task(exit_process())
        case "group":
            async with asyncio.TaskGroup() as group:
                answer = group.create_task(turn.wait_for_answer("number", "Which number?", expect="json"))
            turn.write(json.dumps(answer.result()))
        case "raw":
            line = argument.replace("TURN", turn.id).replace("HUGE", "x" * 33 * 2**20 if "HUGE" in argument else "")
            with open(raw_output, "wb", closefd=False) as output:
                output.write(line.encode().replace(b"BINARY", b"\xff") + b"\n")
            await asyncio.sleep(600)
        case "refused":
            try:
                await turn.request("set_state", name="two words", value=1)
            except RequestError as error:
                turn.write(str(error))
        case "flaky":
            await turn.run_step("charge", charge)
            if not (directory / argument).exists():
                raise Abort("the shop is closed")
            turn.write("done")
        case "raise":
            raise ValueError("secret detail")
        case "streams":
            turn.write("wrong", stream="draft")
            await wait_for_file(argument)
            turn.send("close", stream="draft", **{"as": "discard"})
            await wait_for_file(argument + "-2")

            async def call_model(_key: str) -> None:
                turn.write("thinking", content_type="text/acp-reasoning")
                turn.write("right")
                turn.send("close", **{"as": "reply"})
                await wait_for_file(argument + "-3")

            await turn.run_step("model", call_model)
        case "count":
            turn.send("add_state", name="inputs", value=[argument])
            turn.send("set_state", name="last", value={"text": argument})
            messages = await turn.get_messages()
            turn.write(json.dumps([await turn.get_state("inputs"), await turn.get_state("last"), len(messages)]))
        case "remind":
            turn.send("schedule", name="never", seconds=0.01, text="echo cancelled")
            turn.send("unschedule", name="never")
            turn.send("schedule", name="reminder", seconds=0.05, text="role")
        case "role":
            turn.write(turn.role)
        case "ask":
            turn.write("Thanks: ")
            answers = await gather_all(
                turn.wait_for_answer("city", "Which city?\x1b[2J"),
                turn.wait_for_answer("seats", "How many seats?", expect="json"),
            )
            turn.write(json.dumps(answers))
        case "sleep":
            try:
                await turn.wait_for_answer("delay", seconds=0.2)
            except TimeoutError:
                turn.write("awake")
        case "payment":
            turn.write(await turn.wait_for_answer("payment"))
        case "signal":
            await turn.connection.request({"type": "signal", "dialog": argument, "name": "payment", "text": "paid"})
        case "steer":
            record_line("steering", "")
            await turn.inputs_queued.wait()
            taken = await turn.request("take_inputs", name="more")
            turn.write("also " + taken["value"][0]["parts"][0]["text"])


if (directory / "broken").exists():
    record_line("starts", "")
    sys.exit(3)
print("Loading...", end="")
asyncio.run(serve_agent(respond))
