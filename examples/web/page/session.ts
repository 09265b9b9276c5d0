import type { Client, TokenRequest } from "@acp/acp";
import { $, setAction, showPrompt } from "./dom.js";

interface Session {
  /** The name for `Client.forUser`. */
  user: string;
  name: string;
  token: string;
}

/** How long a token is used before the site is asked again, in milliseconds. The site refreshes it a minute before it expires. */
const tokenCacheTime = 30_000;
const returnKey = "hash after sign-in";

const tabs = new BroadcastChannel("session");
let cached: { session: Promise<Session | null>; time: number } | undefined;

/** Returns who is signed in at the site, or null. */
export function getSession(): Promise<Session | null> {
  if (!cached || Date.now() - cached.time > tokenCacheTime) {
    cached = { session: fetch("session").then((response) => response.json()), time: Date.now() };
    cached.session.catch(() => (cached = undefined));
  }
  return cached.session;
}

/** Is the client's option `token`. The client also asks for the token of an earlier user whose messages are still pending. */
export async function getToken(_address: string, { user }: TokenRequest): Promise<string> {
  const session = await getSession();
  if (session && session.user === user) return session.token;
  if ($("account").dataset.user === user) showSignIn("Your session has ended. Sign in again to continue.");
  throw new Error("that user is not signed in");
}

export function showSignIn(reason?: string): void {
  if (reason) $("sign-in-reason").textContent = reason;
  document.body.classList.add("signed-out");
  document.title = "ACP chat"; // not that of the last dialog
  $("sign-in").onclick = () => sessionStorage.setItem(returnKey, location.hash);
}

/** Shows who is signed in, and returns the client's view for that person. `closeDialog` is called before signing out. */
export function startSession(client: Client, session: Session, closeDialog: () => void): Client {
  const user = client.forUser(session.user);
  const hash = sessionStorage.getItem(returnKey);
  sessionStorage.removeItem(returnKey);
  if (hash) history.replaceState(null, "", hash);

  $("account").hidden = false;
  $("account").dataset.user = session.user;
  $("account-name").textContent = session.name;
  // Loading the page again also drops the draft and all that is rendered.
  const leavePage = () => location.replace(location.pathname + location.search);
  tabs.onmessage = leavePage;
  setAction($("sign-out"), async () => {
    const hasPending = (await Array.fromAsync(user.dialogs())).some((info) => info.pending > 0);
    const detail = "Some messages have not been sent yet. Signing out erases them.";
    if (hasPending && (await showPrompt({ title: "Sign out?", detail, action: "Sign out" })) === undefined) return;
    await fetch("session", { method: "DELETE" }).catch(() => Promise.reject(new Error("You are still signed in: the server cannot be reached.")));
    delete $("account").dataset.user;
    closeDialog();
    try {
      await user.eraseLocal();
    } catch (error) {
      showSignIn("You are signed out, but this browser's copy of your dialogs could not be erased. Clear the site's data.");
      throw error;
    } finally {
      tabs.postMessage(null);
    }
    leavePage();
  });
  return user;
}
