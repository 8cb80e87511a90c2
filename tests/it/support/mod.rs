//! What the tests share.

mod wait;
mod weir;

pub use self::wait::{eventually, within};
pub use self::weir::{Setup, Weir};
