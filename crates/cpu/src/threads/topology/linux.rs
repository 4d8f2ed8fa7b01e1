//! The cores of a Linux machine, from procfs and sysfs.

use std::collections::HashSet;

/// A core is an efficiency core if it has less than this share of the capacity of the fastest one. Arm's little cores
/// and Apple's efficiency cores have a half or less, and the middle cores of a chip with three kinds 70% or more.
const MIN_CAPACITY_PERCENT: u32 = 60;

#[cfg(target_os = "linux")]
pub fn performance_cores() -> Option<usize> {
    count_performance_cores(|path| std::fs::read_to_string(path).ok())
}

/// Counts the fast cores among those of the affinity mask. If that has only efficiency cores, it counts those.
fn count_performance_cores(read: impl Fn(&str) -> Option<String>) -> Option<usize> {
    let status = read("/proc/thread-self/status")?;
    let allowed = parse_cpu_list(status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?)?;
    // The mask may name CPUs that are not there.
    let mut cpus = parse_cpu_list(&read("/sys/devices/system/cpu/online")?)?;
    cpus.retain(|cpu| allowed.contains(cpu));
    let attribute = |cpu: u32, name: &str| read(&format!("/sys/devices/system/cpu/cpu{cpu}/{name}"));

    // Intel's hybrid chips have a performance monitoring unit for each kind of core, and this is that of the P-cores.
    let p_cores = read("/sys/devices/cpu_core/cpus").and_then(|list| parse_cpu_list(&list)).unwrap_or_default();
    if cpus.iter().any(|cpu| p_cores.contains(cpu)) {
        cpus.retain(|cpu| p_cores.contains(cpu));
    }

    let capacity = |cpu: u32| attribute(cpu, "cpu_capacity")?.trim().parse::<u32>().ok();
    if let Some(greatest) = cpus.iter().filter_map(|&cpu| capacity(cpu)).max() {
        let least = greatest.saturating_mul(MIN_CAPACITY_PERCENT) / 100;
        cpus.retain(|&cpu| capacity(cpu).is_none_or(|capacity| capacity >= least));
    }

    // The threads of one core have the same list of siblings.
    let cores: Option<HashSet<String>> =
        cpus.iter().map(|&cpu| attribute(cpu, "topology/thread_siblings_list")).collect();
    Some(cores?.len())
}

/// Reads a list such as `0-3,8,10-11`.
fn parse_cpu_list(list: &str) -> Option<HashSet<u32>> {
    let mut cpus = HashSet::new();
    for range in list.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend(first.parse::<u32>().ok()?..=last.parse().ok()?);
    }
    Some(cpus)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::HashMap;

    /// The files of a described machine.
    struct Machine(HashMap<String, String>);

    impl Machine {
        /// Each kind of core is `(cores, threads on each, capacity)`. CPUs are numbered in that order.
        fn new(kinds: &[(u32, u32, Option<u32>)]) -> Self {
            let mut machine = Self(HashMap::new());
            let mut next_cpu = 0;
            for &(cores, threads, capacity) in kinds {
                for _ in 0..cores {
                    let siblings = format!("{next_cpu}-{}", next_cpu + threads - 1);
                    for cpu in next_cpu..next_cpu + threads {
                        let folder = format!("/sys/devices/system/cpu/cpu{cpu}");
                        machine = machine.with(&format!("{folder}/topology/thread_siblings_list"), &siblings);
                        if let Some(capacity) = capacity {
                            machine = machine.with(&format!("{folder}/cpu_capacity"), &capacity.to_string());
                        }
                    }
                    next_cpu += threads;
                }
            }
            machine.with("/sys/devices/system/cpu/online", &format!("0-{}", next_cpu - 1))
        }

        fn with(mut self, path: &str, text: &str) -> Self {
            self.0.insert(path.to_owned(), format!("{text}\n"));
            self
        }

        fn count_within(&self, mask: &str) -> Option<usize> {
            count_performance_cores(|path| match path {
                "/proc/thread-self/status" => Some(format!("Cpus_allowed:\tff\nCpus_allowed_list:\t{mask}\n")),
                _ => self.0.get(path).cloned(),
            })
        }

        fn count(&self) -> Option<usize> {
            self.count_within("0-255")
        }
    }

    #[test]
    fn the_threads_of_a_core_count_once() {
        let ryzen = Machine::new(&[(16, 2, Some(1024))]);
        assert_eq!(ryzen.count(), Some(16));
        assert_eq!(ryzen.count_within("0-3"), Some(2));
        assert_eq!(ryzen.count_within("0,2,4-5,31"), Some(4));
    }

    #[test]
    fn intels_efficiency_cores_count_only_if_the_mask_has_no_others() {
        let raptor_lake = Machine::new(&[(8, 2, None), (16, 1, None)]).with("/sys/devices/cpu_core/cpus", "0-15");
        assert_eq!(raptor_lake.count(), Some(8));
        assert_eq!(raptor_lake.count_within("12-23"), Some(2));
        assert_eq!(raptor_lake.count_within("16-31"), Some(16));

        let lunar_lake = Machine::new(&[(4, 1, Some(1024)), (4, 1, Some(676))]);
        assert_eq!(lunar_lake.with("/sys/devices/cpu_core/cpus", "0-3").count(), Some(4));
    }

    #[test]
    fn arms_little_cores_do_not_count_and_its_middle_ones_do() {
        let big_little = Machine::new(&[(4, 1, Some(414)), (4, 1, Some(1024))]);
        assert_eq!(big_little.count(), Some(4));
        assert_eq!(big_little.count_within("0-2"), Some(3));
        assert_eq!(Machine::new(&[(4, 1, Some(325)), (3, 1, Some(828)), (1, 1, Some(1024))]).count(), Some(4));
        assert_eq!(Machine::new(&[(64, 1, Some(1024))]).count(), Some(64));
    }

    #[test]
    fn a_sandbox_that_hides_the_topology_gives_no_count() {
        assert_eq!(Machine(HashMap::new()).count(), None);
        assert_eq!(Machine(HashMap::new()).with("/sys/devices/system/cpu/online", "0-7").count(), None);
        assert_eq!(Machine::new(&[(4, 1, None)]).count_within(""), None);
    }
}
