//! A client's socket with no HTTP library in the way.

use futures_util::FutureExt;
use http::{HeaderMap, HeaderName};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use super::connection::Stream;
use super::{Answer, Endpoint, Weir, within};

pub struct Raw(BufReader<Box<dyn Stream>>);

impl Raw {
    /// Connects, and sends `bytes`.
    pub async fn open(weir: &Weir, bytes: impl AsRef<[u8]>) -> Self {
        let stream = Endpoint::http1(weir.address()).open().await.unwrap();
        let mut raw = Self(BufReader::new(stream));
        raw.send(bytes).await;
        raw
    }

    /// Ignores errors: weir may answer and close before it has read everything.
    pub async fn send(&mut self, bytes: impl AsRef<[u8]>) {
        _ = within("room to write", self.0.write_all(bytes.as_ref())).await;
    }

    /// Reads one HTTP/1 response, which may be an interim one.
    pub async fn answer(&mut self) -> Answer {
        let status = self.line().await[9..12].parse().unwrap();
        let mut headers = HeaderMap::new();
        while let Some((name, value)) = self.line().await.split_once(':') {
            let name = name.parse::<HeaderName>().unwrap();
            headers.append(name, value.trim().parse().unwrap());
        }

        let mut body = Vec::new();
        if let Some(length) = headers.get("content-length") {
            body = self
                .exactly(length.to_str().unwrap().parse().unwrap())
                .await;
        } else if headers.contains_key("transfer-encoding") {
            let mut size = usize::MAX;
            while size > 0 {
                size = usize::from_str_radix(&self.line().await, 16).unwrap();
                body.extend(self.exactly(size).await);
                assert_eq!(self.line().await, "");
            }
        } else if status >= 200 && status != 204 {
            body = self.rest().await;
        }
        Answer {
            status,
            headers,
            body: String::from_utf8(body).unwrap(),
            id: None,
        }
    }

    /// Whether reading would not wait.
    pub fn is_readable(&mut self) -> bool {
        self.0.fill_buf().now_or_never().is_some()
    }

    /// All that arrives until weir closes or resets the connection.
    pub async fn rest(&mut self) -> Vec<u8> {
        let mut rest = Vec::new();
        _ = within("the connection to close", self.0.read_to_end(&mut rest)).await;
        rest
    }

    async fn line(&mut self) -> String {
        let mut line = String::new();
        within("a line", self.0.read_line(&mut line)).await.unwrap();
        let complete = line.strip_suffix("\r\n");
        complete.expect("closed before a whole response").into()
    }

    async fn exactly(&mut self, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        within("a body", self.0.read_exact(&mut bytes))
            .await
            .unwrap();
        bytes
    }
}
