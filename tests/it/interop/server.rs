//! Servers built on the official SDKs, each on a free loopback port.

use std::path::Path;
use std::process::Stdio;

use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use super::driver::Driver;
use super::programs::{installed, node, python, script};
use crate::support::within;

/// Dropping it kills the process. Its log is the test's output.
pub enum Server {
    Listening {
        url: String,
        _process: Child,
    },
    /// Each of its clients starts it.
    Program(Vec<String>),
}

impl Server {
    /// `server-everything`, which speaks only the legacy era: `streamableHttp`, `sse` or `stdio`.
    pub async fn everything(transport: &str) -> Self {
        let preload = installed("node/dist/preload.js").display().to_string();
        let arguments = [
            "--import",
            &preload,
            &package("server-everything"),
            transport,
        ];
        match transport {
            "stdio" => Self::node_program(&arguments),
            "sse" => Self::start(node().args(arguments), "/sse").await,
            _ => Self::start(node().args(arguments), "/mcp").await,
        }
    }

    pub fn filesystem(directory: &Path) -> Self {
        Self::node_program(&[&package("server-filesystem"), directory.to_str().unwrap()])
    }

    /// The Python SDK's conformance server, which speaks both eras.
    pub async fn reference() -> Self {
        let sources = installed("reference/examples/servers/everything-server");
        let mut command = python("mcp2");
        command.env("PYTHONPATH", sources);
        Self::start(
            command.args(["-m", "mcp_everything_server", "--port", "0"]),
            "/mcp",
        )
        .await
    }

    /// `cancellable.py`, which speaks both eras.
    pub async fn cancellable() -> Self {
        Self::start(python("mcp2").arg(script("cancellable.py")), "/mcp").await
    }

    /// `provider.ts`, whose logins give tokens that live for this many seconds.
    pub async fn provider(lifetime: u64) -> Self {
        Self::start(
            node()
                .arg(installed("node/dist/provider.js"))
                .arg(lifetime.to_string()),
            "",
        )
        .await
    }

    pub fn url(&self) -> &str {
        match self {
            Self::Listening { url, .. } => url,
            Self::Program(_) => panic!("a program has no URL"),
        }
    }

    /// Its `[[upstream]]` table.
    pub fn config(&self, name: &str) -> String {
        let place = match self {
            Self::Listening { url, .. } => format!("url = '{url}'"),
            Self::Program(command) => {
                format!("command = '{}'\nargs = {}", command[0], json!(command[1..]))
            }
        };
        format!("[[upstream]]\nname = '{name}'\n{place}\n")
    }

    /// Connects a client directly.
    pub async fn connect(&self, client: &mut Driver) {
        match self {
            Self::Listening { url, .. } => client.connect(url, None).await,
            Self::Program(command) => client.launch(command).await,
        };
    }

    fn node_program(arguments: &[&str]) -> Self {
        Self::Program(
            ["node"]
                .iter()
                .chain(arguments)
                .map(|word| word.to_string())
                .collect(),
        )
    }

    async fn start(command: &mut Command, path: &str) -> Self {
        let spawned = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn();
        let mut process = spawned.unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let mut log = BufReader::new(process.stderr.take().unwrap()).lines();

        let url = within("the server to listen", async {
            loop {
                let line = log.next_line().await.unwrap().expect("the server exited");
                eprintln!("server: {line}");
                if let Some((_, rest)) = line.split_once("running on ") {
                    return format!("{}{path}", rest.split(' ').next().unwrap());
                }
            }
        })
        .await;
        tokio::spawn(async move {
            while let Ok(Some(line)) = log.next_line().await {
                eprintln!("server: {line}");
            }
        });
        Self::Listening {
            url,
            _process: process,
        }
    }
}

fn package(name: &str) -> String {
    let path = format!("node/node_modules/@modelcontextprotocol/{name}/dist/index.js");
    installed(&path).display().to_string()
}
