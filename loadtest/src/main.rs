use anyhow::Result;
use clap::Parser;
use weir_loadtest::mock::{self, Mock};

/// Load tests for MCP servers and proxies
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Serve a mock MCP server
    Mock(mock::Options),
}

fn main() -> Result<()> {
    let Command::Mock(options) = Command::parse();
    let mock = Mock::start(options)?;
    println!("listening on {}", mock.url());
    loop {
        std::thread::park();
    }
}
