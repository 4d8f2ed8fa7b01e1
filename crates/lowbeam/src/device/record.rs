//! What is remembered of a GPU between runs: whether it computes rightly, and whether it is faster than the CPU.

use super::open::{DeviceSettings, GpuInfo};
use lowbeam_diagnostics::check::System;
use lowbeam_gpu::kernel::{Cache, Digest};
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeMap, BTreeSet},
    io,
};

/// A GPU has a record once a check of it has come to an end.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Record {
    /// The check in which it gave a wrong result, if it did.
    pub wrong_result: Option<String>,
    /// The names of the further formats of weights whose check it has passed.
    pub passed_formats: BTreeSet<String>,
    /// How many times as fast as the CPU it is, by the CPU's description, which names its kernels and its threads.
    pub speedups: BTreeMap<String, f64>,
}

/// The place of one GPU's record.
pub(super) struct RecordFile {
    cache: Option<Cache>,
    key: Digest,
}

impl RecordFile {
    /// The key has all that decides which kernels run, and who compiles them.
    pub fn new(cache: Option<Cache>, gpu: &GpuInfo, settings: DeviceSettings) -> Self {
        let DeviceSettings { deterministic, sm_architecture, wgpu_baseline, .. } = settings;
        let kernel_choice = format!("{deterministic} {sm_architecture:?} {wgpu_baseline}");
        // Metal's driver has no version of its own, and changes with the system.
        let os_kernel = System::os_kernel().unwrap_or_default();
        let parts =
            [&gpu.identity, &os_kernel, env!("CARGO_PKG_VERSION"), lowbeam_gpu::KERNELS_VERSION, &kernel_choice];
        Self { cache, key: Digest::of(&parts.map(str::as_bytes)) }
    }

    /// A damaged record counts as absent.
    pub fn read(&self) -> Option<Record> {
        serde_json::from_slice(&self.cache.as_ref()?.get(self.key)?).ok()
    }

    pub fn write(&self, record: &Record) -> io::Result<()> {
        let cache = self.cache.as_ref().ok_or_else(|| io::Error::other("no home folder"))?;
        cache.put(self.key, &serde_json::to_vec(record)?)
    }
}
