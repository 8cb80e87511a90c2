//! Where clients meet weir: listeners, worker threads, signals, and the two HTTP versions.

mod control;
mod http1;
mod http2;
mod listener;
pub mod stdio;
mod tls;
mod worker;

pub use self::control::serve;
