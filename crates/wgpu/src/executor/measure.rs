//! Times the dispatches of a step, and the device's memory bandwidth.

use super::dispatches::DispatchList;
use crate::device::{Bindings, Buffer, Device};
use lowbeam_gpu::kernel::args::{BandwidthArgs, DeviceStruct, Language};
use lowbeam_gpu::kernel::{Schedule, Spec};
use lowbeam_gpu::{Launch, Profiler};
use lowbeam_plan::Result;
use wgpu::{BufferUsages, QuerySet};

/// Creates room for the timestamps that [`DispatchList::encode`] writes. This must be called within
/// [`Device::guarded`].
pub fn create_timestamps(device: &Device, dispatches: &DispatchList) -> QuerySet {
    let count = dispatches.names().len() as u32 + 1;
    device.raw.create_query_set(&wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count })
}

/// Waits for the step that wrote the timestamps, and adds its dispatches to the profile.
pub fn add_to_profile(
    device: &Device,
    dispatches: &DispatchList,
    timestamps: &QuerySet,
    profiler: &mut Profiler,
) -> Result<()> {
    let mut ticks = vec![0_u64; dispatches.names().len() + 1];
    let usage = BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC;
    let resolved = device.allocate(size_of_val(ticks.as_slice()), usage, "a profile")?;
    let queries = 0..ticks.len() as u32;
    device.submit("profiling a step", |encoder| encoder.resolve_query_set(timestamps, queries, &resolved, 0))?;
    device.read(&resolved, 0, bytemuck::cast_slice_mut(&mut ticks))?;
    let tick_seconds = 1e-9 * f64::from(device.queue.get_timestamp_period());
    profiler.add(dispatches.names(), &ticks, tick_seconds);
    Ok(())
}

/// Returns bytes a second, from the best of several passes over a buffer that is many times larger than any cache.
pub fn memory_bandwidth(device: &Device, heap: &Buffer) -> Result<f64> {
    const PASSES: usize = 5;
    /// Each pass but the first reads for about this long, so that submitting it hardly counts.
    const PASS_SECONDS: f64 = 0.05;
    const MIB: usize = 1 << 20;

    let bank_bytes = device.capabilities.binding_bytes.min(1024 * MIB) / MIB * MIB;
    let bank = device.allocate(bank_bytes, BufferUsages::STORAGE, "measuring the memory bandwidth")?;
    let mut best_rate: f64 = 0.0;
    for _ in 0..PASSES {
        let reads = 1 + (PASS_SECONDS * best_rate) as usize / bank_bytes;
        let seconds = time_reads(device, heap, &bank, reads)?;
        best_rate = best_rate.max((reads * bank_bytes) as f64 / seconds);
    }
    Ok(best_rate)
}

/// The seconds that it takes to read the bank so many times.
fn time_reads(device: &Device, heap: &Buffer, bank: &Buffer, reads: usize) -> Result<f64> {
    /// What each thread of the bandwidth kernel reads.
    const THREAD_BYTES: usize = 128;

    let schedule = Schedule::choose(&Spec::Bandwidth, &device.capabilities.target)?;
    let launch = || Launch {
        name: "bandwidth".into(),
        spec: Spec::Bandwidth,
        schedule: schedule.clone(),
        grid: [bank.bytes() / (THREAD_BYTES * schedule.threads), 1, 1],
        args: BandwidthArgs::default().to_bytes(Language::Wgsl),
        banks: [0; 2],
        cache_region: None,
    };
    let launches: Vec<Launch> = std::iter::repeat_with(launch).take(reads).collect();
    let dispatches = DispatchList::new(device, &launches, |_| Bindings { heap, banks: [bank, bank], cache: heap })?;
    let elapsed = device.time("measuring the memory bandwidth", |encoder| {
        dispatches.encode(&mut encoder.begin_compute_pass(&Default::default()), 0..reads, None);
    })?;
    Ok(elapsed.as_secs_f64())
}
