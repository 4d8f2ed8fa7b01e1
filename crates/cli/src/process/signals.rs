//! The signals that would end the process, for commands that have something to put in order first.

use anyhow::Result;
use lowbeam_format::PartialFile;

/// The number of the signal that Ctrl-C sends.
pub const INTERRUPT: i32 = 2;

/// From now on, such a signal removes the partial files and then ends the process.
pub fn remove_partial_files_on_signal() -> Result<()> {
    on_signal(|signal| {
        if signal == INTERRUPT {
            crate::output::tell("error: the command was cancelled, and no file was written");
        }
        exit(signal)
    })
}

/// Removes the partial files, and ends the process with the status that a shell gives to death by this signal.
pub fn exit(signal: i32) -> ! {
    PartialFile::abandon_all();
    std::process::exit(128 + signal)
}

/// From now on, `handler` gets the number of each such signal, on a thread of its own. Those that the parent has told
/// the process to ignore, as `nohup` does, stay ignored.
#[cfg(unix)]
pub fn on_signal(handler: impl FnMut(i32) + Send + 'static) -> Result<()> {
    use nix::libc;
    use signal_hook::{consts::signal::*, iterator::Signals};

    let is_ignored = |&signal: &i32| {
        // SAFETY: all zeros are a valid `sigaction`, and with no new action the call only fills in the old one.
        unsafe {
            let mut old: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut old) == 0 && old.sa_sigaction == libc::SIG_IGN
        }
    };
    let fatal = [SIGHUP, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGVTALRM, SIGPROF, SIGXCPU, SIGXFSZ];
    // A script's background jobs all ignore SIGINT, and yet are sent it to stop them.
    let mut signals = Signals::new(fatal.into_iter().filter(|signal| !is_ignored(signal)).chain([SIGINT]))?;
    std::thread::Builder::new().name("signals".into()).spawn(move || signals.forever().for_each(handler))?;
    Ok(())
}

#[cfg(not(unix))]
pub fn on_signal(mut handler: impl FnMut(i32) + Send + 'static) -> Result<()> {
    Ok(ctrlc::set_handler(move || handler(INTERRUPT))?)
}
