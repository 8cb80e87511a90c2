//! A mock MCP server, a load generator, and the benchmark that compares weir with its peers.
//!
//! Nothing here shares code with weir, and HTTP comes from hyper, so a mistake in the proxy
//! cannot hide behind the same mistake in the harness.

#![forbid(unsafe_code)]

mod mcp;
pub mod mock;
pub mod payload;
pub mod tls;
mod units;
