//! A person at a browser, which is curl with a cookie jar, and at `weir login`.

use std::process::{Output, Stdio};

use tempfile::NamedTempFile;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use super::{Setup, within};

pub struct Browser(NamedTempFile);

#[derive(Debug)]
pub struct Page {
    pub status: u16,
    pub text: String,
    /// Where it leads, if it is a redirect that was not followed.
    pub next: String,
}

impl Browser {
    pub fn new() -> Self {
        Self(NamedTempFile::new().unwrap())
    }

    /// Follows redirects.
    pub async fn open(&self, url: &str) -> Page {
        self.request(url, &["--location"]).await
    }

    pub async fn request(&self, url: &str, flags: &[&str]) -> Page {
        let mut curl = Command::new("curl");
        curl.args([
            "-sS",
            "--noproxy",
            "*",
            "-w",
            "\n%{http_code} %{redirect_url}",
            url,
        ])
        .args(flags);
        curl.arg("-b")
            .arg(self.0.path())
            .arg("-c")
            .arg(self.0.path());
        let output =
            String::from_utf8(within("curl", curl.output()).await.unwrap().stdout).unwrap();
        let (text, last) = output.rsplit_once('\n').unwrap();
        let (status, next) = last.split_once(' ').unwrap();
        Page {
            status: status.parse().unwrap(),
            text: text.into(),
            next: next.into(),
        }
    }
}

/// A `weir login` that waits for its person.
pub struct Login {
    pub url: String,
    pub process: Child,
}

impl Login {
    /// Or what it said when it failed before that.
    pub async fn start(setup: &Setup, arguments: &[&str]) -> Result<Self, String> {
        let mut command = Command::from(setup.command("login"));
        command
            .arg("--no-browser")
            .args(arguments)
            .kill_on_drop(true);
        let mut process = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(process.stdout.as_mut().unwrap()).lines();
        while let Some(url) = within("a URL", lines.next_line()).await.unwrap() {
            if url.starts_with("http") {
                return Ok(Self { url, process });
            }
        }
        Err(outcome(process.wait_with_output().await.unwrap()).unwrap_err())
    }

    /// What it printed, on success or on failure.
    pub async fn end(self) -> Result<String, String> {
        outcome(
            within("weir login to exit", self.process.wait_with_output())
                .await
                .unwrap(),
        )
    }
}

impl Setup {
    pub async fn log_in(&self, arguments: &[&str]) {
        let login = Login::start(self, arguments).await.unwrap();
        let page = Browser::new().open(&login.url).await;
        assert_eq!(page.status, 200, "{page:?}");
        login.end().await.unwrap();
    }

    /// Runs a subcommand that must succeed, and returns what it printed.
    pub async fn run(&self, subcommand: &str, arguments: &[&str]) -> String {
        let output = Command::from(self.command(subcommand))
            .args(arguments)
            .output();
        outcome(within(subcommand, output).await.unwrap()).unwrap()
    }
}

fn outcome(output: Output) -> Result<String, String> {
    match output.status.success() {
        true => Ok(String::from_utf8(output.stdout).unwrap()),
        false => Err(String::from_utf8(output.stderr).unwrap()),
    }
}
