//! A name server that gives one address for every name.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Result;
use tokio::net::UdpSocket;
use tokio::sync::watch;

pub(super) struct Resolver {
    pub(super) address: SocketAddr,
    pub(super) answer: watch::Sender<Ipv4Addr>,
}

impl Resolver {
    pub(super) async fn start(answer: Ipv4Addr) -> Result<Self> {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = socket.local_addr()?;
        let (answer, current) = watch::channel(answer);
        tokio::spawn(async move {
            let mut query = [0; 1500];
            while let Ok((length, peer)) = socket.recv_from(&mut query).await {
                let answer = *current.borrow();
                if let Some(response) = respond(&query[..length], answer) {
                    _ = socket.send_to(&response, peer).await;
                }
            }
        });
        Ok(Self { address, answer })
    }
}

/// RFC 1035, section 4.1.
fn respond(query: &[u8], answer: Ipv4Addr) -> Option<Vec<u8>> {
    let rest = query.get(HEADER..)?;
    let question = rest.get(..memchr::memchr(0, rest)? + 1 + A_IN.len())?;
    let has_record = question.ends_with(&A_IN);
    let flags_and_counts = [0x81, 0x80, 0, 1, 0, has_record.into(), 0, 0, 0, 0];
    let mut response = [&query[..2], &flags_and_counts, question].concat();
    if has_record {
        response.extend(question);
        response.extend(TTL_SECONDS.to_be_bytes());
        response.extend(4u16.to_be_bytes());
        response.extend(answer.octets());
    }
    Some(response)
}

const HEADER: usize = 12;
/// Type A, class IN.
const A_IN: [u8; 4] = [0, 1, 0, 1];
const TTL_SECONDS: u32 = 1;
