import { createSocket, type Socket as UdpSocket } from "node:dgram";
import { once } from "node:events";
import { connect, createServer, type AddressInfo, type Socket } from "node:net";

const loopback = "127.0.0.1";

/**
 * A proxy in front of a server, on one port for TCP and UDP. The browser's own offline mode would not
 * touch WebTransport. The faults do not apply to plain HTTP, so that the page still loads, as from a cache.
 */
export class Network {
  /** Drops every UDP packet without an ICMP error, as some firewalls do. */
  blockUdp = false;
  /** The `performance.now()` of each new connection: a TCP connection, or a QUIC handshake from a new UDP port. */
  readonly connectTimes = { tcp: [] as number[], udp: [] as number[] };
  readonly #serverPort: number;
  #countdown?: { remainingBytes: number; resolve(): void };
  #fault?: "offline" | "one-way";
  #webSockets = new Set<Socket>();
  #sockets = new Set<Socket>();
  #upstreamSockets = new Map<number, UdpSocket>();
  #tcp = createServer({ noDelay: true }, (client) => this.#relayTcp(client));
  #udp = createSocket("udp4", (packet, from) => this.#relayUdp(packet, from.port));

  constructor(serverPort: number) {
    this.#serverPort = serverPort;
  }

  /** Returns the host and port for browsers. */
  async listen(): Promise<string> {
    await once(this.#tcp.listen(0, loopback), "listening");
    const { port } = this.#tcp.address() as AddressInfo;
    await once(this.#udp.bind(port, loopback), "listening");
    return `${loopback}:${port}`;
  }

  /** Resolves once the browser has sent `byteCount` more bytes. */
  waitForBytes(byteCount: number): Promise<void> {
    return new Promise((resolve) => (this.#countdown = { remainingBytes: byteCount, resolve }));
  }

  /** Drops all packets. */
  goOffline(): void {
    this.#fault = "offline";
    for (const socket of this.#webSockets) socket.destroy();
  }

  /** Forwards packets from the browser, and drops those from the server. */
  dropResponses(): void {
    this.#fault = "one-way";
  }

  goOnline(): void {
    this.goOffline(); // a WebSocket that has lost bytes cannot continue
    this.#fault = undefined;
  }

  close(): void {
    for (const socket of this.#sockets) socket.destroy();
    for (const socket of [this.#tcp, this.#udp, ...this.#upstreamSockets.values()]) socket.close();
  }

  #relayTcp(client: Socket): void {
    this.connectTimes.tcp.push(performance.now());
    const server = connect({ port: this.#serverPort, host: loopback, noDelay: true });
    for (const [socket, other] of [[client, server], [server, client]] as const) {
      this.#sockets.add(socket);
      socket.on("error", () => {}).on("close", () => other.end());
    }
    client.on("data", (data) => {
      if (data.includes("Upgrade: websocket")) this.#webSockets.add(client);
      if (this.#webSockets.has(client) && this.#fault === "offline") client.destroy();
      else server.write(data);
      this.#countSent(data);
    });
    server.on("data", (data) => (this.#webSockets.has(client) && this.#fault) || client.write(data));
  }

  #relayUdp(packet: Buffer, clientPort: number): void {
    if (this.blockUdp || this.#fault === "offline") return;
    let upstream = this.#upstreamSockets.get(clientPort);
    if (!upstream) {
      this.connectTimes.udp.push(performance.now());
      upstream = createSocket("udp4", (response) => this.#fault || this.#udp.send(response, clientPort, loopback)).bind(0, loopback);
      this.#upstreamSockets.set(clientPort, upstream);
    }
    upstream.send(packet, this.#serverPort, loopback);
    this.#countSent(packet);
  }

  #countSent(data: Buffer | string): void {
    if (this.#countdown && (this.#countdown.remainingBytes -= data.length) <= 0) this.#countdown.resolve();
  }
}
