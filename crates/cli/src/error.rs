//! How a failure reaches the user: one line on stderr, and an exit code.

use crate::terminal::output::tell;
use lowbeam::{ErrorKind, internal::message_of};
use std::io;

pub const EXIT_SUCCESS: u8 = 0;
const EXIT_FAILURE: u8 = 1;
/// The code that clap also gives to wrong usage.
pub const EXIT_USAGE: u8 = 2;

/// Wrong usage that the parser of arguments cannot see.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub &'static str);

/// Prints a failure, and returns the exit code for it.
pub fn report(error: &anyhow::Error) -> u8 {
    // A closed stdout means that its reader has had enough, as `head` does.
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return EXIT_SUCCESS;
    }
    tell(format!("error: {}", one_line(error)));
    if is_usage(error) { EXIT_USAGE } else { EXIT_FAILURE }
}

/// Whether the command was used wrongly.
pub fn is_usage(error: &anyhow::Error) -> bool {
    error.is::<Usage>()
        || error.is::<lowbeam_diagnostics::kernel::Invalid>()
        || kind_of(error) == Some(ErrorKind::InvalidOption)
}

/// An error and its causes, outermost first. Unlike `{error:#}`, it words the internal crates' remedies as flags.
pub fn one_line(error: &anyhow::Error) -> String {
    error.chain().map(message_of).collect::<Vec<_>>().join(": ")
}

/// The kind of an error that came from the `lowbeam` crate.
pub fn kind_of(error: &anyhow::Error) -> Option<ErrorKind> {
    error.downcast_ref::<lowbeam::Error>().map(lowbeam::Error::kind)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remedy_from_below_the_library_names_its_flag() {
        let adapter = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/lora/qwen2-saved_head");
        let folder = tempfile::tempdir().unwrap();
        std::fs::copy(format!("{adapter}/adapter_config.json"), folder.path().join("adapter_config.json")).unwrap();
        let internal = lowbeam_format::Checkpoint::open(folder.path()).err().unwrap();
        let line = one_line(&anyhow::Error::from(internal).context("while checking"));
        assert!(line.starts_with("while checking: ") && line.ends_with("--skill"), "{line}");
    }
}
