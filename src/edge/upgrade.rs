//! Hands the listening sockets from a running weir to its successor, by pingora's transfer.
//!
//! They go to a socket in `state_dir`, which only weir's own user can make and no sandbox can reach.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::Mutex;
use pingora_core::server::Fds;
use tokio::task::spawn_blocking;
use tracing::subscriber::{NoSubscriber, with_default};

use super::listener::Listener;
use super::remote;
use crate::config::{Listen, Server};
use crate::{auth, store};

/// A copy of each listening socket, under the key of its listener.
#[derive(Default)]
pub struct Heirloom(Mutex<Vec<(String, OwnedFd)>>);

impl Heirloom {
    /// The same in every weir whose file has this address, even if that has it twice with port 0.
    pub fn key(&self, address: &Listen) -> String {
        let (hash, kept) = (auth::digest(&[&address.to_string()]) as u64, self.0.lock());
        let mut keys = (0..).map(|repeat| format!("{hash:x}-{repeat}"));
        keys.find(|key| kept.iter().all(|(other, _)| other != key))
            .unwrap_or_default()
    }

    pub fn keep(&self, key: String, listener: Listener) -> io::Result<Listener> {
        for socket in &listener.sockets {
            self.0.lock().push((key.clone(), socket.try_clone()?));
        }
        Ok(listener)
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }

    /// Sends one round of sockets, and returns how many rounds there are.
    pub async fn send(&self, server: &Server, round: &str) -> Result<String> {
        let (path, mut fds, mut copies) = (socket_path(server)?, Fds::new(), Vec::new());
        let rounds = self.0.lock().len().div_ceil(ROUND);
        ensure!(rounds > 0, "it is stopping");
        for (index, (key, socket)) in self
            .0
            .lock()
            .iter()
            .enumerate()
            .skip(ROUND.saturating_mul(round.parse()?))
            .take(ROUND)
        {
            fds.add(
                format!("{key}#{index}"),
                copies.push_mut(socket.try_clone()?).as_raw_fd(),
            );
        }
        spawn_blocking(move || fds.send_to_sock(&*path).map(|_| drop(copies)))
            .await?
            .context("it has another state_dir, or cannot reach it")?;
        Ok(rounds.to_string())
    }
}

/// What a predecessor has handed over.
#[derive(Default)]
pub struct Inheritance {
    sockets: Vec<(String, OwnedFd)>,
    predecessor: Option<i32>,
}

impl Inheritance {
    pub async fn claim(config: &Path, server: &Server) -> Result<Self> {
        let (path, mut inheritance, mut round) = (socket_path(server)?, Self::default(), 0);
        store::make_private_directory(server.state_dir.as_deref().unwrap_or(Path::new("")))?;
        loop {
            let _ = fs::remove_file(&path);
            let (to, mut fds) = (path.clone(), Fds::new());
            // pingora logs its wait for the sender as an error.
            let received = spawn_blocking(move || {
                with_default(NoSubscriber::new(), || {
                    fds.get_from_sock(&*to).map(|()| fds)
                })
            });
            while !Path::new(&path).exists() && !received.is_finished() {
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
            let answer = remote::ask(config, &format!("hand-over {round}")).await?;
            let (predecessor, rounds) =
                answer.context("no weir serves this config file; leave out --upgrade")?;
            let (keys, descriptors) = received.await??.serialize();
            for (key, descriptor) in keys.into_iter().zip(descriptors) {
                #[expect(unsafe_code, reason = "pingora gives out only raw descriptors")]
                // SAFETY: the kernel has just made it for this process, it is listed once, and
                // `Fds` never closes one.
                let socket = unsafe { OwnedFd::from_raw_fd(descriptor) };
                inheritance.sockets.push((key, socket));
            }
            round += 1;
            if round >= rounds.parse::<u32>()? {
                return Ok(Self {
                    predecessor,
                    ..inheritance
                });
            }
        }
    }

    pub fn take(&mut self, key: &str) -> Vec<OwnedFd> {
        let taken = self
            .sockets
            .extract_if(.., |(other, _)| other.split('#').next() == Some(key));
        taken.map(|(_, socket)| socket).collect()
    }

    /// Also closes the sockets that the file no longer has.
    pub fn retire_predecessor(self) -> Result<()> {
        let pid = self
            .predecessor
            .filter(|pid| *pid > 0)
            .context("the old weir's process cannot be seen from here")?;
        tracing::info!(pid, "took over");
        Ok(kill(Pid::from_raw(pid), Signal::SIGQUIT)?)
    }
}

fn socket_path(server: &Server) -> Result<String> {
    let path = server
        .state_dir
        .as_ref()
        .and_then(|directory| directory.join("upgrade.sock").to_str().map(str::to_owned));
    path.filter(|path| path.len() < 108)
        .context("the path of state_dir is too long for a socket in it")
}

/// As many as pingora takes in one message.
const ROUND: usize = 32;
