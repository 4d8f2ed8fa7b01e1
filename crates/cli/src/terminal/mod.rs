//! What the command reads from its user and shows to them.

pub mod input;
pub mod log;
pub mod output;
pub mod progress;
pub mod table;
