//! The proxies under test, each with one worker on the proxy's core.

pub(super) mod envoy;
pub(super) mod haproxy;
pub(super) mod nginx;
pub(super) mod weir;

use std::fmt;
use std::net::SocketAddr;

use serde::Serialize;

use super::daemon::Daemon;
use super::lab::Upstream;
use crate::load::{Protocol, Target};

/// A running proxy, and the way to the mock's tools through it.
pub(super) struct Proxy {
    pub(super) name: Name,
    pub(super) target: Target,
    /// What it puts before the name of a tool.
    pub(super) prefix: &'static str,
    pub(super) daemon: Daemon,
}

/// Tells the proxies of one row apart.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(super) struct Name {
    pub(super) product: Product,
    variant: Option<&'static str>,
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.product {
            Product::Weir => "weir",
            Product::Nginx => "nginx",
            Product::Haproxy => "HAProxy",
            Product::Envoy => "Envoy",
        })?;
        (self.variant).map_or(Ok(()), |variant| write!(f, ", {variant}"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Product {
    Weir,
    Nginx,
    Haproxy,
    Envoy,
}

impl Product {
    pub(super) const fn plain(self) -> Name {
        Name {
            product: self,
            variant: None,
        }
    }

    pub(super) const fn with(self, variant: &'static str) -> Name {
        Name {
            product: self,
            variant: Some(variant),
        }
    }
}

/// A peer's settings, beyond those that it has in every row.
#[derive(Clone, Copy)]
pub(super) struct Tuning {
    pub(super) name: Name,
    /// Lines for the peer's configuration file.
    settings: &'static str,
}

/// Every proxy is sent the same token, though only weir checks it.
fn target(address: SocketAddr, upstream: &Upstream) -> Target {
    let (scheme, protocol) = match upstream.tls {
        Some(_) => ("https", Protocol::Http2 { streams: 64 }),
        None => ("http", Protocol::Http1),
    };
    Target {
        protocol,
        token: Some(TOKEN.to_owned()),
        ca_file: upstream.tls.as_ref().map(|tls| tls.cert.clone()),
        ..Target::new(format!("{scheme}://{address}/mcp"))
    }
}

/// Guards nothing but a mock, on a loopback port, for some seconds.
const TOKEN: &str = "benchmark-0123456789abcdef0123456789abcdef0";
