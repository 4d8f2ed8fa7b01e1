//! The default number of threads: one for each physical performance core that the process may use.
//!
//! Every stage of a step ends when its last thread does. A second thread on a core (SMT, Hyper-Threading) has no vector
//! units of its own, and one on an efficiency core makes the others wait for it.
//!
//! Each system's file has a function that asks the system, and a pure one that the tests give described machines.

#[cfg(any(target_os = "linux", test))]
mod linux;
#[cfg(any(target_os = "macos", test))]
mod macos;
#[cfg(any(windows, test))]
mod windows;

/// The threads to use if the user names no number.
pub fn default_threads() -> usize {
    // This counts the logical CPUs of the affinity mask, and respects the cgroup's quota.
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    threads_for(performance_cores(), allowed)
}

/// Where the system does not tell its cores, each of the `allowed` logical CPUs is taken for one.
fn threads_for(performance_cores: Option<usize>, allowed: usize) -> usize {
    performance_cores.filter(|&cores| cores > 0).map_or(allowed, |cores| cores.min(allowed))
}

#[cfg(target_os = "linux")]
use linux::performance_cores;
#[cfg(target_os = "macos")]
use macos::performance_cores;
#[cfg(windows)]
use windows::performance_cores;

#[cfg(not(any(target_os = "linux", target_os = "macos", windows)))]
fn performance_cores() -> Option<usize> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quota_lowers_the_count_and_an_unknown_topology_does_not() {
        assert_eq!(threads_for(Some(8), 24), 8);
        assert_eq!(threads_for(Some(64), 3), 3);
        assert_eq!(threads_for(None, 12), 12);
        assert_eq!(threads_for(Some(0), 12), 12);
    }
}
