//! The host's memory that weights and a cache may take.
//!
//! Linux grants more memory than it has, and kills the process that touches too much of it. So we ask before we take.

use crate::{Result, ensure};
use std::path::Path;

/// What is left to the rest of the program, whose small allocations cannot fail gracefully.
const HEADROOM_BYTES: usize = 64 << 20;
/// A growing cache asks the system again after about so many bytes.
const BYTES_PER_CHECK: usize = 16 << 20;

/// The bytes that this process could still get, if the system tells. Cached files count as free.
pub fn available_memory() -> Option<usize> {
    left_to_process(false)
}

/// What a cache may grow to once `untouched` bytes that are already allocated have come into use. Others need the
/// machine too, so a quarter stays free.
pub fn host_cache_room(untouched: usize) -> Option<usize> {
    let free = available_memory()?.saturating_sub(untouched);
    Some(free.saturating_sub((free / 4).max(2 * HEADROOM_BYTES)).max(free / 4))
}

/// Refuses `bytes` for a `purpose` if taking them would get the process killed. Other systems than Linux either refuse
/// the allocation itself, or add swap space as they need it.
pub fn check_host_memory(bytes: usize, purpose: &str, remedy: &str) -> Result<()> {
    let Some(free) = left_to_process(true).filter(|_| cfg!(target_os = "linux")) else { return Ok(()) };
    let needed = bytes.saturating_add(HEADROOM_BYTES);
    let [needed_mb, free_mb] = [needed, free].map(|bytes| bytes.div_ceil(1_000_000));
    ensure!(
        needed <= free,
        "{needed_mb} MB of memory are needed for {purpose}, but this process can get only {free_mb} MB: {remedy}"
    );
    Ok(())
}

/// Checks the host's memory for something that grows in small pieces, without asking the system for each.
#[derive(Default)]
pub struct HostBudget {
    granted: usize,
}

impl HostBudget {
    pub fn take(&mut self, bytes: usize, purpose: &str, remedy: &str) -> Result<()> {
        if bytes > self.granted {
            check_host_memory(bytes, purpose, remedy)?;
            self.granted = bytes.max(BYTES_PER_CHECK);
        }
        self.granted -= bytes;
        Ok(())
    }
}

fn left_to_process(with_swap: bool) -> Option<usize> {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let read = |name: &str| std::fs::read_to_string(Path::new("/proc/self").join(name)).unwrap_or_default();
    let swap = if with_swap { system.free_swap() } else { 0 };
    // Containers seldom may swap, whatever their host has.
    let limits = [
        Some(system.available_memory()).filter(|&bytes| bytes > 0).map(|bytes| bytes + swap),
        left_in_groups(Path::new("/sys/fs/cgroup"), &read("cgroup")),
        left_under_ulimits(&read("limits"), &read("status")),
    ];
    Some(usize::try_from(limits.into_iter().flatten().min()?).unwrap_or(usize::MAX))
}

/// What `ulimit -v` and `ulimit -d` leave, from the texts of `/proc/self/limits` and `/proc/self/status`.
fn left_under_ulimits(limits: &str, status: &str) -> Option<u64> {
    let number_after = |text: &str, label: &str| {
        text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse::<u64>().ok()
    };
    let left = |(limit, usage)| Some(number_after(limits, limit)?.saturating_sub(number_after(status, usage)? * 1024));
    [("Max address space", "VmSize:"), ("Max data size", "VmData:")].into_iter().filter_map(left).min()
}

/// What the tightest of a process's control groups and their ancestors has left. `groups` is `/proc/self/cgroup`.
fn left_in_groups(root: &Path, groups: &str) -> Option<u64> {
    let left_in_line = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (mount, limits, usage, prefix): (_, &[_], _, _) = match controllers {
            "" => ("", &["memory.max", "memory.high"], "memory.current", ""),
            _ if controllers.split(',').any(|name| name == "memory") => {
                ("memory", &["memory.limit_in_bytes"], "memory.usage_in_bytes", "total_")
            }
            _ => return None,
        };
        let left_in = |group: &Path| {
            let read = |file: &str| std::fs::read_to_string(root.join(mount).join(group).join(file)).ok();
            let number = |file: &str| read(file)?.trim().parse::<u64>().ok();
            let files = |line: &str| {
                let (name, bytes) = line.strip_prefix(prefix)?.split_once(' ')?;
                bytes.parse::<u64>().ok().filter(|_| matches!(name, "active_file" | "inactive_file"))
            };
            let limit = limits.iter().filter_map(|file| number(file)).min()?;
            let cached = read("memory.stat").unwrap_or_default().lines().filter_map(files).sum();
            Some(limit.saturating_sub(number(usage)?.saturating_sub(cached)))
        };
        Path::new(path.trim_start_matches('/')).ancestors().filter_map(left_in).min()
    };
    groups.lines().filter_map(left_in_line).min()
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
