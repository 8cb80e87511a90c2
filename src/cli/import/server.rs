//! One server of a client's file, as the keys of an `[[upstream]]`.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};
use url::Url;

use super::dotenv::{self, Dotenv};

pub struct Converted {
    pub keys: Map<String, Value>,
    /// What the person should know, or has yet to do.
    pub notes: Vec<String>,
}

/// The first of these members, in any letter case.
pub fn member<'a>(object: &'a Value, names: &[&str]) -> Option<&'a Value> {
    let mut members = object.as_object()?.iter();
    members
        .find(|(key, value)| {
            !value.is_null() && names.iter().any(|name| name.eq_ignore_ascii_case(key))
        })
        .map(|(_, value)| value)
}

/// `file` is the client's.
pub fn convert(name: &str, server: &Value, file: &Path, dotenv: &mut Dotenv) -> Result<Converted> {
    let is = |key, value: bool| member(server, &[key]) == Some(&value.into());
    ensure!(
        !is("disabled", true) && !is("enabled", false),
        "it is disabled"
    );
    let mut draft = Draft {
        name,
        file,
        dotenv,
        keys: json!({ "name": name }),
        notes: Vec::new(),
    };
    let mut line = Vec::from_iter(member(server, &["command"]).map(text));
    match member(server, &["args"])
        .and_then(Value::as_array)
        .filter(|args| !args.is_empty())
    {
        Some(args) => line.extend(args.iter().map(text)),
        // Cursor takes a whole command line there.
        None if line.iter().all(|text| crate::config::is_command_line(text)) => {
            line = line
                .concat()
                .split_whitespace()
                .map(str::to_owned)
                .collect()
        }
        None => {}
    }
    let env = pairs(server, "env");
    match (
        member(server, &["url", "serverUrl", "httpUrl"]),
        line.iter()
            .position(|word| word.split('@').next() == Some("mcp-remote")),
    ) {
        (Some(url), _) => {
            draft.remote(&text(url), pairs(server, "headers"))?;
            if member(server, &["type", "transport"])
                .is_some_and(|kind| text(kind).eq_ignore_ascii_case("sse"))
            {
                draft.keys["transport"] = "sse".into();
            }
        }
        (None, Some(at)) => draft.unwrap(&line[at + 1..], &env)?,
        (None, None) => draft.program(&line, env, member(server, &["cwd"]).map(text))?,
    }
    let hidden = member(server, &["disabledTools", "excludeTools", "includeTools"]);
    if hidden.is_some_and(|tools| *tools != json!([])) {
        draft.notes.push(
            "its choice of tools is not copied, so all are exposed; set `expose_tools`".into(),
        );
    }
    if member(server, &["envFile"]).is_some() {
        draft.notes.push(
            "its envFile is not read: copy what it needs to .env, and name that in `env_allowlist`"
                .into(),
        );
    }
    Ok(Converted {
        keys: serde_json::from_value(draft.keys)?,
        notes: draft.notes,
    })
}

struct Draft<'a> {
    name: &'a str,
    file: &'a Path,
    dotenv: &'a mut Dotenv,
    keys: Value,
    notes: Vec<String>,
}

impl Draft<'_> {
    fn remote(&mut self, url: &str, headers: Vec<(String, String)>) -> Result<()> {
        let parsed = Url::parse(&self.expand(url.trim())?).context("its URL is not valid")?;
        self.keys["url"] = self.expand(url.trim())?.into();
        if matches!(parsed.scheme(), "http" | "ws")
            && !matches!(parsed.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"))
        {
            self.keys["allow_http"] = true.into();
            self.notes
                .push("its URL is not encrypted, so `allow_http` is set".into());
        }
        if parsed.query_pairs().any(|(key, _)| sounds_secret(&key)) {
            self.notes
                .push("its URL seems to hold a key, which stays in the config file".into());
        }
        let mut credential = json!({});
        for (header, value) in headers {
            match value.trim().split_once(' ') {
                Some((scheme, token))
                    if header.eq_ignore_ascii_case("authorization")
                        && scheme.eq_ignore_ascii_case("bearer") =>
                {
                    credential["bearer_token_env"] = self.secret("TOKEN", token.trim())?.into();
                }
                _ if header.eq_ignore_ascii_case("authorization") => {
                    bail!("its Authorization header is not a bearer token")
                }
                _ if ["accept", "content-type"].contains(&&*header.to_lowercase()) => {}
                _ => {
                    credential["headers"][&header] =
                        json!({ "env": self.secret(&header, value.trim())? })
                }
            }
        }
        match (
            credential.get("headers"),
            credential.get("bearer_token_env"),
        ) {
            (Some(_), _) => self.keys["credential"] = credential,
            (None, Some(variable)) => self.keys["bearer_token_env"] = variable.clone(),
            (None, None) => {}
        }
        Ok(())
    }

    /// `args` are those of `mcp-remote`, whose headers may name variables of `env`.
    fn unwrap(&mut self, args: &[String], env: &[(String, String)]) -> Result<()> {
        let url = args
            .iter()
            .find(|word| word.starts_with("http"))
            .context("its mcp-remote has no URL")?;
        let fill = |value: &str| {
            env.iter().fold(value.to_owned(), |value, (name, given)| {
                value.replace(&format!("${{{name}}}"), given)
            })
        };
        let headers = args
            .windows(2)
            .filter(|pair| pair[0] == "--header")
            .filter_map(|pair| pair[1].split_once(':'));
        let headers: Vec<_> = headers
            .map(|(name, value)| (name.trim().to_owned(), fill(value)))
            .collect();
        self.notes.push(match headers.is_empty() {
            true => format!("mcp-remote is not needed. If it had you log in: `weir upstream set {0} 'oauth={{}}'`, then `weir login {0}`", self.name),
            false => "mcp-remote is not needed".into(),
        });
        self.remote(&fill(url), headers)
    }

    fn program(
        &mut self,
        line: &[String],
        env: Vec<(String, String)>,
        cwd: Option<String>,
    ) -> Result<()> {
        let line = line
            .iter()
            .map(|word| self.expand(word))
            .collect::<Result<Vec<_>>>()?;
        let (command, args) = line
            .split_first()
            .context("it has neither a command nor a URL")?;
        ensure!(
            Path::new(command).file_name() != Some("weir".as_ref()),
            "it is weir itself"
        );
        (self.keys["command"], self.keys["args"]) = (json!(command), json!(args));
        // These download the server on their first run.
        if ["npx", "uvx", "docker"]
            .iter()
            .any(|name| Path::new(command).ends_with(name))
        {
            self.keys["timeout"]["discover"] = "1m".into();
        }
        if let Some(cwd) = cwd {
            self.keys["cwd"] = self.expand(&cwd)?.into();
        }
        let is_secret = |word: &String| {
            (word.starts_with("--") && sounds_secret(word))
                || word
                    .split_once('=')
                    .is_some_and(|(name, _)| sounds_secret(name))
                || Url::parse(word).is_ok_and(|url| url.password().is_some())
        };
        if args.iter().any(is_secret) {
            self.notes
                .push("its arguments seem to hold a secret, which stays in the config file".into());
        }
        for (variable, value) in env {
            // A value is taken for a secret unless its name says otherwise.
            let is_plain = !sounds_secret(&variable)
                && PLAIN
                    .iter()
                    .any(|end| variable.to_uppercase().ends_with(end));
            match self.expand(&value) {
                Ok(value) if is_plain || value.is_empty() => {
                    self.keys["env"][&variable] = value.into()
                }
                _ if value.contains('\n') => {
                    bail!("its variable {variable} has several lines; put that in a file")
                }
                _ => {
                    self.keys["credential"]["env"][&variable] =
                        json!({ "env": self.secret(&variable, &value)? })
                }
            }
        }
        Ok(())
    }

    /// Returns the variable that has the value, or is to.
    fn secret(&mut self, purpose: &str, value: &str) -> Result<String> {
        let own = dotenv::variable(&format!("{}_{purpose}", self.name));
        let Some(reference) = value
            .strip_prefix("${")
            .and_then(|rest| rest.strip_suffix('}'))
            .filter(|name| !name.contains('}') && self.expand(value).is_err())
        else {
            let (purpose, value) = (dotenv::variable(purpose), self.expand(value)?);
            let wanted = if purpose.starts_with(&dotenv::variable(self.name)) {
                purpose
            } else {
                own
            };
            return Ok(self.dotenv.add(&wanted, &value));
        };
        let variable = match reference.starts_with("input:") {
            true => own,
            false => reference
                .trim_start_matches("env:")
                .split(":-")
                .next()
                .unwrap_or_default()
                .to_owned(),
        };
        self.notes
            .push(format!("set {variable} in weir's environment, or in .env"));
        Ok(variable)
    }

    /// Fills in the places that an editor would.
    fn expand(&self, text: &str) -> Result<String> {
        let file = std::path::absolute(self.file)?;
        let folder = file.parent().and_then(|parent| {
            if parent.file_name()?.to_str()?.starts_with('.') {
                parent.parent()
            } else {
                Some(parent)
            }
        });
        let places = [
            ("${workspaceFolder}", folder.map(Path::to_owned)),
            ("${userHome}", std::env::home_dir()),
        ];
        let text = places.iter().fold(text.to_owned(), |text, (name, place)| {
            place.as_ref().map_or(text.clone(), |place| {
                text.replace(name, &place.to_string_lossy())
            })
        });
        match text
            .split_once("${")
            .and_then(|(_, rest)| rest.split_once('}'))
        {
            Some((name, _)) => bail!(
                "it uses ${{{name}}} where weir cannot fill that in; add it with `weir upstream add`"
            ),
            None => Ok(text),
        }
    }
}

fn pairs(server: &Value, name: &str) -> Vec<(String, String)> {
    let members = member(server, &[name])
        .and_then(Value::as_object)
        .into_iter()
        .flatten();
    members
        .filter(|(_, value)| !value.is_null())
        .map(|(key, value)| (key.clone(), text(value)))
        .collect()
}

/// People write a port or a flag without quotes.
fn text(value: &Value) -> String {
    value
        .as_str()
        .map_or_else(|| value.to_string(), str::to_owned)
}

fn sounds_secret(name: &str) -> bool {
    ["key", "token", "secret", "pass", "auth", "credential"]
        .iter()
        .any(|word| name.to_lowercase().contains(word))
}

const PLAIN: [&str; 12] = [
    "PATH",
    "DIR",
    "DIRECTORY",
    "FILE",
    "HOST",
    "PORT",
    "REGION",
    "LEVEL",
    "MODE",
    "ENV",
    "DEBUG",
    "PROFILE",
];
