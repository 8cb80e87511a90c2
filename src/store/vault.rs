//! Values that rest encrypted, and open only in the row that they were written to.
//!
//! Format 1 is the byte 1, a random nonce of 12 bytes, and the value's JSON under
//! ChaCha20-Poly1305, with the table's name, a NUL and the key as associated data.

use std::io;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::sqlite::Sqlite;
use super::{Error, Expect, Keyring, New, Row, Store, Version, random};
use crate::config::Server;

pub struct Vault {
    pub keyring: Arc<Keyring>,
    store: Box<dyn Store>,
}

/// The rows that hold a `T`.
pub struct Table<T> {
    name: &'static str,
    lifetime: Option<Duration>,
    value: PhantomData<fn() -> T>,
}

impl<T> Table<T> {
    pub const fn new(name: &'static str, lifetime: Option<Duration>) -> Self {
        Self {
            name,
            lifetime,
            value: PhantomData,
        }
    }
}

pub struct Entry<T> {
    pub version: Version,
    /// Absent if it was sealed under another secret, or is damaged.
    pub value: Option<T>,
}

impl Vault {
    pub fn new(server: &Server) -> Self {
        Self {
            keyring: Arc::new(Keyring::new(
                server.secret.as_ref(),
                server.state_dir.clone(),
            )),
            store: Box::new(Sqlite::new(server.state_dir.clone())),
        }
    }

    pub async fn get<T: DeserializeOwned>(
        &self,
        table: &Table<T>,
        key: &str,
    ) -> Result<Option<Entry<T>>, Error> {
        let row = self.store.get(table.name, key).await?;
        Ok(row.map(|row| self.open(table, key, row)))
    }

    pub async fn list<T: DeserializeOwned>(
        &self,
        table: &Table<T>,
        prefix: &str,
    ) -> Result<Vec<(String, Entry<T>)>, Error> {
        let open = |(key, row): (String, Row)| {
            let entry = self.open(table, &key, row);
            (key, entry)
        };
        Ok(self
            .store
            .list(table.name, prefix)
            .await?
            .into_iter()
            .map(open)
            .collect())
    }

    /// Returns the new version, unless the row was not as `expected`.
    pub async fn put<T: Serialize>(
        &self,
        table: &Table<T>,
        key: &str,
        expected: Expect,
        value: &T,
    ) -> Result<Option<Version>, Error> {
        let (nonce, version) = (random::<NONCE_LEN>()?, Version::from_le_bytes(random()?));
        let mut sealed = serde_json::to_vec(value).map_err(io::Error::other)?;
        (self.key()?)
            .seal_in_place_append_tag(
                Nonce::assume_unique_for_key(nonce),
                place(table.name, key),
                &mut sealed,
            )
            .map_err(|_| io::Error::other("the value is too long to seal"))?;
        let new = New {
            row: Row {
                version,
                value: [&[FORMAT][..], &nonce, &sealed].concat(),
            },
            lifetime: table.lifetime,
        };
        Ok(self
            .store
            .swap(table.name, key, expected, Some(new))
            .await?
            .then_some(version))
    }

    /// Returns whether the row was as `expected`.
    pub async fn delete<T>(
        &self,
        table: &Table<T>,
        key: &str,
        expected: Expect,
    ) -> Result<bool, Error> {
        self.store.swap(table.name, key, expected, None).await
    }

    /// Of all who try, in any process, one gets the value.
    pub async fn take<T: DeserializeOwned>(
        &self,
        table: &Table<T>,
        key: &str,
    ) -> Result<Option<T>, Error> {
        let Some(Entry { version, value }) = self.get(table, key).await? else {
            return Ok(None);
        };
        let is_ours = self.delete(table, key, Expect::Version(version)).await?;
        Ok(value.filter(|_| is_ours))
    }

    fn open<T: DeserializeOwned>(&self, table: &Table<T>, key: &str, mut row: Row) -> Entry<T> {
        let mut open = || {
            let (&mut [FORMAT, nonce @ ..], sealed) =
                row.value.split_first_chunk_mut::<{ 1 + NONCE_LEN }>()?
            else {
                return None;
            };
            let nonce = Nonce::assume_unique_for_key(nonce);
            serde_json::from_slice(
                self.key()
                    .ok()?
                    .open_in_place(nonce, place(table.name, key), sealed)
                    .ok()?,
            )
            .ok()
        };
        Entry {
            value: open(),
            version: row.version,
        }
    }

    fn key(&self) -> io::Result<LessSafeKey> {
        let key = UnboundKey::new(&CHACHA20_POLY1305, &self.keyring.keys()?.rows);
        key.map(LessSafeKey::new)
            .map_err(|_| io::Error::other("the key has the wrong length"))
    }
}

fn place(table: &str, key: &str) -> Aad<String> {
    Aad::from(format!("{table}\0{key}"))
}

const FORMAT: u8 = 1;

#[cfg(test)]
mod tests {
    use base64::prelude::{BASE64_STANDARD, Engine};

    use super::*;
    use crate::config::Secret;

    const WORDS: Table<String> = Table::new("words", None);

    fn vault(secret: &str) -> Vault {
        Vault {
            keyring: Arc::new(Keyring::new(Some(&Secret::new(secret.into())), None)),
            store: Box::new(Sqlite::new(None)),
        }
    }

    #[test]
    fn a_value_of_format_1_opens_only_under_its_secret_and_in_its_row() {
        let value = BASE64_STANDARD
            .decode("AY+30UJfleNqKnDQHeA3TT1vmTxYqnllozr0+u3U2fGyDYAn")
            .unwrap();
        let open = |secret, table: &Table<String>, key| {
            let row = Row {
                version: 0,
                value: value.clone(),
            };
            vault(secret).open(table, key, row).value
        };
        assert_eq!(open("secret", &WORDS, "k").as_deref(), Some("hello"));
        assert_eq!(open("another", &WORDS, "k"), None);
        assert_eq!(open("secret", &WORDS, "l"), None);
        assert_eq!(open("secret", &Table::new("other", None), "k"), None);
    }

    #[tokio::test]
    async fn each_write_has_its_own_nonce_and_a_value_is_taken_once() {
        let (vault, mut sealed) = (vault("secret"), Vec::new());
        for _ in 0..2 {
            vault
                .put(&WORDS, "k", Expect::Anything, &"hello".into())
                .await
                .unwrap();
            sealed.push(vault.store.get("words", "k").await.unwrap().unwrap().value);
        }
        assert_ne!(sealed[0], sealed[1]);
        let (one, other) = tokio::join!(vault.take(&WORDS, "k"), vault.take(&WORDS, "k"));
        assert_eq!(
            Vec::from_iter(one.unwrap().into_iter().chain(other.unwrap())),
            ["hello"]
        );
    }
}
