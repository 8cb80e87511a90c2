//! A Redis server on a loopback port.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::Stdio;

use tokio::process::{Child, Command};

use super::eventually;

/// Dropping it kills the process.
pub struct Redis {
    pub address: SocketAddr,
    process: Option<Child>,
}

impl Redis {
    pub async fn start() -> Self {
        let mut redis = Self::stopped();
        redis
            .run(&["--port", &redis.address.port().to_string()])
            .await;
        redis
    }

    pub fn stopped() -> Self {
        Self {
            address: free_address(),
            process: None,
        }
    }

    /// `flags` must name its port.
    pub async fn run(&mut self, flags: &[&str]) {
        let mut command = Command::new("redis-server");
        command
            .args(["--bind", "127.0.0.1", "--save", ""])
            .args(flags)
            .stdout(Stdio::null())
            .kill_on_drop(true);
        self.process = Some(
            command
                .spawn()
                .expect("redis-server is not installed: run `make tools`"),
        );
        eventually("Redis to listen", async || {
            TcpStream::connect(self.address).is_ok()
        })
        .await;
    }

    pub async fn stop(&mut self) {
        self.process.take().unwrap().kill().await.unwrap();
    }

    /// The tables of a replica that uses it. They need the variable `SECRET`.
    pub fn config(&self) -> String {
        format!(
            "[store]\nurl = 'redis://{}'\n[server]\nsecret_env = 'SECRET'\n",
            self.address
        )
    }
}

/// For a server that cannot pick a port itself.
pub fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
}

pub const SECRET: &str = "the-secret-that-replicas-share-0123456789";
