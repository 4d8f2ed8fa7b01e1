//! The host's memory that weights and a cache may take.
//!
//! Linux grants more memory than it has, and kills the process that touches too much of it. So we ask before we take.

use crate::{Error, Remedy, Result};
use std::path::Path;

/// This much is left to the rest of the program, whose small allocations cannot fail gracefully.
const HEADROOM_BYTES: usize = 64 << 20;
/// A growing cache asks the system again after about so many bytes.
const BYTES_PER_CHECK: usize = 16 << 20;

/// The bytes that this process could still get, if the system tells. Cached files count as free.
pub fn available_memory() -> Option<usize> {
    left_to_process(Swap::Excluded)
}

/// The bytes that a KV cache may grow to, once `untouched` bytes that are already allocated have come into use. Other
/// programs need the machine too, so a quarter stays free.
pub fn host_cache_room(untouched: usize) -> Option<usize> {
    let free = available_memory()?.saturating_sub(untouched);
    let reserve = (free / 4).max(2 * HEADROOM_BYTES);
    Some(free.saturating_sub(reserve).max(free / 4))
}

/// Refuses `bytes` for a `purpose` if taking them would get the process killed. Other systems than Linux either refuse
/// the allocation itself, or add swap space as they need it.
pub fn check_host_memory(bytes: usize, purpose: &str, remedies: &[Remedy]) -> Result<()> {
    if !cfg!(target_os = "linux") {
        return Ok(());
    }
    let needed = bytes.saturating_add(HEADROOM_BYTES);
    match left_to_process(Swap::Included) {
        Some(free) if free < needed => {
            let needed_mb = needed.div_ceil(1_000_000);
            let free_mb = free.div_ceil(1_000_000);
            let cause = format!(
                "{needed_mb} MB of memory are needed for {purpose}, but this process can get only {free_mb} MB"
            );
            Err(Error::new(cause).with_remedies(remedies))
        }
        _ => Ok(()),
    }
}

/// Checks the host's memory for something that grows in small pieces, without asking the system for each.
#[derive(Default)]
pub struct HostBudget {
    /// The bytes that the last check allowed, and that have not been taken yet.
    granted: usize,
}

impl HostBudget {
    pub fn take(&mut self, bytes: usize, purpose: &str, remedies: &[Remedy]) -> Result<()> {
        if bytes > self.granted {
            check_host_memory(bytes, purpose, remedies)?;
            self.granted = bytes.max(BYTES_PER_CHECK);
        }
        self.granted -= bytes;
        Ok(())
    }
}

/// Whether free swap space counts as memory.
enum Swap {
    Included,
    Excluded,
}

/// The least that the system, the control groups and `ulimit` leave to this process.
fn left_to_process(swap: Swap) -> Option<usize> {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let swap_bytes = match swap {
        Swap::Included => system.free_swap(),
        Swap::Excluded => 0,
    };
    let read = |name: &str| std::fs::read_to_string(Path::new("/proc/self").join(name)).unwrap_or_default();
    // Containers seldom may swap, whatever their host has, so swap space raises only the system's limit.
    let limits = [
        left_in_system(&system).map(|bytes| bytes + swap_bytes),
        left_in_groups(Path::new("/sys/fs/cgroup"), &read("cgroup")),
        left_under_ulimits(&read("limits"), &read("status")),
    ];
    let least = limits.into_iter().flatten().min()?;
    Some(usize::try_from(least).unwrap_or(usize::MAX))
}

/// The memory that the system could give without swapping or compressing any, if it tells.
fn left_in_system(system: &sysinfo::System) -> Option<u64> {
    // On macOS, "available" includes the pages that other programs are working in. "Used" is Activity Monitor's figure:
    // programs' own pages, wired ones and the compressor's. What that leaves is free, or holds cached files.
    let bytes = if cfg!(target_os = "macos") {
        system.total_memory().saturating_sub(system.used_memory())
    } else {
        system.available_memory()
    };
    (bytes > 0).then_some(bytes)
}

/// What `ulimit -v` and `ulimit -d` leave, from the texts of `/proc/self/limits` and `/proc/self/status`.
fn left_under_ulimits(limits: &str, status: &str) -> Option<u64> {
    let number_after = |text: &str, label: &str| {
        let rest = text.lines().find_map(|line| line.strip_prefix(label))?;
        rest.split_whitespace().next()?.parse::<u64>().ok()
    };
    let left_under = |limit_label: &str, usage_label: &str| {
        let limit = number_after(limits, limit_label)?;
        let used_kib = number_after(status, usage_label)?;
        Some(limit.saturating_sub(used_kib * 1024))
    };
    [left_under("Max address space", "VmSize:"), left_under("Max data size", "VmData:")].into_iter().flatten().min()
}

/// The names that one version of Linux's control groups gives to the files of its memory controller.
struct CgroupFiles {
    mount: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    /// The entries of `memory.stat` that count cached files, which the kernel gives up when memory runs short.
    cached_files: [&'static str; 2],
}

const CGROUP_V1: CgroupFiles = CgroupFiles {
    mount: "memory",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    cached_files: ["total_active_file", "total_inactive_file"],
};

const CGROUP_V2: CgroupFiles = CgroupFiles {
    mount: "",
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    cached_files: ["active_file", "inactive_file"],
};

/// What the tightest of a process's control groups and their ancestors has left. `groups` is `/proc/self/cgroup`.
fn left_in_groups(root: &Path, groups: &str) -> Option<u64> {
    // A line has the form `id:controllers:path`, and version 2 names no controllers.
    let left_in_hierarchy = |line: &str| {
        let (_, rest) = line.split_once(':')?;
        let (controllers, path) = rest.split_once(':')?;
        let files = match controllers {
            "" => CGROUP_V2,
            _ if controllers.split(',').any(|name| name == "memory") => CGROUP_V1,
            _ => return None,
        };
        let groups = Path::new(path.trim_start_matches('/')).ancestors();
        groups.filter_map(|group| left_in_group(&root.join(files.mount).join(group), &files)).min()
    };
    groups.lines().filter_map(left_in_hierarchy).min()
}

/// What one control group has left, if it has a limit.
fn left_in_group(folder: &Path, files: &CgroupFiles) -> Option<u64> {
    let read = |file: &str| std::fs::read_to_string(folder.join(file)).ok();
    let read_number = |file: &str| read(file)?.trim().parse::<u64>().ok();
    let limit = files.limits.iter().filter_map(|file| read_number(file)).min()?;
    let mut cached = 0;
    for line in read("memory.stat").unwrap_or_default().lines() {
        if let Some((name, bytes)) = line.split_once(' ')
            && files.cached_files.contains(&name)
        {
            cached += bytes.parse::<u64>().unwrap_or(0);
        }
    }
    let used = read_number(files.usage)?.saturating_sub(cached);
    Some(limit.saturating_sub(used))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_on_the_address_space_counts() {
        let limits =
            "Max data size    unlimited    unlimited    bytes\nMax address space    3072    unlimited    bytes\n";
        let status = "VmPeak:\t 9 kB\nVmSize:\t       2 kB\nVmData:\t 1 kB\n";
        assert_eq!(left_under_ulimits(limits, status), Some(1024));
        assert_eq!(left_under_ulimits(&limits.replace("3072", "unlimited"), status), None);
    }

    #[test]
    fn the_tightest_group_counts_and_cached_files_are_free() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("pod/memory.max", "1000\n"),
            ("pod/memory.high", "max\n"),
            ("pod/memory.current", "900\n"),
            ("pod/memory.stat", "anon 400\nfile 500\ninactive_file 300\nactive_file 100\n"),
            ("pod/app/memory.max", "max\n"),
            ("pod/app/memory.current", "800\n"),
            ("memory/memory.limit_in_bytes", "700\n"),
            ("memory/memory.usage_in_bytes", "600\n"),
            ("memory/memory.stat", "inactive_file 1\ntotal_inactive_file 50\n"),
        ] {
            let path = root.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        assert_eq!(left_in_groups(root.path(), "0::/pod/app\n"), Some(500));
        // A container sees its own group at the root, whatever its path on the host.
        assert_eq!(left_in_groups(root.path(), "5:cpu:/pod\n4:memory:/docker/a\n0::/\n"), Some(150));
        assert_eq!(left_in_groups(root.path(), "0::/\n"), None);
    }
}
