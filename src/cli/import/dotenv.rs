//! Adds to the `.env` beside the config file.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

#[derive(Clone)]
pub struct Dotenv {
    path: PathBuf,
    text: String,
    pub added: Vec<String>,
}

impl Dotenv {
    pub fn open(config: &Path) -> Result<Self> {
        let path = config.with_file_name(".env");
        let text = match fs::read_to_string(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
            text => text.with_context(|| format!("cannot read {}", path.display()))?,
        };
        Ok(Self {
            path,
            text,
            added: Vec::new(),
        })
    }

    /// Returns the variable's name: `wanted` made valid, and unlike any that is set already.
    pub fn add(&mut self, wanted: &str, value: &str) -> String {
        let stem = variable(wanted);
        let set = crate::config::parse_dotenv(&self.text);
        let mut names = (1..).map(|number| {
            if number == 1 {
                stem.clone()
            } else {
                format!("{stem}_{number}")
            }
        });
        let name = names
            .find(|name| !set.contains_key(name) && std::env::var_os(name).is_none())
            .unwrap_or_default();
        // A shell reads the first form alike.
        let quoted = match value.contains(['\'', '\n', '\\']) {
            false => format!("'{value}'"),
            true => format!(
                "\"{}\"",
                value
                    .replace('\\', r"\\")
                    .replace('"', "\\\"")
                    .replace('$', r"\$")
                    .replace('\n', r"\n")
            ),
        };
        let gap = if self.text.is_empty() || self.text.ends_with('\n') {
            ""
        } else {
            "\n"
        };
        self.text += &format!("{gap}{name}={quoted}\n");
        self.added.push_mut(name).clone()
    }

    pub fn save(&self) -> Result<()> {
        if self.added.is_empty() {
            return Ok(());
        }
        if self.path.exists() {
            fs::set_permissions(&self.path, Permissions::from_mode(0o600))?;
        }
        crate::config::replace(&self.path, &self.text)
    }
}

pub fn variable(name: &str) -> String {
    let name = name
        .to_ascii_uppercase()
        .replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
    if name.starts_with(|letter: char| letter.is_ascii_digit()) {
        format!("_{name}")
    } else {
        name
    }
}
