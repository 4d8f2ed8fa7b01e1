//! The `lowbeam` binary. The Python package's command calls the same library.

use std::{env, process::ExitCode};

fn main() -> ExitCode {
    for (name, value) in lowbeam_cli::environment() {
        // SAFETY: no other thread has started.
        unsafe { env::set_var(name, value) };
    }
    lowbeam_cli::main(env::args_os()).into()
}
