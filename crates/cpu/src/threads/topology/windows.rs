//! The cores of a Windows machine, from its list of CPU sets, which has an entry for each logical CPU.

use std::collections::HashMap;

/// One entry of that list.
struct LogicalCpu {
    /// Its processor group, and its core's number in that.
    core: (u16, u8),
    /// A faster kind of core has a higher class.
    efficiency_class: u8,
    /// Whether the affinity mask has it.
    allowed: bool,
}

#[cfg(windows)]
pub fn performance_cores() -> Option<usize> {
    Some(count_performance_cores(&system::logical_cpus()?))
}

/// Counts the allowed cores of the fastest class. A core with two threads counts whatever its class: no efficiency core
/// has them, but AMD's compact cores do, and those differ from the others only in their clock and cache.
fn count_performance_cores(cpus: &[LogicalCpu]) -> usize {
    let mut threads_by_core = HashMap::<_, usize>::new();
    for cpu in cpus {
        *threads_by_core.entry(cpu.core).or_default() += 1;
    }
    let class_by_core: HashMap<_, _> =
        cpus.iter().filter(|cpu| cpu.allowed).map(|cpu| (cpu.core, cpu.efficiency_class)).collect();
    let fastest = class_by_core.values().max();
    class_by_core.iter().filter(|&(core, class)| Some(class) == fastest || threads_by_core[core] > 1).count()
}

#[cfg(windows)]
mod system {
    use super::LogicalCpu;
    use windows_sys::Win32::System::SystemInformation::{
        CpuSetInformation, GROUP_AFFINITY, GetSystemCpuSetInformation, SYSTEM_CPU_SET_INFORMATION,
    };
    use windows_sys::Win32::System::Threading::{
        GetCurrentProcess, GetCurrentThread, GetProcessAffinityMask, GetThreadGroupAffinity,
    };

    pub fn logical_cpus() -> Option<Vec<LogicalCpu>> {
        let mut length = 0;
        // SAFETY: with no buffer, the call only writes the length that it needs.
        unsafe { GetSystemCpuSetInformation(std::ptr::null_mut(), 0, &mut length, GetCurrentProcess(), 0) };
        let mut buffer = vec![0u64; (length as usize).div_ceil(size_of::<u64>())];
        let start = buffer.as_mut_ptr().cast();
        // SAFETY: the buffer has `length` bytes, and the alignment of an entry.
        if unsafe { GetSystemCpuSetInformation(start, length, &mut length, GetCurrentProcess(), 0) } == 0 {
            return None;
        }

        let affinity = restricted_affinity();
        let mut cpus = Vec::new();
        let mut rest = bytemuck::cast_slice::<_, u8>(&buffer).get(..length as usize)?;
        while rest.len() >= size_of::<SYSTEM_CPU_SET_INFORMATION>() {
            // SAFETY: there are enough bytes, and an entry is made of integers.
            let entry = unsafe { rest.as_ptr().cast::<SYSTEM_CPU_SET_INFORMATION>().read_unaligned() };
            if entry.Type == CpuSetInformation {
                // SAFETY: this is the union's only field.
                let cpu = unsafe { entry.Anonymous.CpuSet };
                let allowed = affinity.is_none_or(|affinity| {
                    let bits = affinity.Mask.unbounded_shr(cpu.LogicalProcessorIndex.into());
                    affinity.Group == cpu.Group && bits & 1 == 1
                });
                let core = (cpu.Group, cpu.CoreIndex);
                cpus.push(LogicalCpu { core, efficiency_class: cpu.EfficiencyClass, allowed });
            }
            // Each entry gives its own size, which later versions of Windows may raise.
            rest = rest.get(size_of_val(&entry).max(entry.Size as usize)..)?;
        }
        Some(cpus)
    }

    /// The processor group and the mask that the process is held to, if it is held to any.
    fn restricted_affinity() -> Option<GROUP_AFFINITY> {
        let mut process_mask = 0;
        let mut system_mask = 0;
        let mut affinity = GROUP_AFFINITY::default();
        // SAFETY: both handles are always valid, and the calls only write to these variables.
        let is_known = unsafe {
            GetProcessAffinityMask(GetCurrentProcess(), &mut process_mask, &mut system_mask) != 0
                && GetThreadGroupAffinity(GetCurrentThread(), &mut affinity) != 0
        };
        (is_known && process_mask != system_mask).then_some(GROUP_AFFINITY { Mask: process_mask, ..affinity })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::ops::Range;

    /// Each kind of core is `(cores, threads on each, efficiency class)`. CPUs are numbered in that order.
    fn count(kinds: &[(usize, usize, u8)], allowed: Range<usize>) -> usize {
        let mut cpus = Vec::new();
        for &(cores, threads, efficiency_class) in kinds {
            for _ in 0..cores {
                let core = ((cpus.len() / 64) as u16, (cpus.len() % 64) as u8);
                for _ in 0..threads {
                    cpus.push(LogicalCpu { core, efficiency_class, allowed: allowed.contains(&cpus.len()) });
                }
            }
        }
        count_performance_cores(&cpus)
    }

    #[test]
    fn efficiency_cores_count_only_if_the_mask_has_no_others() {
        let raptor_lake = [(8, 2, 1), (16, 1, 0)];
        assert_eq!(count(&raptor_lake, 0..32), 8);
        assert_eq!(count(&raptor_lake, 12..24), 2);
        assert_eq!(count(&raptor_lake, 16..32), 16);
        let arrow_lake = [(6, 1, 2), (8, 1, 1), (2, 1, 0)];
        assert_eq!(count(&arrow_lake, 0..16), 6);
    }

    #[test]
    fn compact_cores_and_all_processor_groups_count() {
        let strix_point = [(4, 2, 1), (8, 2, 0)];
        assert_eq!(count(&strix_point, 0..24), 12);
        let threadripper = [(64, 2, 0)];
        assert_eq!(count(&threadripper, 0..128), 64);
    }
}
