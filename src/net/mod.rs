//! Sockets and timers, as both sides of the proxy use them.

mod alarm;
mod framed;
mod socket;

pub use self::alarm::Alarm;
pub use self::framed::Framed;
pub use self::socket::Socket;
