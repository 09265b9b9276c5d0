// The stock clients of the AI SDK and of AG-UI against scriptedAgent. TestStockClientsInNode runs this.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { after, test } from "node:test";
import { setTimeout } from "node:timers/promises";
import { buildResumeArray, HttpAgent, type Message, type RunAgentParameters, type RunFinishedEvent } from "@ag-ui/client";
import {
  AbstractChat, DefaultChatTransport, isToolUIPart, lastAssistantMessageIsCompleteWithApprovalResponses,
  lastAssistantMessageIsCompleteWithToolCalls, validateUIMessages, type ChatInit, type UIMessage,
} from "ai";

const firstHalf = "Première moitié, ";
const wholeText = `${firstHalf}and the rest.`;

const directory = mkdtempSync(join(tmpdir(), "acphttp-"));
const openGate = (name: string) => writeFileSync(join(directory, name), "");
const countEffects = (name: string) => readFileSync(join(directory, `${name}.count`)).length;

async function startServer(listen: string) {
  const child = spawn(process.env.SERVER_PROGRAM!, ["serve", directory, listen], { stdio: ["pipe", "pipe", "inherit"] });
  const [hostPort] = await once(createInterface(child.stdout), "line", { signal: AbortSignal.timeout(60_000) });
  return { hostPort: hostPort as string, kill: () => (child.kill("SIGKILL"), once(child, "exit")) };
}

let server = await startServer("127.0.0.1:0");
const origin = `http://${server.hostPort}`;
after(async () => {
  await server.kill();
  rmSync(directory, { recursive: true });
});

// The AG-UI client warns of each member that its schema lacks.
console.warn = (...args) => assert.fail(args.join(" "));

async function waitUntil(condition: () => boolean) {
  for (const deadline = Date.now() + 60_000; !condition(); await setTimeout(5)) assert(Date.now() < deadline, `timed out: ${condition}`);
}

const getHeaders = (account = "alice") => ({ Authorization: `Bearer ${account}` });
const request = (method: string, path: string, account?: string) => fetch(`${origin}/api${path}`, { method, headers: getHeaders(account) });
const countInputs = async (id: string) => (await (await request("GET", `/dialogs/${id}/entries`)).json()).entries.filter((e: { type: string }) => e.type === "input").length;

/** The SDK's chat, with its state in memory where useChat has React's. */
class Chat extends AbstractChat<UIMessage> {}

/** Opens a chat as a page does after a reload. */
async function openChat(id: string, options: ChatInit<UIMessage> = {}, account?: string) {
  const history = await (await request("GET", `/chat/${id}/messages`, account)).json();
  return new Chat({
    id,
    transport: new DefaultChatTransport({ api: `${origin}/api/chat`, headers: getHeaders(account) }),
    sendAutomaticallyWhen: (chat) => lastAssistantMessageIsCompleteWithApprovalResponses(chat) || lastAssistantMessageIsCompleteWithToolCalls(chat),
    ...options,
    state: {
      status: "ready",
      error: undefined,
      messages: history.length > 0 ? await validateUIMessages({ messages: history }) : [],
      pushMessage(message) { this.messages = [...this.messages, structuredClone(message)]; },
      popMessage() { this.messages = this.messages.slice(0, -1); },
      replaceMessage(index, message) { this.messages = this.messages.with(index, structuredClone(message)); },
      snapshot: (value) => structuredClone(value),
    },
  });
}

const getTexts = (chat: Chat) =>
  chat.messages.map((message) => message.parts.map((part) => (part.type === "text" ? part.text : `<${part.type}${isToolUIPart(part) ? ` ${part.state}` : ""}>`)).join("|"));

/** Asserts what a chat shows, and that it would show the same after a reload. */
async function assertChat(chat: Chat, expected: string[]) {
  await waitUntil(() => chat.status === "ready" || chat.status === "error");
  assert.equal(chat.error, undefined);
  assert.deepEqual(getTexts(chat), expected);
  assert.deepEqual(getTexts(await openChat(chat.id)), expected);
}

async function respondToApproval(chat: Chat, approved: boolean) {
  const part = chat.lastMessage!.parts.filter(isToolUIPart).find((part) => part.state === "approval-requested")!;
  assert.equal(part.approval.requestReason, "Refund 7?");
  await chat.addToolApprovalResponse({ id: part.approval.id, approved });
  await waitUntil(() => getTexts(chat).at(-1)!.endsWith("refunded"));
}

const openAgent = (threadId: string, account?: string) => new HttpAgent({ url: `${origin}/api/ag-ui`, threadId, headers: getHeaders(account) });

async function runAgent(agent: HttpAgent, content?: Extract<Message, { role: "user" }>["content"], parameters?: RunAgentParameters) {
  if (content !== undefined) agent.addMessage({ id: crypto.randomUUID(), role: "user", content });
  let finished: RunFinishedEvent | undefined;
  await agent.runAgent(parameters, { onRunFinishedEvent: ({ event }) => void (finished = event) });
  return finished;
}

const getContents = (agent: HttpAgent) =>
  agent.messages.map((m) => (m.role === "activity" ? `<${m.activityType}>` : m.role === "assistant" && m.toolCalls ? `<${m.toolCalls[0]!.function.name}>` : m.content));

async function assertAgent(agent: HttpAgent, expected: string[]) {
  assert.deepEqual(getContents(agent), expected);
  const reloaded = openAgent(agent.threadId);
  await runAgent(reloaded);
  assert.deepEqual(getContents(reloaded), expected);
}

test("AI SDK: every kind of part", async () => {
  const chat = await openChat("parts", { onToolCall: () => assert.fail("the server runs these tools") });
  await chat.sendMessage({ text: "parts" });
  await assertChat(chat, ["parts", "<reasoning>|<tool-search output-available>|<tool-search output-error>|<source-url>|<data-weather>|<file>|done"]);
  assert.deepEqual(chat.lastMessage!.metadata, { status: "done", usage: { inputTokens: 3, outputTokens: 4 } });
  assert.partialDeepStrictEqual(chat.lastMessage!.parts, [
    { text: "thinking" }, { input: { q: 1 }, output: [2] }, { errorText: "no index" }, { url: "https://example.com/" }, { data: { sun: true } }, { url: "data:image/png;base64,AQI=" },
  ]);
});

test("AI SDK: a reload in mid-answer ends in the exact text, also if the answer ends before the resume", async () => {
  const chat = await openChat("reload");
  void chat.sendMessage({ text: "stream reload" });
  await waitUntil(() => getTexts(chat)[1] === firstHalf);
  await chat.stop();
  const [reloaded, late] = [await openChat("reload"), await openChat("reload")];
  void reloaded.resumeStream();
  await waitUntil(() => getTexts(reloaded)[1] === firstHalf);
  void chat.sendMessage(); // repeats the request, with the partial answer
  openGate("reload");
  await assertChat(chat, ["stream reload", wholeText]);
  await assertChat(reloaded, ["stream reload", wholeText]);
  await late.resumeStream();
  await assertChat(late, ["stream reload", wholeText]);
});

test("AI SDK: a repeated POST makes one turn", async () => {
  const chats = [await openChat("repeat"), await openChat("repeat"), await openChat("repeat")];
  const send = (chat: Chat) => chat.sendMessage({ id: "m", parts: [{ type: "text", text: "once" }] });
  await Promise.all(chats.slice(1).map(send));
  await send(chats[0]!);
  for (const chat of chats) await assertChat(chat, ["once", "echo: once"]);
  assert.equal(await countInputs("repeat"), 1);
});

test("AI SDK: a discarded stream disappears", async () => {
  const chat = await openChat("discard");
  void chat.sendMessage({ text: "discard sdk" });
  await waitUntil(() => getTexts(chat)[1]?.includes("wrong") === true);
  openGate("sdk");
  await assertChat(chat, ["discard sdk", "kept|right"]);
});

test("AI SDK: stop works after a reload", async () => {
  const chat = await openChat("stop");
  void chat.sendMessage({ text: "stream never" });
  await waitUntil(() => getTexts(chat)[1] === firstHalf);
  await chat.stop();
  const reloaded = await openChat("stop");
  void reloaded.resumeStream();
  await waitUntil(() => getTexts(reloaded)[1] === firstHalf);
  assert.equal((await request("POST", "/chat/stop/stop")).status, 204);
  await assertChat(reloaded, ["stream never", firstHalf]);
  assert.partialDeepStrictEqual(reloaded.lastMessage!.metadata, { status: "cancelled" });
});

test("AI SDK: a denial, a tool in the page, and questions", async () => {
  const denied = await openChat("denied");
  await denied.sendMessage({ text: "approve denied" });
  await respondToApproval(denied, false);
  await assertChat(denied, ["approve denied", "<tool-refund output-denied>|<tool-notify input-available>|not refunded"]);

  let callCount = 0;
  const device: Chat = await openChat("device", {
    onToolCall: ({ toolCall }) => void device.addToolOutput({ tool: toolCall.toolName, toolCallId: toolCall.toolCallId, output: { call: ++callCount } }),
  });
  await device.sendMessage({ text: "device" });
  await waitUntil(() => getTexts(device)[1]!.includes("located"));
  await assertChat(device, ["device", '<tool-locate output-available>|located {"call":1}']);
  assert.equal(callCount, 1);

  const asked = await openChat("question");
  for (const text of ["question", "Porto", "ask", "yes"]) await asked.sendMessage({ text });
  await assertChat(asked, ["question", "Which city?", "Porto", "booked Porto", "ask", "Sure?", "yes", "echo: answered yes"]);
});

test("AI SDK: files, regenerate, edit and delete", async () => {
  let chat = await openChat("edit", {}, "alice");
  await chat.sendMessage({ text: "one" });
  await chat.sendMessage({ text: "two", files: [{ type: "file", filename: "a.txt", mediaType: "text/plain", url: `data:text/plain;base64,${btoa("data")}` }] });
  await chat.sendMessage({ text: "three" });
  await chat.regenerate({ messageId: chat.messages[3]!.id });
  await assertChat(chat, ["one", "echo: one", "<file>|two", "echo: two [a.txt data]"]);

  chat = await openChat("edit");
  const files = chat.messages[2]!.parts.filter((part) => part.type === "file");
  assert.equal(await (await fetch(origin + files[0]!.url, { headers: getHeaders() })).text(), "data");
  await chat.sendMessage({ text: "edited", files, messageId: chat.messages[2]!.id });
  await assertChat(chat, ["one", "echo: one", "<file>|edited", "echo: edited [a.txt data]"]);
  await chat.sendMessage({ text: "history", messageId: chat.messages[0]!.id });
  await assertChat(chat, ["history", "history"]);

  const countDialogs = async (archived: boolean) =>
    (await (await request("GET", `/dialogs?archived=${archived}`)).json()).dialogs.filter((dialog: { name: string }) => dialog.name === "edit").length;
  assert.deepEqual([await countDialogs(false), await countDialogs(true)], [1, 3]);
  assert.equal((await request("DELETE", "/chat/edit")).status, 204);
  assert.deepEqual([await countDialogs(false), await countDialogs(true)], [0, 0]);
});

test("AI SDK: regenerating a failed answer keeps its steps", async () => {
  const chat = await openChat("failure");
  await chat.sendMessage({ text: "fail model" });
  assert.equal(chat.error?.message, "the model is down");
  openGate("model");
  await chat.regenerate();
  await assertChat(chat, ["fail model", "paid with a key of 32 bytes"]);
  assert.equal(countEffects("model"), 1);
});

test("AG-UI: every kind of part, a file, and a repeated run", async () => {
  const agent = openAgent("ag-parts");
  assert.deepEqual((await runAgent(agent, "parts"))!.usage, [{ inputTokens: 3, outputTokens: 4 }]);
  const expected = ["parts", "thinking", "<search>", "[2]", "<search>", "no index", "<source>", "<data>", "<file>", "done"];
  await assertAgent(agent, expected);
  agent.setMessages(agent.messages.slice(0, 1));
  await runAgent(agent);
  await assertAgent(agent, expected);
  assert.equal(await countInputs("ag-parts"), 1);

  await runAgent(agent, [{ type: "text", text: "see" }, { type: "document", source: { type: "data", value: btoa("data"), mimeType: "application/pdf" } }]);
  assert.equal(getContents(agent).at(-1), "echo: see [ data]");
});

test("AG-UI: a discarded stream, stop after a reload, and a failure", async () => {
  const agent = openAgent("ag-discard");
  const running = runAgent(agent, "discard ag");
  await waitUntil(() => getContents(agent).includes("wrong"));
  openGate("ag");
  await running;
  await assertAgent(agent, ["discard ag", "kept", "right"]);

  const first = openAgent("ag-stop");
  const aborted = runAgent(first, "stream never");
  await waitUntil(() => getContents(first)[1] === firstHalf);
  await first.detachActiveRun();
  await aborted;
  const reloaded = openAgent("ag-stop");
  const resumed = runAgent(reloaded);
  await waitUntil(() => getContents(reloaded)[1] === firstHalf);
  await request("POST", "/ag-ui/ag-stop/stop");
  assert.deepEqual((await resumed)!.outcome, { type: "cancelled" });
  await assertAgent(reloaded, ["stream never", firstHalf]);

  const failing = openAgent("ag-failure");
  let reason = "";
  failing.subscribe({ onRunErrorEvent: ({ event }) => void (reason = event.message) });
  await runAgent(failing, "fail ag-model");
  assert.equal(reason, "the model is down");
});

test("AG-UI: a question and a tool in the page", async () => {
  const agent = openAgent("ag-question");
  await runAgent(agent, "question");
  const [interrupt] = agent.pendingInterrupts;
  assert.partialDeepStrictEqual(interrupt, { reason: "input_required", message: "Which city?" });
  await runAgent(agent, undefined, { resume: [{ interruptId: interrupt!.id, status: "resolved", payload: "Porto" }] });
  await assertAgent(agent, ["question", "Which city?", "Porto", "booked Porto"]);

  const device = openAgent("ag-device");
  const { outcome } = (await runAgent(device, "device"))!;
  assert(outcome?.type === "success");
  device.addMessage({ id: "result", role: "tool", toolCallId: outcome.pendingToolCallIds![0]!, content: '{"city":"Faro"}' });
  await runAgent(device);
  await assertAgent(device, ["device", "<locate>", '{"city":"Faro"}', 'located {"city":"Faro"}']);
});

test("another account with the same chat ID sees nothing", async () => {
  await (await openChat("private")).sendMessage({ text: "secret" });
  const [chat, agent] = [await openChat("private", {}, "bob"), openAgent("private", "bob")];
  await chat.resumeStream();
  await runAgent(agent);
  assert.deepEqual([chat.messages, agent.messages], [[], []]);
  await chat.sendMessage({ text: "history" });
  assert.deepEqual(getTexts(chat), ["history", "history"]);
});

test("after kill -9, answers end in the exact text and approvals are still open", async (t) => {
  t.mock.method(console, "error", () => {}); // the AG-UI client logs the lost connection
  const [chat, chatApproval, agent, agentApproval] = [await openChat("kill"), await openChat("approval"), openAgent("ag-kill"), openAgent("ag-approval")];
  await chatApproval.sendMessage({ text: "approve sdk" });
  await assertChat(chatApproval, ["approve sdk", "<tool-refund approval-requested>"]);
  await runAgent(agentApproval, "approve ag");
  const interrupted = Promise.allSettled([chat.sendMessage({ text: "stream kill" }), runAgent(agent, "stream kill")]);
  await waitUntil(() => getTexts(chat)[1] === firstHalf && getContents(agent)[1] === firstHalf);

  await server.kill();
  await interrupted;
  assert.equal(chat.status, "error");
  server = await startServer(server.hostPort);

  const resumed = Promise.all([chat.resumeStream(), runAgent(agent)]);
  const reloaded = await openChat("approval");
  await respondToApproval(reloaded, true);
  const approved = ["approve sdk", "<tool-refund output-available>|<tool-notify output-available>|refunded"];
  await assertChat(reloaded, approved);
  await respondToApproval(chatApproval, true); // a second tab, too late
  await assertChat(chatApproval, approved);

  const [interrupt] = agentApproval.pendingInterrupts;
  assert.partialDeepStrictEqual(interrupt, { reason: "tool_call", message: "Refund 7?" });
  const resume = buildResumeArray([interrupt!], { [interrupt!.id]: { status: "resolved", payload: { approved: true } } });
  for (let i = 0; i < 2; i++) await runAgent(agentApproval, undefined, { resume });
  await assertAgent(agentApproval, ["approve ag", "<refund>", '"ok"', "<notify>", '"ok"', "refunded"]);
  assert.deepEqual([countEffects("sdk.refund"), countEffects("ag.refund")], [1, 1]);

  openGate("kill");
  await resumed;
  await assertChat(chat, ["stream kill", wholeText]);
  await assertAgent(agent, ["stream kill", wholeText]);
  assert.deepEqual([await countInputs("kill"), await countInputs("ag-kill")], [1, 1]);
});
