"""The worker's side of `acp serve --protocol jsonl`, on asyncio. docs/worker.md has the protocol.

It needs Python 3.11 or later, and only the standard library.
"""

import asyncio
import contextvars
import hashlib
import itertools
import json
import os
import re
import threading
import traceback
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

Message = dict[str, Any]

# The name of the step that the current task runs in.
_current_step = contextvars.ContextVar("current_step", default="")


class Suspended(BaseException):
    """A wait is open. The agent is called again from the top once it is settled.

    It is not an Exception, so `except Exception` lets it pass.
    """


class Abort(Exception):
    """Aborts the turn with a reason that the principal reads. The text of other exceptions stays on the server."""


class RequestError(Exception):
    """The server has refused a request."""


class Connection:
    """Exchanges JSON lines with the server."""

    def __init__(self) -> None:
        # The pipes become private: print() and child processes write to standard error, and read nothing.
        self.input = os.fdopen(os.dup(0), "rb")
        self._output = os.fdopen(os.dup(1), "w", encoding="utf-8")
        with open(os.devnull, "rb") as null_input:
            os.dup2(null_input.fileno(), 0)
        os.dup2(2, 1)
        self._output.write("\n")  # ends a line that an import has left unfinished
        self._request_ids = itertools.count(1)
        self._results: dict[int, asyncio.Future[Message]] = {}

    def send(self, message: Message) -> None:
        """Sends a message without waiting. If the server refuses it, its turn is aborted."""
        self._output.write(json.dumps(message, allow_nan=False) + "\n")
        self._output.flush()

    async def request(self, message: Message) -> Message:
        """Sends a message, and returns its result."""
        request_id = next(self._request_ids)
        self._results[request_id] = asyncio.get_running_loop().create_future()
        try:
            self.send({**message, "id": request_id})
            result = await self._results[request_id]
        finally:
            del self._results[request_id]
        if "error" in result:
            raise RequestError(result["error"])
        return result

    def resolve_request(self, result: Message) -> None:
        future = self._results.get(result["id"])
        if future and not future.done():
            future.set_result(result)


class Turn:
    """One call of the agent. `send` and `request` reach the messages that have no method here."""

    def __init__(self, connection: Connection, message: Message) -> None:
        self.connection = connection
        self.id: str = message["turn"]
        self.dialog: str = message["dialog"]
        self.attempt: int = message["attempt"]
        self.account: Message | None = message.get("account")
        self.role: str = message["role"]  # "system" if a timer has started the run
        self.text: str = message["text"]
        self.parts: list[Message] = message["parts"]
        self.attachments: list[str] = message["attachments"]
        self.inputs_queued = asyncio.Event()
        self._call_counts: Counter[str] = Counter()

    def send(self, message_type: str, **members: Any) -> None:
        self.connection.send(self._build_message(message_type, members))

    async def request(self, message_type: str, **members: Any) -> Message:
        return await self.connection.request(self._build_message(message_type, members))

    def _build_message(self, message_type: str, members: Message) -> Message:
        return {"type": message_type, "turn": self.id, "step": _current_step.get(), **members}

    def write(self, text: str, **members: Any) -> None:
        """Streams text: as the reply, or inside a step as that step's output."""
        self.send("write", text=text, **members)

    async def append_parts(self, *parts: Message) -> None:
        """Logs events, once for the run. Inside a step they commit with its result."""
        await self.request("append", parts=parts)

    async def run_step(self, name: str, function: Callable[[str], Awaitable[Any]]) -> Any:
        """Calls function with an idempotency key and stores its result, unless the run has stored one."""
        result = await self.request("begin_step", name=name)
        if result["status"] == "stored":
            return result.get("value")
        token = _current_step.set(name)
        try:
            value = await function(result["key"])
            json.dumps(value, allow_nan=False)
        except BaseException as error:
            self.send("end_step", name=name, error=repr(error))
            raise
        finally:
            _current_step.reset(token)
        return (await self.request("end_step", name=name, value=value)).get("value")

    async def wait_for_answer(self, name: str, text: str = "", **members: Any) -> Any:
        """Returns the answer to a question, or without one a signal. Raises Suspended or TimeoutError."""
        result = await self.request("wait", name=name, text=text, **members)
        if result["status"] == "open":
            raise Suspended
        if result["status"] == "timeout":
            raise TimeoutError(f"the wait {name!r} has timed out")
        return result.get("value")

    async def get_state(self, name: str) -> Any:
        return (await self.request("get_state", name=name)).get("value")

    async def get_messages(self) -> list[Message]:
        """Returns the conversation for a model, ending with this run's input."""
        messages: list[Message] = (await self.request("get_messages"))["value"]
        return messages

    async def call_tool(
        self, tool: Callable[..., Awaitable[Any]], arguments: Message, approval_prompt: str = ""
    ) -> Message:
        """Logs a call, runs tool(key, **arguments) as a step, and logs and returns the tool-result part.

        With approval_prompt, the principal must approve the call first.
        """
        # The name derives from the arguments, so that one key never stands for two different calls.
        digest = hashlib.sha256(json.dumps(arguments, sort_keys=True).encode()).hexdigest()[:16]
        prefix = f"{tool.__name__}/{digest}"
        self._call_counts[prefix] += 1
        call_id = f"{prefix}/{self._call_counts[prefix]}"
        call = {"id": call_id, "name": tool.__name__, "input": arguments}
        result = {"type": "tool-result", "callId": call_id}
        await self.append_parts({"type": "tool-call", **call})

        if approval_prompt:
            question = {"type": "approval-request", "prompt": approval_prompt, "call": call}
            response = await self.wait_for_answer(f"approve/{call_id}", parts=[question], expect="approval")
            if not response["approved"]:
                denial = {**result, "denied": True, "error": response.get("reason", "")}
                await self.append_parts(denial)
                return denial

        async def run_tool(key: str) -> Message:
            success = {**result, "output": await tool(key, **arguments)}
            await self.append_parts(success)
            return success

        stored: Message = await self.run_step(f"tool/{call_id}", run_tool)
        return stored


async def gather_all(*awaitables: Awaitable[Any]) -> list[Any]:
    """Is asyncio.gather that lets each finish before it raises, so that all their waits open at once."""
    results = await asyncio.gather(*awaitables, return_exceptions=True)
    errors = [result for result in results if isinstance(result, BaseException)]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, Suspended))  # a failure takes precedence
    return results


Agent = Callable[[Turn], Awaitable[None]]


def _find_cause(error: BaseException) -> BaseException:
    """Unwraps the exception groups of asyncio.TaskGroup. A failure takes precedence over Suspended."""
    if isinstance(error, BaseExceptionGroup):
        return min(map(_find_cause, error.exceptions), key=lambda cause: isinstance(cause, Suspended))
    return error


async def _run_turn(agent: Agent, turn: Turn, serving_task: asyncio.Task[Any]) -> None:
    try:
        await agent(turn)
    except BaseException as error:  # also SystemExit, which would stop the event loop
        if serving_task.done() or serving_task.cancelling():
            return  # the process is exiting, so the next worker runs the turn again
        match _find_cause(error):
            case Suspended():
                turn.send("end", suspend=True)
            case Abort() as abort:
                turn.send("end", error=repr(abort), reason=str(abort))
            case asyncio.CancelledError():
                turn.send("end", error="the task was cancelled")
            case cause:
                traceback.print_exc()
                turn.send("end", error=repr(cause))
    else:
        turn.send("end")


async def serve_agent(agent: Agent) -> None:
    """Runs each turn as a task, until standard input ends."""
    connection, loop = Connection(), asyncio.get_running_loop()
    lines: asyncio.Queue[bytes] = asyncio.Queue()
    running: dict[str, tuple[Turn, asyncio.Task[None]]] = {}
    serving_task = asyncio.current_task()
    assert serving_task is not None

    def read_lines() -> None:
        for line in itertools.chain(connection.input, [b""]):
            loop.call_soon_threadsafe(lines.put_nowait, line)

    def start_turn(turn: Turn) -> None:
        task = asyncio.create_task(_run_turn(agent, turn, serving_task))
        running[turn.id] = turn, task
        task.add_done_callback(lambda _: running.pop(turn.id))

    def abort_turn(line: bytes, error: Exception) -> None:
        turn_id = re.findall(rb'"turn":"([^"]+)"', line)[0].decode()
        connection.send({"type": "end", "turn": turn_id, "reason": f"the worker cannot parse a value: {error}"})
        if turn_id in running:
            running[turn_id][1].cancel()

    threading.Thread(target=read_lines, daemon=True).start()
    connection.send({"type": "ready"})
    while (line := await lines.get()).endswith(b"\n"):
        try:
            message = json.loads(line)
        except (ValueError, RecursionError) as error:  # a principal's JSON has too many digits or nesting levels
            abort_turn(line, error)
            continue
        match message["type"]:
            case "turn":
                start_turn(Turn(connection, message))
            case "result":
                connection.resolve_request(message)
            case "queued" if message["turn"] in running:
                running[message["turn"]][0].inputs_queued.set()
            case "cancel" if message["turn"] in running:
                running[message["turn"]][1].cancel()
    # Exiting at once leaves the open turns to the next worker. Cancelling their tasks would abort them.
    os._exit(0)
