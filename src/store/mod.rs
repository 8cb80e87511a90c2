//! What outlives a process: rows in a [`Store`], sealed by a [`Vault`].

pub mod cipher;
mod fleet;
mod keyring;
mod sqlite;
#[cfg(test)]
mod tests;
mod vault;

use std::time::Duration;

use async_trait::async_trait;

pub use self::fleet::Fleet;
pub use self::keyring::{Keyring, make_private_directory, random};
pub use self::vault::{Entry, Table, Vault};

/// Rows of bytes under a table and a key, which several processes may share.
#[async_trait]
pub trait Store: Send + Sync {
    async fn get(&self, table: &str, key: &str) -> Result<Option<Row>, Error>;

    /// Those that start with `prefix`, in order.
    async fn keys(&self, table: &str, prefix: &str) -> Result<Vec<String>, Error>;

    /// Writes, or with `None` deletes, if the row is as `expected`. Returns whether it was.
    async fn swap(
        &self,
        table: &str,
        key: &str,
        expected: Expect,
        new: Option<New>,
    ) -> Result<bool, Error>;
}

pub struct Row {
    pub version: Version,
    pub value: Vec<u8>,
}

pub struct New {
    pub row: Row,
    /// After it, the row is absent.
    pub lifetime: Option<Duration>,
}

/// Drawn at random for each write, so that a row that was deleted and written again has another.
pub type Version = i64;

#[derive(Clone, Copy)]
pub enum Expect {
    Anything,
    Absent,
    Version(Version),
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    #[error("the state database has format {0}, from a later version of weir")]
    TooNew(i64),
    #[error("the store cannot be reached: {0}")]
    Unreachable(String),
    #[error("what is stored was sealed under another secret")]
    Unreadable,
}
