// Fits server-everything for tests: load it with `node --import`.

import { Server } from "node:http";
import { type AddressInfo, Server as TcpServer } from "node:net";

// The server binds every interface, and cannot say which free port it was given.
Server.prototype.listen = function (this: Server): Server {
  TcpServer.prototype.listen.bind(this)({ host: "127.0.0.1", port: 0 }, () => {
    const { address, port } = this.address() as AddressInfo;
    console.error(`running on http://${address}:${port.toString()}`);
  });
  return this;
};

// Its dynamic resources quote the time, and two reads of one must compare equal.
Date.prototype.toLocaleTimeString = () => "noon";
