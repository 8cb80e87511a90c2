//! Who is calling, and from where.

mod origin;
mod seal;
mod session;

use std::collections::HashMap;
use std::sync::Arc;

pub use self::origin::{Exposure, Origins};
pub use self::seal::{Purpose, Sealer};
pub use self::session::{ClientSession, nonce};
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
    by_id: HashMap<u128, Arc<Caller>, ahash::RandomState>,
    anonymous: Option<Arc<Caller>>,
    only: Option<Arc<Caller>>,
    are_alike: bool,
}

#[derive(Debug, PartialEq)]
pub enum Denial {
    NoToken,
    BadToken,
}

impl Callers {
    pub fn new(config: &Config) -> Self {
        let anonymous =
            (config.anonymous).then(|| Caller::new(config::Caller::ANONYMOUS, Allow::default()));
        let mut by_id: HashMap<_, _, _> = anonymous
            .iter()
            .map(|caller| (caller.id, caller.clone()))
            .collect();
        let mut by_digest = HashMap::default();
        for config in &config.callers {
            let caller = Caller::new(&config.name, config.allow.clone());
            let digest =
                (config.token.as_ref()).map(|token| blake3::hash(token.expose().as_bytes()));
            by_digest.extend(digest.map(|digest| (digest, caller.clone())));
            by_id.insert(caller.id, caller);
        }
        Self {
            only: by_id.values().next().filter(|_| by_id.len() == 1).cloned(),
            by_id,
            by_digest,
            anonymous,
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

    pub fn by_id(&self, id: u128) -> Option<&Arc<Caller>> {
        self.by_id.get(&id)
    }

    /// The caller, if there is only one.
    pub fn only(&self) -> Option<&Arc<Caller>> {
        self.only.as_ref()
    }

    /// Whether every caller sees the same.
    pub fn are_alike(&self) -> bool {
        self.are_alike
    }
}
