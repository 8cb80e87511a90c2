//! A legacy client's session id is a sealed token, not a key into a table. So any replica that has
//! the secret serves it, and clients that never say goodbye cost nothing.
//!
//! Format 1 is the unpadded URL-safe Base64 of 36 bytes:
//!
//! | Bytes | Hold |
//! |-|-|
//! | 1 | the format, 1 |
//! | 1 | the revision: 0 for 2024-11-05, and so on |
//! | 2 | one bit for each of [`CAPABILITIES`], little-endian |
//! | 16 | a random nonce |
//! | 16 | the keyed BLAKE3 hash of all that and the caller's id, cut short |

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use constant_time_eq::constant_time_eq;

use super::Caller;
use crate::config::Server;
use crate::wire::json;
use crate::wire::revision::Revision;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClientSession {
    pub revision: Revision,
    capabilities: u16,
    pub nonce: u128,
}

impl ClientSession {
    /// `capabilities` is the JSON that the client declared.
    pub fn new(revision: Revision, capabilities: &str) -> io::Result<Self> {
        let declared = |(bit, path): (usize, &&[&str])| {
            u16::from(json::get(capabilities, path).is_some()) << bit
        };
        Ok(Self {
            revision,
            capabilities: CAPABILITIES.iter().enumerate().map(declared).sum(),
            nonce: u128::from_le_bytes(random()?),
        })
    }
}

pub struct Sealer {
    key: OnceLock<[u8; 32]>,
    state_dir: PathBuf,
}

impl Sealer {
    pub fn new(server: &Server) -> Self {
        let key = server
            .secret
            .as_ref()
            .map(|secret| derive_key(secret.expose()));
        Self {
            key: key.map_or_else(OnceLock::new, OnceLock::from),
            state_dir: server.state_dir.clone(),
        }
    }

    pub fn seal(&self, session: &ClientSession, caller: &Caller) -> io::Result<String> {
        let mut token = vec![FORMAT, session.revision as u8];
        token.extend(session.capabilities.to_le_bytes());
        token.extend(session.nonce.to_le_bytes());
        token.extend_from_slice(&tag(self.key()?, &token, caller).as_bytes()[..TAG]);
        Ok(BASE64.encode(token))
    }

    /// `None` unless it was sealed for this caller under this secret.
    pub fn open(&self, id: &[u8], caller: &Caller) -> Option<ClientSession> {
        let mut token = [0; FIELDS + TAG];
        BASE64
            .decode_slice(id, &mut token)
            .ok()
            .filter(|size| *size == FIELDS + TAG)?;
        let (fields, sent) = token.split_first_chunk::<FIELDS>()?;
        let [FORMAT, revision, low, high, nonce @ ..] = *fields else {
            return None;
        };
        constant_time_eq(
            sent,
            &tag(self.key().ok()?, fields, caller).as_bytes()[..TAG],
        )
        .then_some(())?;
        Some(ClientSession {
            revision: Revision::ALL
                .into_iter()
                .find(|known| *known as u8 == revision)?,
            capabilities: u16::from_le_bytes([low, high]),
            nonce: u128::from_le_bytes(nonce),
        })
    }

    /// The first legacy client of a weir without a configured secret waits for the disk.
    fn key(&self) -> io::Result<&[u8; 32]> {
        if let Some(key) = self.key.get() {
            return Ok(key);
        }
        let secret = match stored_secret(&self.state_dir) {
            Ok(secret) => secret,
            Err(error) => {
                tracing::warn!(
                    path = self.state_dir.to_str(),
                    reason = error.to_string(),
                    "cannot keep a secret in state_dir, so sessions will end with this process; set server.secret_env"
                );
                BASE64.encode(random::<32>()?)
            }
        };
        Ok(self.key.get_or_init(|| derive_key(&secret)))
    }
}

fn tag(key: &[u8; 32], fields: &[u8], caller: &Caller) -> blake3::Hash {
    let mut message = [0; FIELDS + 16];
    message[..FIELDS].copy_from_slice(fields);
    message[FIELDS..].copy_from_slice(&caller.id.to_le_bytes());
    blake3::keyed_hash(key, &message)
}

fn derive_key(secret: &str) -> [u8; 32] {
    blake3::derive_key("weir 2026-12-25 session id", secret.as_bytes())
}

/// Reads the generated secret, or makes it. Of two that race, both end up with the first one's.
fn stored_secret(state_dir: &Path) -> io::Result<String> {
    let path = state_dir.join("secret");
    if !path.try_exists()? {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(state_dir)?;
        let mut file = tempfile::NamedTempFile::new_in(state_dir)?;
        writeln!(file, "{SECRET_PREFIX}{}", BASE64.encode(random::<32>()?))?;
        file.as_file().sync_all()?;
        match file.persist_noclobber(&path) {
            Err(failed) if failed.error.kind() != io::ErrorKind::AlreadyExists => {
                return Err(failed.error);
            }
            _ => {}
        }
    }
    let secret = fs::read_to_string(&path)?
        .trim_start_matches('\u{feff}')
        .trim()
        .to_owned();
    match secret.starts_with(SECRET_PREFIX) && secret.len() >= 32 {
        true => Ok(secret),
        false => Err(io::Error::other(
            "the file `secret` is damaged, or from a later version of weir",
        )),
    }
}

fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(io::Error::other)?;
    Ok(bytes)
}

/// What a client may declare. New ones go at the end.
const CAPABILITIES: &[&[&str]] = &[
    &["roots"],
    &["roots", "listChanged"],
    &["sampling"],
    &["sampling", "context"],
    &["sampling", "tools"],
    &["elicitation"],
    &["elicitation", "form"],
    &["elicitation", "url"],
    &["tasks"],
    &["extensions", "io.modelcontextprotocol/ui"],
];
const FORMAT: u8 = 1;
const FIELDS: usize = 20;
const TAG: usize = 16;
/// Names the format of the file. The whole line is the secret, as `secret_env` would hold it.
const SECRET_PREFIX: &str = "weir1-";

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Allow;

    fn sealer(secret: &str) -> Sealer {
        Sealer {
            key: derive_key(secret).into(),
            state_dir: PathBuf::new(),
        }
    }

    const SESSION: ClientSession = ClientSession {
        revision: Revision::V2025_06_18,
        capabilities: 0b101,
        nonce: 7,
    };

    #[test]
    fn format_1_stays_readable() {
        let id = "AQIFAAcAAAAAAAAAAAAAAAAAAADqGFpyVYUvsF4f-qm0jazu";
        let caller = Caller::new("ci", Allow::default());
        assert_eq!(sealer("secret").seal(&SESSION, &caller).unwrap(), id);
        assert_eq!(sealer("secret").open(id.as_bytes(), &caller), Some(SESSION));
    }

    #[test]
    fn any_change_breaks_the_seal() {
        let [caller, other] = ["ci", "other"].map(|name| Caller::new(name, Allow::default()));
        let id = sealer("secret")
            .seal(&SESSION, &caller)
            .unwrap()
            .into_bytes();
        assert_eq!(sealer("secret").open(&id, &other), None);
        assert_eq!(sealer("another").open(&id, &caller), None);
        for index in 0..id.len() {
            let mut changed = id.clone();
            changed[index] = if id[index] == b'A' { b'B' } else { b'A' };
            assert_eq!(sealer("secret").open(&changed, &caller), None);
            assert_eq!(sealer("secret").open(&id[..index], &caller), None);
        }
    }
}
