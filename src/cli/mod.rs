//! The command line.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::config::{Config, Purpose};
use crate::edge;
use crate::telemetry::{self, LogFormat};

/// An edge proxy for the Model Context Protocol
#[derive(Parser)]
#[command(name = "weir", version)]
struct Cli {
    /// The config file
    #[arg(
        short,
        long,
        global = true,
        value_name = "FILE",
        default_value = "weir.toml"
    )]
    config: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the proxy. SIGHUP reloads the config file; SIGTERM drains and exits
    Serve {
        /// How to write the log, which goes to standard error
        #[arg(
            long,
            env = "WEIR_LOG_FORMAT",
            value_name = "FORMAT",
            default_value = "text"
        )]
        log_format: LogFormat,
        /// The least severe level to log: error, warn or info
        #[arg(long, env = "WEIR_LOG", value_name = "LEVEL", default_value = "info")]
        log_level: tracing::Level,
    },
    /// Report every mistake in the config file, without using the network
    Check,
}

/// Runs the `weir` command with this process's arguments.
pub fn run() -> ExitCode {
    let Cli { config, command } = Cli::parse();
    let succeeded = match command {
        Command::Check => check(&config),
        Command::Serve {
            log_format,
            log_level,
        } => {
            let _flush = telemetry::init(log_format, log_level);
            serve(&config)
        }
    };
    if succeeded {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

fn check(path: &Path) -> bool {
    let (config, report) = Config::load(path, Purpose::Check);
    report.lines().for_each(|(_, line)| eprintln!("{line}"));
    config
        .inspect(|_| println!("{} is valid", path.display()))
        .is_some()
}

fn serve(path: &Path) -> bool {
    let (config, report) = Config::load(path, Purpose::Serve);
    report.log();
    let Some(config) = config else { return false };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    let served = runtime
        .map_err(anyhow::Error::from)
        .and_then(|runtime| runtime.block_on(edge::serve(path, config)));
    served
        .map_err(|error| tracing::error!(reason = format!("{error:#}"), "cannot serve"))
        .is_ok()
}
