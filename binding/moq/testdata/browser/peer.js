// An ACP client on @moq/net, which shares no code with the Go side. It frames messages
// and computes digests itself. Only its proof of identity is signed by the test.
import * as Moq from "@moq/net";

const GENESIS = `sha256-${"A".repeat(43)}`;
const encoder = new TextEncoder();
const decoder = new TextDecoder();

const call = async (path) => (await fetch(path)).text();
const setting = JSON.parse(await call("/setting"));
const authority = new URL(setting.uri).host;

function check(condition, what) {
  if (!condition) throw new Error(what);
}

function format(method, fields, body = "") {
  const lines = Object.entries({ ...fields, "Content-Length": encoder.encode(body).length });
  return `${method} ${setting.uri} ACP/1.0\r\n${lines.map(([name, value]) => `${name}: ${value}\r\n`).join("")}\r\n${body}`;
}

function parse(frame) {
  check(frame, "a track ended early");
  const text = decoder.decode(frame.payload);
  const end = text.indexOf("\r\n\r\n");
  const [start, ...lines] = text.slice(0, end).split("\r\n");
  const fields = Object.fromEntries(lines.map((line) => line.match(/^([^:]+): (.*)$/).slice(1)));
  return { status: Number(start.split(" ")[1]), fields, body: text.slice(end + 4) };
}

async function digest(fields, body) {
  const hashed = ["Prev-Hash", "Sequence", "Entry-Type", "Author", "Timestamp", "Content-Type"];
  const text = hashed.map((name) => `${fields[name] ?? ""}\n`).join("") + body;
  const sum = new Uint8Array(await crypto.subtle.digest("SHA-256", encoder.encode(text)));
  return `sha256-${sum.toBase64({ alphabet: "base64url", omitPadding: true })}`;
}

class Chain {
  seq = 0;
  hash = GENESIS;
  bodies = [];

  async add({ fields, body }) {
    check(Number(fields.Sequence) === this.seq + 1, `entry ${fields.Sequence} follows ${this.seq}`);
    check(fields["Prev-Hash"] === this.hash, `entry ${fields.Sequence} has a bad link`);
    check(fields["Entry-Hash"] === (await digest(fields, body)), `entry ${fields.Sequence} has a bad digest`);
    this.seq++;
    this.hash = fields["Entry-Hash"];
    this.bodies.push(body);
  }
}

// A Link is a session with one client namespace.
class Link {
  nonce = crypto.getRandomValues(new Uint8Array(16)).toHex();
  published = { control: Promise.withResolvers(), entries: Promise.withResolvers() };
  cseq = 0;

  static async open(adid) {
    const link = new Link();
    link.adid = adid;
    link.session = await Moq.Connection.connect(new URL(setting.dial), {
      webtransport: { serverCertificateHashes: setting.hashes.map((value) => ({ value })) },
      websocket: { enabled: false },
    });
    const ours = new Moq.Broadcast.Producer();
    link.session.publish(Moq.Path.from(authority, "acp-up", adid, link.nonce), ours);
    void link.serve(ours);
    link.theirs = link.session.consume(Moq.Path.from(authority, "acp", adid));
    link.answers = link.theirs.subscribe(`control/${link.nonce}`).nextGroup();
    return link;
  }

  async serve(broadcast) {
    for (let request; (request = await broadcast.requested()); ) {
      const track = request.accept();
      this.published[request.name]?.resolve(track.appendGroup());
    }
  }

  async send(track, method, fields, body) {
    const group = await this.published[track].promise;
    group.writeString(format(method, { ADID: this.adid, CSeq: `${++this.cseq} ${method}`, ...fields }, body));
    return parse(await (await this.answers).readFrame());
  }

  async authenticated(method, fields) {
    fields = { From: setting.from, To: setting.to, ...fields };
    const refusal = await this.send("control", method, fields);
    check(refusal.status === 401, `a browser got ${refusal.status} without a proof`);
    return this.send("control", method, { ...fields, "Workload-Proof-Token": await call(`/proof?nonce=${refusal.fields.Challenge}`) });
  }

  async ask(chain, text) {
    const fields = {
      Sequence: chain.seq + 1, "Prev-Hash": chain.hash, "Entry-Type": "input", Author: setting.from,
      Timestamp: new Date().toISOString(), "Content-Type": "text/plain", "Event-Cursor": crypto.randomUUID(),
    };
    const answer = await this.send("entries", "APPEND", { ...fields, "Entry-Hash": await digest(fields, text) }, text);
    check(answer.status === 200, `APPEND got ${answer.status}: ${answer.fields.Reason}`);
  }
}

export async function run() {
  const adid = crypto.randomUUID();
  const chain = new Chain();

  // A turn, read from the shared track.
  let link = await Link.open(adid);
  const version = link.session.version;
  check((await link.authenticated("INITIATE", {})).status === 200, "INITIATE failed");
  const log = link.theirs.subscribe("log");
  await call("/subscribed"); // @moq/net misreads the SUBSCRIBE_OK of a track that has objects
  await link.ask(chain, "Olá from the browser");
  const groups = [await log.recvGroup(), await log.recvGroup()].sort((a, b) => a.sequence - b.sequence);
  for (const group of groups) {
    await chain.add(parse(await group.readFrame()));
    check(group.sequence === chain.seq, "the group is not the Sequence");
  }
  link.session.close();

  // What was missed and then another turn, read from the link's own track, because @moq/net has no FETCH.
  await call(`/work?adid=${adid}`);
  link = await Link.open(adid);
  const resumed = await link.authenticated("RESUME", { "Tail-Seq": chain.seq, "Tail-Hash": chain.hash });
  check(resumed.status === 206, `RESUME got ${resumed.status}`);
  const replay = await link.theirs.subscribe(`replay/${link.nonce}`).nextGroup();
  while (chain.seq < Number(resumed.fields["Tail-Seq"])) await chain.add(parse(await replay.readFrame()));
  check(chain.hash === resumed.fields["Tail-Hash"], "the replay does not end in the announced tail");
  await link.ask(chain, "and again");
  await chain.add(parse(await replay.readFrame()));
  await chain.add(parse(await replay.readFrame()));
  link.session.close();

  return { version, adid, hash: chain.hash, bodies: chain.bodies };
}
