//! Values that a client carries for weir and cannot alter, nor lend to another caller. They are
//! signed, not encrypted.
//!
//! Format 1 is `weir1.` and the unpadded URL-safe Base64 of the value's fields, with line feeds
//! between them, and a tag: the keyed BLAKE3 hash of the purpose, the caller's id and the fields.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use constant_time_eq::constant_time_eq;

use crate::store::Keyring;
use crate::wire::json;

pub struct Sealer(pub Arc<Keyring>);

/// The numbers are part of the format.
#[derive(Clone, Copy)]
pub enum Purpose {
    /// The id of a server's request.
    Question = 1,
    Task = 2,
    RequestState = 3,
    /// A link to log in at, which a browser opens before it is known whose that is.
    Login = 4,
}

impl Sealer {
    /// A JSON string that stands for `fields`, of which only the last may hold a line feed.
    pub fn wrap(&self, purpose: Purpose, caller: u128, fields: &[&str]) -> String {
        let mut token = fields.join("\n").into_bytes();
        // Without a key there is no tag, and the value will not open.
        token.extend(self.tag(purpose, caller, &token).into_iter().flatten());
        format!("\"{FORMAT}{}\"", BASE64.encode(token))
    }

    /// The fields of a JSON string, if it was wrapped for this purpose and this caller.
    pub fn unwrap<const N: usize>(
        &self,
        purpose: Purpose,
        caller: u128,
        value: &str,
    ) -> Option<[String; N]> {
        let token = BASE64.decode(json::string(value)?.strip_prefix(FORMAT)?);
        let (fields, sent) = token.as_ref().ok()?.split_last_chunk::<TAG>()?;
        constant_time_eq(sent, &self.tag(purpose, caller, fields)?).then_some(())?;
        let fields = str::from_utf8(fields).ok()?.splitn(N, '\n');
        Vec::from_iter(fields.map(str::to_owned)).try_into().ok()
    }

    fn tag(&self, purpose: Purpose, caller: u128, fields: &[u8]) -> Option<[u8; TAG]> {
        let mut hasher = blake3::Hasher::new_keyed(&self.0.keys().ok()?.values);
        (hasher.update(&[purpose as u8]))
            .update(&caller.to_le_bytes())
            .update(fields);
        hasher.finalize().as_bytes().first_chunk().copied()
    }
}

pub(super) const TAG: usize = 16;
const FORMAT: &str = "weir1.";

#[cfg(test)]
impl Sealer {
    pub(super) fn with_secret(secret: &str) -> Self {
        Self(Arc::new(Keyring::new(
            Some(&crate::config::Secret::new(secret.into())),
            None,
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_of_format_1_opens_only_for_its_purpose_and_caller() {
        let sealer = Sealer::with_secret("0123456789abcdef0123456789abcdef");
        let [alice, bob] = ["alice", "bob"].map(|name| crate::auth::digest(&[name]));
        let value = sealer.wrap(Purpose::Task, alice, &["a", "b\nc"]);
        assert_eq!(value, r#""weir1.YQpiCmPR8wtSoAVl-95bNjGWeUsU""#);

        let open = |purpose, caller| sealer.unwrap(purpose, caller, &value);
        assert_eq!(
            open(Purpose::Task, alice),
            Some(["a".into(), "b\nc".into()])
        );
        assert_eq!(open(Purpose::Task, bob), None);
        assert_eq!(open(Purpose::Question, alice), None);
    }
}
