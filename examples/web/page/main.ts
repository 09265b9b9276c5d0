import { createClient, type Transport } from "@acp/acp";
import { App } from "./app.js";
import { $, abbreviateIdentity, ignoreDoubleClicks, runAndShowError, setAction } from "./dom.js";
import { getSession, getToken, showSignIn, startSession } from "./session.js";

async function describeAgent(): Promise<{ address: string; certificateHashes: string[]; hasAccounts: boolean }> {
  return (await fetch("agent.json")).json();
}

/** On a narrow screen the list and the log are drawers. */
function startDrawers(): void {
  const showDrawer = (name: string) => (document.body.dataset.drawer = name);
  $("show-list").onclick = () => showDrawer("list");
  $("show-log").onclick = () => showDrawer("log");
  $("backdrop").onclick = () => showDrawer("");
  $("dialogs").onclick = (event) => void ((event.target as Element).closest("a") && showDrawer(""));
  addEventListener("keydown", (event) => event.key === "Escape" && showDrawer(""));
}

async function main(): Promise<void> {
  ignoreDoubleClicks();
  startDrawers();
  const { address, hasAccounts } = await describeAgent();
  const session = hasAccounts ? await getSession() : null;
  if (hasAccounts && !session) return showSignIn();

  const transport = new URLSearchParams(location.search).get("transport") as Transport | null;
  const client = await createClient({
    transports: transport ? [transport] : undefined,
    certificateHashes: async () => (await describeAgent()).certificateHashes,
    plainLoopback: true,
    signatures: true,
    requireSignatures: !hasAccounts, // the account's other devices may not sign
    token: session ? getToken : undefined,
  });
  $("agent").textContent = abbreviateIdentity(address.split("#")[1]!);
  $("me").textContent = abbreviateIdentity(client.identity);

  const app: App = new App(session ? startSession(client, session, () => app.closeDialog()) : client, address);
  setAction($("new"), () => app.showNewDialog());
  await app.showCurrentDialog();
}

void runAndShowError(main);
