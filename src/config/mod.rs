//! From a TOML file to values that are valid by construction. `docs/configuration.md` has the keys.

mod caller;
mod credential;
mod issuer;
mod oauth;
mod pattern;
mod reader;
mod sandbox;
mod secret;
mod server;
#[cfg(test)]
mod tests;
mod tls;
mod transport;
mod upstream;

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub use self::caller::{Auth, Caller};
pub use self::credential::{Credential, Delivery, Supply};
pub use self::issuer::{Issuer, Match, Protection};
pub use self::oauth::{Client, GrantType, OAuth, is_scope};
pub use self::pattern::{Allow, Filter};
pub use self::reader::Report;
use self::reader::{Document, Table};
pub use self::sandbox::Sandbox;
pub use self::secret::Secret;
pub use self::server::{Listen, Server};
pub use self::tls::crypto;
pub use self::transport::{Program, Transport};
pub use self::upstream::{
    Breaker, HttpVersion, Isolation, Lifecycle, Link, Upstream, is_name_byte,
};

pub struct Config {
    pub server: Server,
    pub auth: Auth,
    pub budget: Budget,
    pub upstreams: Vec<Arc<Upstream>>,
}

impl Config {
    /// Reads the file and all that it names. The config is absent if the report has an error.
    pub fn load(path: &Path, purpose: Purpose) -> (Option<Self>, Report) {
        let text = match fs::read_to_string(path) {
            Ok(text) => text,
            Err(error) => return (None, Report::unreadable(path, &error)),
        };
        Self::parse(path, &text, purpose)
    }

    /// Reads `text` as if it were the file at `path`.
    pub fn parse(path: &Path, text: &str, purpose: Purpose) -> (Option<Self>, Report) {
        let document = Document::new(path, text, purpose);
        let config = document.read(Self::read);
        let report = document.into_report();
        (config.filter(|_| !report.has_errors()), report)
    }

    fn read(root: &mut Table<'_>) -> Self {
        let server = root.section("server", Server::read);
        let budget = root.section("budget", Budget::read);
        let link = Link::new(root.section("dns", read_name_servers));
        let auth = Auth::read(root, &server, &link);
        let credentials = credential::Context::read(root, &server, &auth);
        let upstreams = upstream::read_all(root, link, &credentials);
        sandbox::check(root.document(), &server);
        root.unsupported("admin");
        Self {
            server,
            auth,
            budget,
            upstreams,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// A secret that is not set is only a warning, since the check may run elsewhere.
    Check,
    Serve,
    /// For one client at the other end of a pipe, who needs no other caller's token.
    Stdio,
    /// For work on the stored tokens, which needs the secret that seals them and no caller's token.
    Login,
}

#[derive(Clone, Copy)]
pub struct Budget {
    pub bytes: usize,
    pub request_bytes: usize,
    pub wait: Duration,
}

impl Budget {
    fn read(table: &mut Table<'_>) -> Self {
        let mut size = |key| table.get(key).and_then(|field| field.size(MIB..=1 << 40));
        Self {
            bytes: size("bytes").unwrap_or(256 * MIB) as usize,
            request_bytes: size("request_bytes").unwrap_or(256 * MIB) as usize,
            wait: (table.get("wait").and_then(|field| field.delay()))
                .unwrap_or(Duration::from_secs(1)),
        }
    }
}

fn read_name_servers(table: &mut Table<'_>) -> Vec<SocketAddr> {
    table
        .list("servers", |field| {
            let text = field.string()?;
            let address = text
                .parse()
                .or_else(|_| text.parse().map(|ip| SocketAddr::new(ip, 53)));
            field.require(
                address.ok(),
                r#"is not an IP address; write "10.0.0.2" or "10.0.0.2:53""#,
            )
        })
        .unwrap_or_default()
}

const MIB: u64 = 1024 * 1024;
