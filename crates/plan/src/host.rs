//! The host's memory that a cache may take.

use std::path::Path;

/// The bytes that this process could still get, if the system tells. Cached files count as free.
pub fn available_memory() -> Option<usize> {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let whole = Some(system.available_memory()).filter(|&bytes| bytes > 0);
    let least = whole.into_iter().chain(left_in_groups(Path::new("/sys/fs/cgroup"), &groups)).min()?;
    Some(usize::try_from(least).unwrap_or(usize::MAX))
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
