//! A name server that gives one answer for every name.

use std::net::{Ipv4Addr, SocketAddr};

use tokio::net::UdpSocket;
use tokio::sync::watch;

pub struct Resolver {
    address: SocketAddr,
    answer: watch::Sender<Option<Ipv4Addr>>,
}

impl Resolver {
    /// With `None`, no name exists.
    pub async fn start(answer: Option<Ipv4Addr>) -> Self {
        let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let address = socket.local_addr().unwrap();
        let (answer, current) = watch::channel(answer);
        tokio::spawn(async move {
            let mut query = [0; 1500];
            while let Ok((length, peer)) = socket.recv_from(&mut query).await {
                let response = respond(&query[..length], *current.borrow());
                _ = socket.send_to(&response, peer).await;
            }
        });
        Self { address, answer }
    }

    pub fn answer(&self, address: Ipv4Addr) {
        self.answer.send_replace(Some(address));
    }

    /// The table that makes weir ask this server, and no other.
    pub fn config(&self) -> String {
        format!("[dns]\nservers = ['{}']\n", self.address)
    }
}

/// RFC 1035, section 4.1.
fn respond(query: &[u8], answer: Option<Ipv4Addr>) -> Vec<u8> {
    let name_length = query[HEADER..].iter().position(|&byte| byte == 0).unwrap() + 1;
    let question = &query[HEADER..HEADER + name_length + A_IN.len()];
    let record = answer.filter(|_| question.ends_with(&A_IN));

    let code = if answer.is_some() { 0 } else { NAME_ERROR };
    let counts = [0, 1, 0, record.is_some().into(), 0, 0, 0, 0];
    let mut response = [&query[..2], &[0x81, 0x80 | code], &counts, question].concat();
    if let Some(address) = record {
        response.extend(question);
        response.extend(TTL_SECONDS.to_be_bytes());
        response.extend(4u16.to_be_bytes());
        response.extend(address.octets());
    }
    response
}

const HEADER: usize = 12;
/// Type A, class IN.
const A_IN: [u8; 4] = [0, 1, 0, 1];
const NAME_ERROR: u8 = 3;
const TTL_SECONDS: u32 = 1;
