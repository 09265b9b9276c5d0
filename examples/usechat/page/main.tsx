import { useChat } from "@ai-sdk/react";
import { APICallError, generateId, getToolName, isToolUIPart, lastAssistantMessageIsCompleteWithApprovalResponses, type UIMessage } from "ai";
import { useEffect, useRef, useState } from "react";
import { createRoot } from "react-dom/client";

type Message = UIMessage<{ status: "running" | "waiting" | "done" | "cancelled" | "failed" }>;

function Chat({ id, history }: { id: string; history: Message[] }) {
  const { messages, status, error, sendMessage, regenerate, addToolApprovalResponse } = useChat({
    id,
    messages: history,
    resume: true,
    sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithApprovalResponses,
  });
  const [text, setText] = useState("");
  const [editedId, setEditedId] = useState<string>();
  const end = useRef<HTMLDivElement>(null);
  const last = messages.at(-1);

  // Repeating a request starts no second turn, so that is how the page reconnects.
  const isRefused = APICallError.isInstance(error) && (error.statusCode ?? 500) < 500;
  const isReconnecting = error !== undefined && last !== undefined && !isRefused && last.metadata?.status !== "failed";
  useEffect(() => {
    if (!isReconnecting) return;
    const timer = setTimeout(() => void sendMessage(), 1000);
    return () => clearTimeout(timer);
  }, [isReconnecting, error, sendMessage]);
  useEffect(() => void end.current?.scrollIntoView(), [messages]);
  const isBusy = status === "submitted" || status === "streaming" || isReconnecting;

  function submitText() {
    void sendMessage({ text, messageId: editedId });
    setText("");
    setEditedId(undefined);
  }

  async function answerApproval(message: Message, approvalId: string, approved: boolean) {
    await addToolApprovalResponse({ id: approvalId, approved });
    if (message !== last) await sendMessage(); // sendAutomaticallyWhen checks only the last message
  }

  function editMessage(message: Message) {
    setText(message.parts.map((part) => (part.type === "text" ? part.text : "")).join(""));
    setEditedId(message.id);
  }

  return (
    <>
      <header>
        <h1>Support</h1>
        <a href=".">New chat</a>
      </header>
      <main aria-live="polite">
        {messages.length === 0 && <p className="note">Try “Please refund order 1042”.</p>}
        {messages.filter((message) => message.role !== "system").map((message) => (
          <article key={message.id} className={message.role} data-status={message.metadata?.status}>
            {message.parts.map((part, index) => (
              <Part key={index} part={part} isBusy={isBusy} respond={(approvalId, approved) => void answerApproval(message, approvalId, approved)} />
            ))}
            {message.metadata?.status === "cancelled" && <small>Stopped</small>}
            {!isBusy && message.role === "user" && <button className="link" onClick={() => editMessage(message)}>Edit</button>}
            {!isBusy && message === last && <button className="link" onClick={() => void regenerate()}>Regenerate</button>}
          </article>
        ))}
        {error && <p className="note" role="alert">{isReconnecting ? "Reconnecting…" : error.message}</p>}
        <div ref={end} />
      </main>
      <form action={submitText}>
        <input aria-label="Message" placeholder="Write a message" value={text} onChange={(event) => setText(event.target.value)} autoFocus />
        {/* The SDK's stop() only disconnects. This ends the turn, and so the stream. */}
        {isBusy && <button type="button" onClick={() => void fetch(`/api/chat/${encodeURIComponent(id)}/stop`, { method: "POST" })}>Stop</button>}
        <button hidden={isBusy} disabled={isBusy || text.trim() === ""}>{editedId ? "Save" : "Send"}</button>
      </form>
    </>
  );
}

function Part({ part, isBusy, respond }: { part: Message["parts"][number]; isBusy: boolean; respond: (approvalId: string, approved: boolean) => void }) {
  if (part.type === "text" || part.type === "reasoning") return <p className={part.type}>{part.text}</p>;
  if (!isToolUIPart(part)) return null;
  return (
    <div className="tool">
      <code>{getToolName(part)} {JSON.stringify(part.input)}</code>
      {part.state === "output-available" && <code>→ {JSON.stringify(part.output)}</code>}
      {part.state === "output-error" && <code>→ {part.errorText}</code>}
      {part.state === "output-denied" && <code>→ denied</code>}
      {part.state === "approval-requested" && (
        <div className="approval">
          <strong>{part.approval.requestReason}</strong>
          <button disabled={isBusy} onClick={() => respond(part.approval.id, true)}>Approve</button>
          <button className="secondary" disabled={isBusy} onClick={() => respond(part.approval.id, false)}>Deny</button>
        </div>
      )}
    </div>
  );
}

if (location.hash === "") history.replaceState(null, "", `#${generateId()}`);
addEventListener("hashchange", () => location.reload());
const id = location.hash.slice(1);
const response = await fetch(`/api/chat/${encodeURIComponent(id)}/messages`);
createRoot(document.getElementById("root")!).render(
  response.ok ? <Chat id={id} history={await response.json()} /> : <p role="alert">The chat could not be loaded (status {response.status}).</p>,
);
