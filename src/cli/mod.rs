//! The command line.

mod browser;
mod login;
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
    /// Log in to an upstream that takes OAuth, or show the stored logins
    Login(login::LoginArgs),
    /// Forget the stored logins to an upstream
    Logout(login::LogoutArgs),
    #[command(name = upstream::WARDEN_COMMAND, hide = true)]
    Warden { private: Option<PathBuf> },
    #[command(name = upstream::CONFINE_COMMAND, hide = true)]
    Confine(upstream::Confinement),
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
        Command::Login(args) => report(block_on(login::login(&config, args))),
        Command::Logout(args) => report(block_on(login::logout(&config, args))),
        Command::Warden { private } => {
            upstream::run_warden(private.as_deref());
            true
        }
        Command::Confine(confinement) => report(Err(confinement.run().into())),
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
    let log = |error| tracing::error!(reason = format!("{error:#}"), "cannot serve");
    block_on(serving).map_err(log).is_ok()
}

/// Prints why it failed, if it did.
fn report(outcome: anyhow::Result<()>) -> bool {
    outcome
        .map_err(|error| eprintln!("error: {error:#}"))
        .is_ok()
}

fn block_on(work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(work);
    // A read of standard input cannot be interrupted.
    runtime.shutdown_background();
    outcome
}
