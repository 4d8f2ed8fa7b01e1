//! Measures the memory bandwidth, against which the speed of decoding is judged.

use crate::driver::{KernelLaunch, Stream};
use crate::kernels::Kernels;
use lowbeam_gpu::SMALLER_MODEL;
use lowbeam_gpu::kernel::args::{BandwidthArgs, DeviceStruct, Language};
use lowbeam_gpu::kernel::{Schedule, Spec};
use lowbeam_plan::Result;
use std::time::Instant;

/// The most memory to read, which is many times the size of L2.
const MAX_BYTES: usize = 4 << 30;
/// What each thread of `bandwidth.cu` reads.
const THREAD_BYTES: usize = 128;
const TRIALS: usize = 5;
const LAUNCHES_PER_TRIAL: usize = 4;

/// Returns the bytes per second of the best of several trials.
pub fn measure(kernels: &Kernels, stream: &Stream) -> Result<f64> {
    let device = kernels.device();
    device.make_current()?;
    let mebibytes = (device.memory()?.free / 2).min(MAX_BYTES) >> 20;
    let bytes = mebibytes << 20;
    let zeros = stream.allocate(bytes, "measuring the memory bandwidth", SMALLER_MODEL)?;
    let schedule = Schedule::choose(&Spec::Bandwidth, kernels.target())?;
    let args = BandwidthArgs { memory: zeros.address(), ..BandwidthArgs::default() }.to_bytes(Language::Cuda);
    let launch = KernelLaunch {
        function: kernels.function(&Spec::Bandwidth, &schedule)?,
        grid: [bytes / (THREAD_BYTES * schedule.threads), 1, 1],
        threads: schedule.threads,
        shared_bytes: 0,
        args: &args,
        uses_pdl: false,
    };

    let mut best_rate: f64 = 0.0;
    for _ in 0..TRIALS {
        stream.synchronize()?;
        let start = Instant::now();
        for _ in 0..LAUNCHES_PER_TRIAL {
            stream.launch(&launch)?;
        }
        stream.synchronize()?;
        best_rate = best_rate.max((LAUNCHES_PER_TRIAL * bytes) as f64 / start.elapsed().as_secs_f64());
    }
    Ok(best_rate)
}
