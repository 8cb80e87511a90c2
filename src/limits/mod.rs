//! What keeps one peer's trouble from spreading. Time is passed in.

pub mod breaker;
pub mod budget;
pub mod meter;
