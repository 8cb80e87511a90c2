//! Values that a client carries for weir and cannot alter, nor lend to another caller. They are
//! signed, not encrypted.
//!
//! Format 1 is `weir1.` and the unpadded URL-safe Base64 of the value's fields, with line feeds
//! between them, and a tag: the keyed BLAKE3 hash of the purpose, the caller's id and the fields.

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

pub struct Sealer {
    keys: OnceLock<Keys>,
    /// Absent if nothing needs to outlive this process.
    state_dir: Option<PathBuf>,
}

/// The numbers are part of the format.
#[derive(Clone, Copy)]
pub enum Purpose {
    /// The id of a server's request.
    Question = 1,
    Task = 2,
    RequestState = 3,
}

impl Sealer {
    pub fn new(server: &Server) -> Self {
        let keys = (server.secret.as_ref()).map(|secret| Keys::new(secret.expose()));
        Self {
            keys: keys.map_or_else(OnceLock::new, OnceLock::from),
            state_dir: server.state_dir.clone(),
        }
    }

    /// A JSON string that stands for `fields`, of which only the last may hold a line feed.
    pub fn wrap(&self, purpose: Purpose, caller: &Caller, fields: &[&str]) -> String {
        let mut token = fields.join("\n").into_bytes();
        // Without a key there is no tag, and the value will not open.
        token.extend(self.tag(purpose, caller, &token).into_iter().flatten());
        format!("\"{FORMAT}{}\"", BASE64.encode(token))
    }

    /// The fields of a JSON string, if it was wrapped for this purpose and this caller.
    pub fn unwrap<const N: usize>(
        &self,
        purpose: Purpose,
        caller: &Caller,
        value: &str,
    ) -> Option<[String; N]> {
        let token = BASE64.decode(json::string(value)?.strip_prefix(FORMAT)?);
        let (fields, sent) = token.as_ref().ok()?.split_last_chunk::<TAG>()?;
        constant_time_eq(sent, &self.tag(purpose, caller, fields)?).then_some(())?;
        let fields = str::from_utf8(fields).ok()?.splitn(N, '\n');
        Vec::from_iter(fields.map(str::to_owned)).try_into().ok()
    }

    /// Without a configured secret, the first to need a key waits for the disk.
    pub(super) fn keys(&self) -> io::Result<&Keys> {
        if let Some(keys) = self.keys.get() {
            return Ok(keys);
        }
        let stored = self.state_dir.as_ref().and_then(|state_dir| {
            let warn = |error: io::Error| {
                tracing::warn!(
                    path = state_dir.to_str(),
                    reason = error.to_string(),
                    "cannot keep a secret in state_dir, so sessions will end with this process; set server.secret_env"
                );
            };
            stored_secret(state_dir).map_err(warn).ok()
        });
        let secret = match stored {
            Some(secret) => secret,
            None => BASE64.encode(random::<32>()?),
        };
        Ok(self.keys.get_or_init(|| Keys::new(&secret)))
    }

    fn tag(&self, purpose: Purpose, caller: &Caller, fields: &[u8]) -> Option<[u8; TAG]> {
        let mut hasher = blake3::Hasher::new_keyed(&self.keys().ok()?.values);
        (hasher.update(&[purpose as u8]))
            .update(&caller.id.to_le_bytes())
            .update(fields);
        hasher.finalize().as_bytes().first_chunk().copied()
    }
}

pub(super) struct Keys {
    pub sessions: [u8; 32],
    values: [u8; 32],
}

impl Keys {
    fn new(secret: &str) -> Self {
        Self {
            sessions: blake3::derive_key("weir 2026-12-25 session id", secret.as_bytes()),
            values: blake3::derive_key("weir 2026-12-25 sealed value", secret.as_bytes()),
        }
    }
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

pub(super) fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(io::Error::other)?;
    Ok(bytes)
}

pub(super) const TAG: usize = 16;
const FORMAT: &str = "weir1.";
/// Names the format of the file. The whole line is the secret, as `secret_env` would hold it.
const SECRET_PREFIX: &str = "weir1-";

#[cfg(test)]
impl Sealer {
    pub(super) fn with_secret(secret: &str) -> Self {
        Self {
            keys: Keys::new(secret).into(),
            state_dir: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Allow;

    #[test]
    fn a_value_of_format_1_opens_only_for_its_purpose_and_caller() {
        let sealer = Sealer::with_secret("0123456789abcdef0123456789abcdef");
        let [alice, bob] = ["alice", "bob"].map(|name| Caller::new(name, Allow::default()));
        let value = sealer.wrap(Purpose::Task, &alice, &["a", "b\nc"]);
        assert_eq!(value, r#""weir1.YQpiCmPR8wtSoAVl-95bNjGWeUsU""#);

        let open = |purpose, caller| sealer.unwrap(purpose, caller, &value);
        assert_eq!(
            open(Purpose::Task, &alice),
            Some(["a".into(), "b\nc".into()])
        );
        assert_eq!(open(Purpose::Task, &bob), None);
        assert_eq!(open(Purpose::Question, &alice), None);
    }
}
