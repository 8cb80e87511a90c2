//! weir as an OAuth client: finding an upstream's authorization server, logging in, and keeping
//! tokens fresh.

mod authority;
mod client;
mod discovery;
mod flow;
mod grant;
mod login;

use serde::{Deserialize, Serialize};

pub use self::authority::Authority;
pub use self::client::Client;
pub use self::discovery::Challenge;
pub use self::flow::{Flow, Intent};
pub use self::grant::{GRANTS, Grant, Holder, Stored};
pub use self::login::client_metadata;
use crate::store;
use crate::wire::failure::{Failure, Kind};

/// What a grant is made under. It is stored with the tokens, so a refresh goes where they came from.
#[derive(Clone, Deserialize, Serialize)]
pub struct Terms {
    pub issuer: String,
    pub token_endpoint: String,
    pub client: Client,
    /// Sent, byte for byte, with every request about the grant.
    pub resource: Option<String>,
    pub scopes: Vec<String>,
}

fn needs_login(what: &'static str) -> Failure {
    Failure::new(Kind::NeedsLogin, what)
}

impl From<store::Error> for Failure {
    fn from(error: store::Error) -> Self {
        Self::unavailable("needs weir's state database, which cannot be used")
            .because(error)
            .no_outage()
    }
}

/// Seconds since 1970.
pub fn now() -> u64 {
    std::time::SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs()
}
