//! The stdio transport: a child process for each session.

use std::collections::VecDeque;
use std::future::pending;
use std::pin::pin;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWriteExt};
use tokio::process::Child;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_util::io::ReaderStream;

use super::board::Board;
use super::cell::Cell;
use super::channel;
use super::credential::{Credential, Key, RECHECK};
use super::endpoint::Endpoint;
use super::intake::Intake;
use super::line::{Hub, Postbox};
use super::session::{Party, Place};
use super::warden::Group;
use crate::config::Program;
use crate::wire::failure::{Failure, Kind, Stage};
use crate::wire::lines::{self, Item};
use crate::wire::rope::Rope;

/// `place` is held until the process has ended.
pub async fn launch(
    hub: &Arc<Hub>,
    party: Party,
    endpoint: &Arc<Endpoint>,
    program: &Program,
    place: Option<Place>,
) -> Result<Arc<Board>, Failure> {
    let key = OptionFuture::from(hub.credential.as_deref().map(Credential::key))
        .await
        .transpose()?;
    // Each new child would make the shutdown wait for it too.
    if hub.closing.is_cancelled() {
        return Err(Failure::unavailable("is not started while weir stops").no_outage());
    }
    let spawned =
        Cell::prepare(program, party.scope, key.as_deref()).and_then(|(cell, mut command)| {
            command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::piped());
            let group = Group::new(cell.path())?;
            Ok((group.spawn(&mut command)?, group, cell))
        });
    let (child, group, cell) = spawned.map_err(|error| {
        let (command, cwd) = (program.command.display(), program.cwd.display());
        Failure::unavailable("could not be started")
            .because(format_args!("{command}, in {cwd}: {error}"))
            .at(Stage::Launch)
    })?;
    if hub.log.admit().is_some() {
        tracing::info!(upstream = &*hub.name, pid = child.id(), "child started");
    }

    let (postbox, queue) = Postbox::pipe();
    let board = Board::new(hub, party, endpoint, postbox);
    let process = Process {
        child,
        group,
        board: board.clone(),
        secrets: Secrets::of(program, key.as_deref()),
        cell,
        key,
        _place: place,
    };
    hub.tasks.spawn(process.run(queue));
    Ok(board)
}

struct Process {
    child: Child,
    group: Group,
    board: Arc<Board>,
    secrets: Secrets,
    cell: Cell,
    key: Option<Arc<Key>>,
    _place: Option<Place>,
}

impl Process {
    async fn run(mut self, queue: mpsc::Receiver<Rope>) {
        let (pid, stderr) = (self.child.id(), self.child.stderr.take());
        let mut tail = VecDeque::new();
        let failure = {
            let mut draining = pin!(async {
                let Some(stderr) = stderr else { return };
                drain(stderr, &mut tail).await;
            });
            let mut life = pin!(async {
                let failure = self.converse(queue).await;
                // Its input is closed by now, which is how a server is asked to exit.
                if timeout(GRACE, self.child.wait()).await.is_err() {
                    self.group.terminate();
                    let _ = timeout(GRACE, self.child.wait()).await;
                }
                failure
            });
            tokio::select! {
                biased;
                () = &mut draining => life.await,
                failure = &mut life => failure,
            }
        };
        self.group.kill().await;
        // In case it left the group.
        let _ = self.child.start_kill();
        let status = self
            .child
            .wait()
            .await
            .ok()
            .map(|status| status.to_string());

        let hub = &self.board.hub;
        if hub.log.admit().is_some() {
            let upstream = &*hub.name;
            match failure {
                None => tracing::info!(upstream, pid, "child stopped"),
                Some(failure) => {
                    let (reason, stderr) =
                        (failure.what, self.secrets.hide(tail.make_contiguous()));
                    let start = stderr.ceil_char_boundary(stderr.len().saturating_sub(LOGGED_TAIL));
                    let stderr = stderr[start..].trim();
                    tracing::warn!(upstream, pid, reason, status, stderr, "child failed");
                    let written = if stderr.is_empty() {
                        String::new()
                    } else {
                        format!(", having written:\n{stderr}")
                    };
                    *hub.last_words.lock() = Some(format!(
                        "its last child ended with {}{written}",
                        status.as_deref().unwrap_or("no status")
                    ));
                }
            }
        }
    }

    async fn converse(&mut self, mut queue: mpsc::Receiver<Rope>) -> Option<Failure> {
        let (mut stdin, stdout) = (self.child.stdin.take()?, self.child.stdout.take()?);
        let write = async move {
            while let Some(message) = queue.recv().await {
                let mut out = Rope::default();
                lines::push(&mut out, message);
                while out.len() < MAX_WRITE
                    && let Ok(message) = queue.try_recv()
                {
                    lines::push(&mut out, message);
                }
                if stdin.write_all_buf(&mut out).await.is_err() {
                    return;
                }
            }
            pending().await
        };
        let last_words = async {
            tokio::select! {
                _ = self.child.wait() => {}
                () = write => {}
            }
            // One of its own children may keep the output open.
            sleep(LAST_WORDS).await;
        };
        let traffic = async {
            tokio::select! {
                () = read(stdout, &self.board, &self.secrets) => {}
                () = last_words => {}
                () = follow(self.key.clone(), &self.cell, &self.board, &self.secrets) => {}
            }
            Failure::unavailable("exited")
        };
        channel::run(&self.board, traffic).await
    }
}

/// Gives the child its files anew when they change. Variables need a new child, which takes the
/// next call while this one finishes those that it has.
async fn follow(key: Option<Arc<Key>>, cell: &Cell, board: &Board, secrets: &Secrets) {
    if let Some((mut key, credential)) = key.zip(board.hub.credential.as_ref()) {
        loop {
            sleep(RECHECK).await;
            match credential.key().await {
                Ok(new) if new == key => {}
                Ok(new) if new.variables == key.variables && cell.write_files(&new).is_ok() => {
                    secrets.add(&new);
                    key = new;
                }
                Err(failure) if failure.kind != Kind::NeedsLogin => {}
                _ => break board.outdated.cancel(),
            }
        }
    }
    pending().await
}

async fn read(stdout: impl AsyncRead + Unpin, board: &Arc<Board>, secrets: &Secrets) {
    let mut chunks = ReaderStream::with_capacity(stdout, READ_SIZE);
    let (mut decoder, mut intake) = (lines::Decoder::default(), Intake::new(board.clone()));
    while let Some(Ok(mut chunk)) = chunks.next().await {
        while let Some(item) = decoder.next(&mut chunk) {
            if let Item::Data(data) = item {
                intake.push(data).await;
            } else if let Some(noise) = intake.end()
                && board.hub.log.admit().is_some()
            {
                let line = secrets.hide(&noise.into_bytes());
                let line = line[..line.floor_char_boundary(LOGGED_LINE)].trim();
                tracing::warn!(upstream = &*board.hub.name, line, "output skipped");
            }
        }
    }
}

/// Reads all there is, so that the child never blocks, and keeps the end of it.
async fn drain(stderr: impl AsyncRead + Unpin, tail: &mut VecDeque<u8>) {
    let mut chunks = ReaderStream::with_capacity(stderr, KEPT_TAIL);
    while let Some(Ok(chunk)) = chunks.next().await {
        tail.drain(
            ..(tail.len() + chunk.len())
                .saturating_sub(KEPT_TAIL)
                .min(tail.len()),
        );
        tail.extend(&chunk[..]);
    }
}

/// What a child was given and must not get into the log, longest first.
struct Secrets(Mutex<Vec<String>>);

impl Secrets {
    fn of(program: &Program, key: Option<&Key>) -> Self {
        let secrets = Self(Mutex::new(program.secrets().map(str::to_owned).collect()));
        secrets.add(key.unwrap_or(&Key::default()));
        secrets
    }

    /// A child may print one line of a file, or one value of its JSON.
    fn add(&self, key: &Key) {
        let mut all = self.0.lock();
        for (_, secret) in key.variables.iter().chain(&key.files) {
            let words = secret
                .expose()
                .split(|c: char| c.is_whitespace() || c == '"');
            all.extend(
                words
                    .filter(|word| word.len() >= 8)
                    .chain([secret.expose()])
                    .map(str::to_owned),
            );
        }
        all.retain(|secret| !secret.is_empty());
        all.sort_by(|a, b| b.len().cmp(&a.len()).then(a.cmp(b)));
        all.dedup();
    }

    fn hide(&self, output: &[u8]) -> String {
        let hide = |text: String, secret: &String| text.replace(secret, &"*".repeat(secret.len()));
        (self.0.lock().iter()).fold(String::from_utf8_lossy(output).into_owned(), hide)
    }
}

/// For each of the two steps before SIGKILL.
const GRACE: Duration = Duration::from_secs(1);
const LAST_WORDS: Duration = Duration::from_millis(100);
const READ_SIZE: usize = 64 * 1024;
const MAX_WRITE: usize = 64 * 1024;
const LOGGED_LINE: usize = 256;
const LOGGED_TAIL: usize = 2 * 1024;
/// More than is logged, so that a secret at the start of that is still whole, and found.
const KEPT_TAIL: usize = 16 * 1024;
