//! A legacy client's session id is a sealed token, not a key into a table. So any replica that has
//! the secret serves it, and clients that never say goodbye cost nothing.
//!
//! Format 1 is the unpadded URL-safe Base64 of 36 bytes:
//!
//! | Bytes | Hold |
//! |-|-|
//! | 1 | the format, 1 |
//! | 1 | the revision: 0 for 2024-11-05, and so on |
//! | 2 | the bits of [`Capabilities`], little-endian |
//! | 16 | a random nonce |
//! | 16 | the keyed BLAKE3 hash of all that and the caller's id, cut short |

use std::io;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use constant_time_eq::constant_time_eq;

use super::Caller;
use super::seal::Sealer;
use crate::store::random;
use crate::wire::capabilities::Capabilities;
use crate::wire::revision::Revision;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClientSession {
    pub revision: Revision,
    pub capabilities: Capabilities,
    pub nonce: u128,
}

/// A number that nobody can guess.
pub fn nonce() -> io::Result<u128> {
    random().map(u128::from_le_bytes)
}

impl Sealer {
    pub fn seal(&self, session: &ClientSession, caller: &Caller) -> io::Result<String> {
        let mut token = vec![FORMAT, session.revision as u8];
        token.extend(session.capabilities.0.to_le_bytes());
        token.extend(session.nonce.to_le_bytes());
        token.extend_from_slice(&tag(&self.0.keys()?.sessions, &token, caller).as_bytes()[..TAG]);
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
        self.0.all().find(|keys| {
            constant_time_eq(sent, &tag(&keys.sessions, fields, caller).as_bytes()[..TAG])
        })?;
        Some(ClientSession {
            revision: Revision::ALL
                .into_iter()
                .find(|known| *known as u8 == revision)?,
            capabilities: Capabilities(u16::from_le_bytes([low, high])),
            nonce: u128::from_le_bytes(nonce),
        })
    }
}

fn tag(key: &[u8; 32], fields: &[u8], caller: &Caller) -> blake3::Hash {
    let mut message = [0; FIELDS + 16];
    message[..FIELDS].copy_from_slice(fields);
    message[FIELDS..].copy_from_slice(&caller.id.to_le_bytes());
    blake3::keyed_hash(key, &message)
}

const FORMAT: u8 = 1;
const FIELDS: usize = 20;
const TAG: usize = 16;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Allow;

    fn sealer(secret: &str) -> Sealer {
        Sealer::with_secret(secret)
    }

    const SESSION: ClientSession = ClientSession {
        revision: Revision::V2025_06_18,
        capabilities: Capabilities(0b101),
        nonce: 7,
    };

    #[test]
    fn format_1_stays_readable() {
        let id = "AQIFAAcAAAAAAAAAAAAAAAAAAADqGFpyVYUvsF4f-qm0jazu";
        let caller = Caller::named("ci", Allow::default());
        assert_eq!(sealer("secret").seal(&SESSION, &caller).unwrap(), id);
        assert_eq!(sealer("secret").open(id.as_bytes(), &caller), Some(SESSION));
    }

    #[test]
    fn any_change_breaks_the_seal() {
        let [caller, other] = ["ci", "other"].map(|name| Caller::named(name, Allow::default()));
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
