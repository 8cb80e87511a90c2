//! Black-box tests: the real binary, loopback sockets, and peers that the tests script.

mod support;

mod demo;
mod interop;
