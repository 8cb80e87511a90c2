//! The operator's side: the admin listener, and commands whose failure is the point.

use serde_json::Value;
use tokio::process::Command;

use super::{Answer, Client, Setup, Weir, within};

/// Tables for an admin listener on a free port. They need [`Setup::with_admin`].
pub const ADMIN: &str = "[admin]\nlisten = '127.0.0.1:0'\ntoken_env = 'ADMIN'\n";
pub const ADMIN_TOKEN: &str = "token-of-the-admin-0123456789abcdef";

pub struct Admin(pub Client);

impl Admin {
    pub fn of(weir: &Weir) -> Self {
        Self(Client::to(&weir.admin_address()).bearing(ADMIN_TOKEN))
    }

    pub async fn send(&self, verb: &'static str, path: &str, body: Value) -> Answer {
        let body = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        self.0.at(path).bare(verb).body(&body).await
    }

    /// For a request that must succeed.
    pub async fn json(&self, verb: &'static str, path: &str, body: Value) -> Value {
        let answer = self.send(verb, path, body).await;
        assert_eq!(answer.status, 200, "{answer:?}");
        answer.body.parse().unwrap()
    }

    pub async fn get(&self, path: &str) -> Value {
        self.json("GET", path, Value::Null).await
    }

    /// The value of a series, spelled with its labels.
    pub async fn metric(&self, series: &str) -> Option<f64> {
        let text = self.send("GET", "/metrics", Value::Null).await.body;
        text.lines()
            .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }
}

impl Weir {
    pub fn admin_address(&self) -> String {
        self.lines("admin listening", &[])[0]["address"]
            .as_str()
            .unwrap()
            .into()
    }
}

impl Setup {
    pub fn with_admin(self) -> Self {
        self.env("ADMIN", ADMIN_TOKEN)
    }

    /// Runs a subcommand. Returns its exit code, and all that it printed.
    pub async fn attempt(&self, subcommand: &str, arguments: &[&str]) -> (i32, String) {
        let output = Command::from(self.command(subcommand))
            .args(arguments)
            .output();
        let output = within(subcommand, output).await.unwrap();
        (
            output.status.code().unwrap(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    }

    /// Runs a subcommand that must succeed, with `--json`.
    pub async fn json(&self, subcommand: &str, arguments: &[&str]) -> Value {
        self.run(subcommand, &[&["--json"], arguments].concat())
            .await
            .parse()
            .unwrap()
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// The lines of a log.
    pub fn records(&self, name: &str) -> Vec<Value> {
        let text = self.read(name);
        text.split_inclusive('\n')
            .filter(|line| line.ends_with('\n'))
            .map(|line| line.parse().unwrap())
            .collect()
    }
}

impl Answer {
    /// The `data` of one of weir's own errors of this kind, which came as a tool's result.
    #[track_caller]
    pub fn refusal(&self, kind: &str) -> Value {
        let mut result = self.result();
        assert!(
            result["isError"] == true && result["_meta"]["weir/error"]["kind"] == kind,
            "{self:?}"
        );
        result["_meta"]["weir/error"].take()
    }
}
