//! The process as the operating system sees it: its signals and its limits.

pub mod open_files;
pub mod signals;
