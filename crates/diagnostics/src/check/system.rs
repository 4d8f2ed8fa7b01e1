//! The machine that a check ran on, as a bug report needs it.

use serde::Serialize;

/// The fields' names are those of the JSON of `lowbeam check`.
#[derive(Default, Serialize)]
pub struct System {
    /// The operating system and its version.
    pub os: String,
    pub os_kernel: Option<String>,
    pub architecture: &'static str,
    pub cpu: Option<String>,
    pub memory_bytes: u64,
    pub available_memory_bytes: Option<usize>,
}

impl System {
    /// The version of the operating system's kernel.
    pub fn os_kernel() -> Option<String> {
        sysinfo::System::kernel_version()
    }

    pub fn of_this_machine() -> Self {
        let mut system = sysinfo::System::new();
        system.refresh_memory();
        system.refresh_cpu_list(sysinfo::CpuRefreshKind::nothing());
        Self {
            os: sysinfo::System::long_os_version().unwrap_or_else(|| std::env::consts::OS.into()),
            os_kernel: Self::os_kernel(),
            architecture: std::env::consts::ARCH,
            cpu: system.cpus().first().map(|cpu| cpu.brand().to_owned()),
            memory_bytes: system.total_memory(),
            available_memory_bytes: lowbeam_plan::available_memory(),
        }
    }
}
