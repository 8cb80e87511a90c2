//! The script behind `make run`, on the binaries of this build.

use std::net::TcpListener;
use std::path::Path;
use std::process::Stdio;

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::interop::driver::{Driver, Sdk, Step};
use crate::support::{Era, within};

#[tokio::test]
async fn the_curl_line_works_when_pasted() {
    let mut demo = Demo::spawn(0);
    let instructions = demo.instructions().await;

    let line = paragraph(&instructions, "curl ");
    let mut shell = Command::new("sh");
    let output = shell.args(["-c", line]).env("no_proxy", "*").output();
    let output = within("curl", output).await.unwrap();

    assert!(output.status.success(), "{output:?}");
    let answer: Value = serde_json::from_slice(&output.stdout).unwrap();
    let text = &answer["result"]["content"][0]["text"];
    assert_eq!(text, "Hello through weir", "{answer}");
}

#[tokio::test]
async fn the_client_snippet_reaches_both_servers() {
    let mut demo = Demo::spawn(0);
    let instructions = demo.instructions().await;

    let snippet: Value = serde_json::from_str(paragraph(&instructions, "{")).unwrap();
    let server = &snippet["mcpServers"]["weir"];
    let token = field(&instructions, "Token:");
    assert_eq!(server["url"], field(&instructions, "URL:"));
    assert_eq!(
        server["headers"]["Authorization"],
        format!("Bearer {token}")
    );

    let mut client = Driver::start(Sdk::TypeScript1, Era::Legacy);
    let url = server["url"].as_str().unwrap();
    client.connect(url, Some(token)).await;
    for tool in ["modern__echo", "legacy__echo"] {
        let step = Step::call(tool, json!({"message": "hi"}));
        assert_eq!(client.result(&step).await["content"][0]["text"], "hi");
    }
}

#[tokio::test]
async fn ctrl_c_stops_everything() {
    let mut demo = Demo::spawn(0);
    demo.instructions().await;

    killpg(demo.group, Signal::SIGINT).unwrap();

    let (succeeded, log) = demo.exited().await;
    assert!(succeeded, "{log}");
}

#[tokio::test]
async fn terminating_the_script_alone_stops_everything() {
    let mut demo = Demo::spawn(0);
    demo.instructions().await;

    kill(demo.group, Signal::SIGTERM).unwrap();

    let (succeeded, log) = demo.exited().await;
    assert!(succeeded, "{log}");
}

#[tokio::test]
async fn a_busy_port_is_named_with_the_remedy() {
    let occupant = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = occupant.local_addr().unwrap().port();

    let (succeeded, log) = Demo::spawn(port).exited().await;

    assert!(!succeeded);
    assert!(log.contains(&format!("cannot use port {port}")), "{log}");
    assert!(log.contains("make run PORT="), "{log}");
}

/// The script and its children, in a process group of their own, as a shell would run them.
struct Demo {
    script: Child,
    group: Pid,
}

impl Demo {
    fn spawn(port: u16) -> Self {
        let binaries = Path::new(env!("CARGO_BIN_EXE_weir")).parent().unwrap();
        assert!(
            binaries.join("weir-loadtest").exists(),
            "weir-loadtest is missing: run `cargo build --workspace`"
        );
        let script = Command::new(std::env::var("PYTHON").unwrap_or("python3".into()))
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/config/demo.py"))
            .args(["--port", &port.to_string(), "--binaries"])
            .arg(binaries)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0)
            .spawn()
            .expect("cannot run Python");
        let group = Pid::from_raw(script.id().unwrap().try_into().unwrap());
        Self { script, group }
    }

    async fn instructions(&mut self) -> String {
        let mut stdout = BufReader::new(self.script.stdout.as_mut().unwrap());
        let mut text = String::new();
        while !text.contains("Ctrl-C") {
            let read = within("the instructions", stdout.read_line(&mut text)).await;
            if read.unwrap() == 0 {
                panic!("the demo ended early: {}", self.exited().await.1);
            }
        }
        text
    }

    /// Waits for the script, and checks that it left no process behind. Returns whether it
    /// succeeded, and its stderr.
    async fn exited(&mut self) -> (bool, String) {
        let status = within("the script to exit", self.script.wait()).await;
        assert!(killpg(self.group, None).is_err(), "a child lives on");
        let mut log = String::new();
        let stderr = self.script.stderr.as_mut().unwrap();
        stderr.read_to_string(&mut log).await.unwrap();
        (status.unwrap().success(), log)
    }
}

impl Drop for Demo {
    fn drop(&mut self) {
        // Not SIGKILL: the script has a temporary directory to remove.
        _ = killpg(self.group, Signal::SIGTERM);
    }
}

fn paragraph<'a>(text: &'a str, start: &str) -> &'a str {
    let found = text.split("\n\n").find(|part| part.starts_with(start));
    found.unwrap_or_else(|| panic!("no {start:?} in {text}"))
}

fn field<'a>(text: &'a str, label: &str) -> &'a str {
    let found = text.lines().find_map(|line| line.strip_prefix(label));
    found
        .unwrap_or_else(|| panic!("no {label:?} in {text}"))
        .trim()
}
