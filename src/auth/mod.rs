//! Who is calling, and from where.

mod origin;
mod session;

use std::collections::HashMap;
use std::sync::Arc;

pub use self::origin::{Exposure, Origins};
pub use self::session::{ClientSession, Sealer};
use crate::config::{self, Allow, Config};

pub struct Caller {
    pub name: String,
    /// Derived from the name, so it is the same after a reload and on every replica.
    pub id: u128,
    pub allow: Allow,
}

impl Caller {
    fn new(name: &str, allow: Allow) -> Arc<Self> {
        let mut id = [0; 16];
        blake3::Hasher::new()
            .update(name.as_bytes())
            .finalize_xof()
            .fill(&mut id);
        Arc::new(Self {
            name: name.to_owned(),
            id: u128::from_le_bytes(id),
            allow,
        })
    }
}

pub struct Callers {
    /// Only digests are compared, and those in constant time, so timing tells nothing of a token.
    by_digest: HashMap<blake3::Hash, Arc<Caller>, ahash::RandomState>,
    anonymous: Option<Arc<Caller>>,
    are_alike: bool,
}

#[derive(Debug, PartialEq)]
pub enum Denial {
    NoToken,
    BadToken,
}

impl Callers {
    pub fn new(config: &Config) -> Self {
        let entry = |caller: &config::Caller| {
            let digest = blake3::hash(caller.token.expose().as_bytes());
            (digest, Caller::new(&caller.name, caller.allow.clone()))
        };
        Self {
            by_digest: config.callers.iter().map(entry).collect(),
            anonymous: (config.anonymous)
                .then(|| Caller::new(config::Caller::ANONYMOUS, Allow::default())),
            are_alike: config
                .callers
                .iter()
                .all(|caller| caller.allow.is_unrestricted()),
        }
    }

    /// From an `Authorization` header. A wrong token is refused even where none is needed.
    #[inline]
    pub fn identify(&self, authorization: Option<&[u8]>) -> Result<&Arc<Caller>, Denial> {
        let Some(authorization) = authorization else {
            return self.anonymous.as_ref().ok_or(Denial::NoToken);
        };
        match authorization.split_at_checked("bearer ".len()) {
            Some((scheme, token)) if scheme.eq_ignore_ascii_case(b"bearer ") => self
                .by_digest
                .get(&blake3::hash(token.trim_ascii()))
                .ok_or(Denial::BadToken),
            _ => Err(Denial::BadToken),
        }
    }

    /// Whether every caller sees the same.
    pub fn are_alike(&self) -> bool {
        self.are_alike
    }
}
