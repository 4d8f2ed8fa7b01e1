//! Runs and times the kernels that users write, with every access checked.

use crate::backend::Wgpu;
use crate::device::{Buffer, Device};
use lowbeam_kernels::{Access, Error, ErrorKind, Feature, Job, Language, Platform, Result, Runner};
use std::time::Duration;
use wgpu::{BufferUsages, Features};

/// Launches are timed in batches of about this long, so that the submission itself counts for little.
const BATCH_TIME: Duration = Duration::from_millis(5);
const MAX_BATCH_LAUNCHES: u32 = 1024;
/// The best of so many batches counts.
const TIMED_BATCHES: usize = 3;

/// Each feature that a kernel may ask for, with wgpu's name for it.
const FEATURES: [(Feature, Features); 5] = [
    (Feature::F16, Features::SHADER_F16),
    (Feature::Int64, Features::SHADER_INT64),
    (Feature::Subgroups, Features::SUBGROUP),
    (Feature::CooperativeMatrices, Features::EXPERIMENTAL_COOPERATIVE_MATRIX),
    (Feature::RayQueries, Features::EXPERIMENTAL_RAY_QUERY),
];

impl Runner for Wgpu {
    fn platform(&self) -> Platform {
        let capabilities = &self.device().capabilities;
        let max_threads = capabilities.kernel_features().max_threads;
        let mut platform = Platform::new(Language::Wgsl).limits(max_threads, capabilities.target.shared_bytes);
        for (feature, wgpu_feature) in FEATURES {
            if !capabilities.features.contains(wgpu_feature) {
                platform = platform.without(feature);
            }
        }
        platform
    }

    fn identity(&self) -> String {
        self.device().adapter.identity()
    }

    fn run(&self, job: &Job) -> Result<Vec<Vec<u8>>> {
        let loaded = LoadedJob::new(self.device(), job)?;
        loaded.launch(1)?;
        let mut outputs = Vec::new();
        for (buffer, (access, initial_bytes)) in loaded.buffers.iter().zip(job.buffers) {
            if *access == Access::Output {
                let mut bytes = vec![0; initial_bytes.len()];
                self.device().read(buffer, 0, &mut bytes).map_err(device_error)?;
                outputs.push(bytes);
            }
        }
        Ok(outputs)
    }

    fn time(&self, job: &Job) -> Result<Duration> {
        let loaded = LoadedJob::new(self.device(), job)?;
        // The first launch also uploads the buffers.
        loaded.launch(1)?;
        let mut launches = 1;
        while launches < MAX_BATCH_LAUNCHES && loaded.launch(launches)? < BATCH_TIME {
            launches *= 4;
        }
        let mut best = Duration::MAX;
        for _ in 0..TIMED_BATCHES {
            best = best.min(loaded.launch(launches)? / launches);
        }
        Ok(best)
    }
}

/// A job whose kernel is compiled, and whose buffers are on the device.
struct LoadedJob<'a> {
    device: &'a Device,
    grid: [u32; 3],
    pipeline: wgpu::ComputePipeline,
    buffers: Vec<Buffer>,
    bind_group: wgpu::BindGroup,
}

impl<'a> LoadedJob<'a> {
    fn new(device: &'a Device, job: &Job) -> Result<Self> {
        let limit = device.raw.limits().max_compute_workgroups_per_dimension;
        if job.grid.iter().any(|&workgroups| workgroups > limit) {
            let message = format!("a grid of {:?} is past the limit of {limit} workgroups a side", job.grid);
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let pipeline = device.compile_custom(&job.code.text().unwrap_or_default(), "custom").map_err(device_error)?;
        let mut buffers = Vec::new();
        for (access, bytes) in job.buffers {
            let binding_usage = if *access == Access::Uniform { BufferUsages::UNIFORM } else { BufferUsages::STORAGE };
            let usage = binding_usage | BufferUsages::COPY_DST | BufferUsages::COPY_SRC;
            buffers.push(device.allocate(bytes.len(), usage, "a trial").map_err(device_error)?);
        }
        let doing = "binding the trial's buffers, which must be those that the kernel uses";
        let bind_group =
            device.guarded(doing, || fill_and_bind(device, &pipeline, job, &buffers)).map_err(device_error)?;
        Ok(Self { device, grid: job.grid, pipeline, buffers, bind_group })
    }

    /// Launches the kernel so many times, and returns how long that took.
    fn launch(&self, count: u32) -> Result<Duration> {
        let [x, y, z] = self.grid;
        let elapsed = self.device.time("launching a kernel", |encoder| {
            let mut pass = encoder.begin_compute_pass(&Default::default());
            pass.set_pipeline(&self.pipeline);
            pass.set_bind_group(0, &self.bind_group, &[]);
            for _ in 0..count {
                pass.dispatch_workgroups(x, y, z);
            }
        });
        elapsed.map_err(device_error)
    }
}

fn fill_and_bind(device: &Device, pipeline: &wgpu::ComputePipeline, job: &Job, buffers: &[Buffer]) -> wgpu::BindGroup {
    let mut entries = Vec::new();
    for (binding, (buffer, (_, bytes))) in (0..).zip(buffers.iter().zip(job.buffers)) {
        device.queue.write_buffer(buffer, 0, bytes);
        // The buffer is padded, and `arrayLength` must not count that.
        let size = wgpu::BufferSize::new(bytes.len() as u64);
        let resource = wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset: 0, size });
        entries.push(wgpu::BindGroupEntry { binding, resource });
    }
    let layout = &pipeline.get_bind_group_layout(0);
    device.raw.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries })
}

fn device_error(cause: lowbeam_plan::Error) -> Error {
    Error::new(ErrorKind::Device, cause)
}
