//! The signals that would end the process, for commands that have something to put in order first.

use crate::terminal::output::tell;
use anyhow::Result;
use lowbeam_format::PartialFile;

/// The number of the signal that Ctrl-C sends.
pub const INTERRUPT: i32 = 2;
/// A shell reports death by a signal as this plus the signal's number.
const SIGNAL_EXIT_BASE: i32 = 128;

/// From now on, such a signal removes the output files that are not yet whole, and then ends the process.
pub fn remove_partial_files_on_signal() -> Result<()> {
    on_signal(|signal| {
        if signal == INTERRUPT {
            tell("error: the command was cancelled, and no file was written");
        }
        exit(signal)
    })
}

/// Removes the partial files, and ends the process with the status that a shell gives to death by this signal.
pub fn exit(signal: i32) -> ! {
    PartialFile::abandon_all();
    std::process::exit(SIGNAL_EXIT_BASE + signal)
}

/// From now on, `handler` gets the number of each such signal, on a thread of its own. Those that the parent has told
/// the process to ignore, as `nohup` does, stay ignored.
#[cfg(unix)]
pub fn on_signal(mut handler: impl FnMut(i32) + Send + 'static) -> Result<()> {
    use signal_hook::{consts::signal::*, iterator::Signals};

    let mut caught = vec![SIGHUP, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGVTALRM, SIGPROF, SIGXCPU, SIGXFSZ];
    caught.retain(|&signal| !is_ignored(signal));
    // A script's background jobs all ignore SIGINT, and yet are sent it to stop them.
    caught.push(SIGINT);
    let mut signals = Signals::new(caught)?;
    std::thread::Builder::new().name("signals".into()).spawn(move || {
        for signal in signals.forever() {
            handler(signal);
        }
    })?;
    Ok(())
}

#[cfg(unix)]
fn is_ignored(signal: i32) -> bool {
    use nix::libc;

    // SAFETY: all zeros are a valid `sigaction`, and with no new action the call only fills in the current one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// From now on, `handler` gets [`INTERRUPT`] for each Ctrl-C, on a thread of its own.
#[cfg(not(unix))]
pub fn on_signal(mut handler: impl FnMut(i32) + Send + 'static) -> Result<()> {
    Ok(ctrlc::set_handler(move || handler(INTERRUPT))?)
}
