//! The command line.

mod stdio;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::config::{Config, Purpose};
use crate::telemetry::{self, LogFormat};
use crate::{edge, upstream};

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
    Serve(Logging),
    /// Report every mistake in the config file, without using the network
    Check,
    /// Serve one client on standard input and output: through the running weir, if the config's
    /// listener answers, and else in this process
    Stdio {
        #[command(flatten)]
        args: stdio::Args,
        #[command(flatten)]
        logging: Logging,
    },
    #[command(name = upstream::WARDEN_COMMAND, hide = true)]
    Warden,
}

#[derive(clap::Args)]
struct Logging {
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
}

/// Runs the `weir` command with this process's arguments.
pub fn run() -> ExitCode {
    let Cli { config, command } = Cli::parse();
    let succeeded = match command {
        Command::Check => check(&config),
        Command::Serve(logging) => {
            let _flush = telemetry::init(logging.log_format, logging.log_level);
            serve(&config)
        }
        Command::Stdio { args, logging } => {
            let _flush = telemetry::init(logging.log_format, logging.log_level);
            run_to_end(stdio::run(&config, args))
        }
        Command::Warden => {
            upstream::run_warden();
            true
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
    config.is_some_and(|config| run_to_end(edge::serve(path, config)))
}

/// Logs why it failed, if it did.
fn run_to_end(serving: impl Future<Output = anyhow::Result<()>>) -> bool {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    let served = runtime.map_err(anyhow::Error::from).and_then(|runtime| {
        let served = runtime.block_on(serving);
        // A read of standard input cannot be interrupted.
        runtime.shutdown_background();
        served
    });
    served
        .map_err(|error| tracing::error!(reason = format!("{error:#}"), "cannot serve"))
        .is_ok()
}
