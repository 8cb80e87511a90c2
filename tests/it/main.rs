//! Black-box tests: the real binary, loopback sockets, and peers that the tests script.

mod support;

mod auth;
mod bad_input;
mod breaker;
mod budget;
mod cancellation;
mod catalog;
mod check;
mod deadlines;
mod demo;
mod differential;
mod discovery;
mod drain;
mod edge;
mod eras;
mod failures;
mod fidelity;
mod filters;
mod framing;
mod handshake;
mod interop;
mod logs;
mod names;
mod pool;
mod probe;
mod reload;
mod replicas;
mod sessions;
mod streaming;
mod upstream_tls;
