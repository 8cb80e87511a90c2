//! The mock as a child process: a legacy server with one message a line.

use std::io::{self, BufRead, BufReader, BufWriter, Write};

use anyhow::Result;
use http::HeaderMap;
use http_body_util::BodyExt;

use super::service::Service;
use super::{Era, Options};

/// Answers one request after another, until standard input ends.
pub fn serve() -> Result<()> {
    let service = Service::new(Options {
        era: Era::Legacy,
        ..Options::default()
    });
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()?;
    let (mut input, mut output) = (BufReader::new(io::stdin()), BufWriter::new(io::stdout()));
    let mut line = Vec::new();
    while input.read_until(b'\n', &mut line)? > 0 {
        let response = runtime
            .block_on(async { service.post(&HeaderMap::new(), &line).await.collect().await });
        let response = response?.to_bytes();
        if !response.is_empty() {
            output.write_all(&response)?;
            output.write_all(b"\n")?;
        }
        if input.buffer().is_empty() {
            output.flush()?;
        }
        line.clear();
    }
    Ok(())
}
