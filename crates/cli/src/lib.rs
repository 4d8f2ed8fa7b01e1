//! The `lowbeam` command: a thin edge over the `lowbeam` crate. Internal to lowbeam.
//!
//! `commands` has a file or a folder for each subcommand. They share the options in `args`, the input and output in
//! `terminal`, and the handling of signals and limits in `process`. `spellings` translates other programs' options.

mod args;
mod commands;
mod endpoint;
mod error;
mod model;
mod process;
mod spellings;
mod suggest;
mod terminal;

pub use commands::ServeArgs;
pub use terminal::{input::read_batch_file, log::Log, progress::download_bars};

use clap::{ArgMatches, CommandFactory, FromArgMatches};
use commands::Command;
use std::{env, ffi::OsString};
use terminal::output::{tell, tell_notes};

/// The environment variables to set before [`main`], as names and values.
pub fn environment() -> Vec<(&'static str, &'static str)> {
    // Mesa's layer that orders Vulkan devices looks for a display, and prints an error where there is no desktop
    // session. It is turned off unless one of these variables shows a session, or that the user steers the layer.
    let signs_of_use = ["XDG_RUNTIME_DIR", "MESA_VK_DEVICE_SELECT", "DRI_PRIME"];
    let is_layer_unused = signs_of_use.iter().all(|name| env::var_os(name).is_none());
    if cfg!(target_os = "linux") && is_layer_unused { vec![("NODEVICE_SELECT", "1")] } else { Vec::new() }
}

/// Runs the command, and returns its exit code. The arguments begin with the program's name.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let program = Command::command();
    let translated = match spellings::translate(&program, arguments.into_iter().collect()) {
        Ok(translated) => translated,
        Err(refusal) => {
            tell(format!("error: {}", error::one_line(&refusal)));
            return error::EXIT_USAGE;
        }
    };
    let matches = program.get_matches_from(translated.arguments);
    let command = Command::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    tell_notes(&translated.notes);
    match command.run() {
        Ok(()) => error::EXIT_SUCCESS,
        Err(failure) => error::report(&suggest::with_similar_models(failure, &typed_models(&matches))),
    }
}

/// What the user gave as the command's models.
fn typed_models(matches: &ArgMatches) -> Vec<String> {
    let Some((_, arguments)) = matches.subcommand() else { return Vec::new() };
    let mut typed = Vec::new();
    for id in ["model", "models", "downloads"] {
        if let Ok(Some(values)) = arguments.try_get_raw(id) {
            typed.extend(values.map(|value| value.to_string_lossy().into_owned()));
        }
    }
    typed
}
