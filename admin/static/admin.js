// Keeps a page current. The server renders all markup; this script only copies it, and adds streamed text as text.

const refreshInterval = 2000;
const drafts = document.getElementById("drafts");

/**
 * Makes a node equal to its new version in place, which keeps focus, typed text and open details.
 * @param {ChildNode} current
 * @param {ChildNode} next
 */
function updateNode(current, next) {
  if (!(current instanceof Element && next instanceof Element) || current.nodeName !== next.nodeName || current.id !== next.id) {
    if (!current.isEqualNode(next)) current.replaceWith(next);
    return;
  }
  for (const name of new Set([...current.getAttributeNames(), ...next.getAttributeNames()])) {
    const value = next.getAttribute(name);
    if (name === "open" || value === current.getAttribute(name)) continue;
    if (value === null) current.removeAttribute(name);
    else current.setAttribute(name, value);
  }
  const children = [...next.childNodes];
  children.forEach((child, index) => {
    const existing = current.childNodes[index];
    if (existing) updateNode(existing, child);
    else current.append(child);
  });
  while (current.childNodes.length > children.length) current.lastChild?.remove();
}

/**
 * Applies a change, and keeps the end of a timeline in view if it was.
 * @param {() => void} change
 */
function keepScrollPosition(change) {
  const end = document.getElementById("latest");
  const isInView = () => !!end && end.getBoundingClientRect().bottom <= innerHeight + 1 && end.getBoundingClientRect().top >= 0;
  const wasInView = isInView();
  change();
  if (wasInView && !isInView()) end?.scrollIntoView({ block: "nearest" });
}

/** The cursors of drafts that the next refresh replaces. @type {string[]} */
const finishedCursors = [];

async function refreshPage() {
  const cursors = finishedCursors.splice(0);
  let problem = "";
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(60_000) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (!response.ok) problem = { 401: "Signed out", 404: "Deleted" }[response.status] ?? `Error ${response.status}`;
    else keepScrollPosition(() => applyPage(page, cursors));
  } catch {
    problem = "Disconnected";
  }
  Object.assign(document.getElementById("connection") ?? {}, { hidden: !problem, textContent: problem });
}

/**
 * @param {Document} page
 * @param {string[]} cursors
 */
function applyPage(page, cursors) {
  for (const region of document.querySelectorAll("[data-live]")) {
    const next = page.getElementById(region.id);
    // A row must not move while the pointer is about to press its button.
    const isPointedAt = matchMedia("(hover: hover)").matches && region.querySelector("td.end:hover");
    if (next && !isPointedAt) updateNode(region, next);
  }
  for (const cursor of cursors) document.getElementById(`draft-${cursor}`)?.remove();
  // A turn that is taken over, or whose server has died, leaves a draft that no entry ends.
  if (!document.querySelector("#turns > .running")) {
    for (const draft of drafts?.querySelectorAll("li") ?? []) draft.hidden = true;
  }
}

let isRefreshing = false;
let isRefreshNeeded = false;

/** Refreshes the page, at most five times a second however often it is called. */
async function requestRefresh() {
  isRefreshNeeded = !document.hidden;
  if (isRefreshing) return;
  for (isRefreshing = true; isRefreshNeeded; ) {
    isRefreshNeeded = false;
    await refreshPage();
    await new Promise((resolve) => setTimeout(resolve, 200));
  }
  isRefreshing = false;
}

/** @param {{cursor: string, text: string}} progress */
function appendProgress({ cursor, text }) {
  let draft = document.getElementById(`draft-${cursor}`);
  if (!draft) {
    draft = Object.assign(document.createElement("li"), { id: `draft-${cursor}`, className: "agent message draft" });
    draft.append(Object.assign(document.createElement("div"), { className: "body text" }));
    drafts?.append(draft);
  }
  draft.hidden = false;
  draft.firstElementChild?.append(text);
}

/** @type {EventSource | undefined} */
let source;

/** Follows the dialog while the tab is visible, since a browser has only six HTTP/1.1 connections to a host. */
function updateStream() {
  const url = drafts?.dataset.events;
  if (!url || document.hidden) return source?.close();
  if (source && source.readyState !== EventSource.CLOSED) return;
  source = new EventSource(url);
  source.addEventListener("open", () => drafts.replaceChildren()); // each draft comes again from its first byte
  source.addEventListener("progress", (event) => keepScrollPosition(() => appendProgress(JSON.parse(event.data))));
  source.addEventListener("change", (event) => {
    finishedCursors.push(JSON.parse(event.data));
    void requestRefresh();
  });
}

function updatePage() {
  updateStream();
  void requestRefresh();
}

updateStream();
setInterval(updatePage, refreshInterval);
document.addEventListener("visibilitychange", updatePage);
