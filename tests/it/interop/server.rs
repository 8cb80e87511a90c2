//! Servers built on the official SDKs, each on a free loopback port.

use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use super::programs::{installed, node, python, script};
use crate::support::within;

/// Dropping it kills the process. Its log is the test's output.
pub struct Server {
    pub url: String,
    _process: Child,
}

impl Server {
    /// `server-everything`, which speaks only the legacy era.
    pub async fn everything() -> Self {
        let package = installed("node/node_modules/@modelcontextprotocol/server-everything");
        let mut command = node();
        command.arg("--import");
        command.arg(installed("node/dist/preload.js"));
        command.arg(package.join("dist/index.js"));
        Self::start(command.arg("streamableHttp")).await
    }

    /// The Python SDK's conformance server, which speaks both eras.
    pub async fn reference() -> Self {
        let sources = installed("reference/examples/servers/everything-server");
        let mut command = python("mcp2");
        command.env("PYTHONPATH", sources);
        Self::start(command.args(["-m", "mcp_everything_server", "--port", "0"])).await
    }

    /// `cancellable.py`, which speaks both eras.
    pub async fn cancellable() -> Self {
        Self::start(python("mcp2").arg(script("cancellable.py"))).await
    }

    /// Its `[[upstream]]` table.
    pub fn config(&self, name: &str) -> String {
        format!("[[upstream]]\nname = '{name}'\nurl = '{}'\n", self.url)
    }

    async fn start(command: &mut Command) -> Self {
        let spawned = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn();
        let mut process = spawned.unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let mut log = BufReader::new(process.stderr.take().unwrap()).lines();

        let url = within("the server to listen", async {
            loop {
                let line = log.next_line().await.unwrap().expect("the server exited");
                eprintln!("server: {line}");
                if let Some((_, rest)) = line.split_once("running on ") {
                    return format!("{}/mcp", rest.split(' ').next().unwrap());
                }
            }
        })
        .await;
        tokio::spawn(async move {
            while let Ok(Some(line)) = log.next_line().await {
                eprintln!("server: {line}");
            }
        });
        Self {
            url,
            _process: process,
        }
    }
}
