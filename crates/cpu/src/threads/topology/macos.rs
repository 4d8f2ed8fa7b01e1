//! The cores of a Mac, from `sysctl`. macOS has no affinity masks.

#[cfg(target_os = "macos")]
pub fn performance_cores() -> Option<usize> {
    count_performance_cores(sysctl)
}

/// The bytes of a value, if there is one of that name.
#[cfg(target_os = "macos")]
fn sysctl(name: &str) -> Option<Vec<u8>> {
    let name = std::ffi::CString::new(name).ok()?;
    let mut value = [0u8; 64];
    let mut length = value.len();
    // SAFETY: the name ends in a zero, the call writes at most `length` bytes, and it is given no new value to read.
    let status =
        unsafe { libc::sysctlbyname(name.as_ptr(), value.as_mut_ptr().cast(), &mut length, std::ptr::null_mut(), 0) };
    value.get(..length).filter(|_| status == 0).map(<[u8]>::to_vec)
}

/// Apple silicon has a *performance level* for each kind of core. Not every chip's second is that of efficiency cores,
/// so the levels are told apart by name. An Intel Mac has one level, or none before macOS 12.
fn count_performance_cores(sysctl: impl Fn(&str) -> Option<Vec<u8>>) -> Option<usize> {
    let number = |name: &str| Some(u32::from_ne_bytes(sysctl(name)?.try_into().ok()?) as usize);
    let Some(levels) = number("hw.nperflevels") else { return number("hw.physicalcpu") };
    let mut cores = number("hw.perflevel0.physicalcpu")?;
    for level in 1..levels {
        if sysctl(&format!("hw.perflevel{level}.name")).is_some_and(|name| name.starts_with(b"Performance")) {
            cores += number(&format!("hw.perflevel{level}.physicalcpu"))?;
        }
    }
    Some(cores)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::HashMap;

    fn count(levels: &[(&str, u32)]) -> Option<usize> {
        let number = |number: u32| number.to_ne_bytes().to_vec();
        let mut values = HashMap::from([("hw.nperflevels".to_owned(), number(levels.len() as u32))]);
        for (level, &(name, cores)) in levels.iter().enumerate() {
            values.insert(format!("hw.perflevel{level}.name"), format!("{name}\0").into_bytes());
            values.insert(format!("hw.perflevel{level}.physicalcpu"), number(cores));
        }
        count_performance_cores(|name| values.get(name).cloned())
    }

    #[test]
    fn efficiency_cores_do_not_count() {
        assert_eq!(count(&[("Performance", 4), ("Efficiency", 6)]), Some(4));
        assert_eq!(count(&[("Super", 6), ("Performance", 12)]), Some(18));
        assert_eq!(count(&[("Standard", 8)]), Some(8));
    }

    #[test]
    fn without_levels_all_physical_cores_count() {
        let old_mac = |name: &str| (name == "hw.physicalcpu").then(|| 6u32.to_ne_bytes().to_vec());
        assert_eq!(count_performance_cores(old_mac), Some(6));
        assert_eq!(count_performance_cores(|_| None), None);
    }
}
