//! The limit on open files, which every connection counts towards.

/// Raises the limit, which is often 1,024, as far as the connections need and the system lets it.
#[cfg(unix)]
pub fn allow_connections(connections: u32) {
    use crate::terminal::output::tell;
    use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, rlim_t, setrlimit};

    /// The model's files, and connections that are being turned away, count too.
    const SPARE_FILES: rlim_t = 1024;

    let Ok((soft_limit, hard_limit)) = getrlimit(RLIMIT_NOFILE) else { return };
    let wanted = (connections as rlim_t).saturating_add(SPARE_FILES);
    if soft_limit >= wanted {
        return;
    }
    let raised = setrlimit(RLIMIT_NOFILE, wanted.min(hard_limit), hard_limit);
    if raised.is_err() || hard_limit <= connections as rlim_t {
        tell(format!("note: the limit on open files allows fewer than {connections} connections; raise `ulimit -n`"));
    }
}

/// Windows has no such limit on sockets.
#[cfg(not(unix))]
pub fn allow_connections(_connections: u32) {}
