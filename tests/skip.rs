//! How a test says that it cannot run. Several crates' tests include this file.

#![allow(dead_code, reason = "each crate's tests use only what they need")]

use std::{
    env,
    fmt::Display,
    io::{self, Write},
};

/// Reports that a test is skipped for want of hardware, or of something else that `.ci/run` cannot install.
pub fn for_hardware(reason: impl Display) {
    // This goes straight to stderr, which the test harness does not capture.
    let _ = writeln!(io::stderr(), "skipped: {reason}");
}

/// Reports that a test is skipped for want of a tool that `.ci/run` installs. With `CI=true` the test fails instead, so
/// that a broken set-up cannot pass for a clean run.
pub fn for_tool(reason: impl Display) {
    let is_ci = env::var_os("CI").is_some_and(|value| value == "true");
    assert!(!is_ci, "{reason}; with CI=true, no test may be skipped for something that .ci/run installs");
    for_hardware(reason);
}
