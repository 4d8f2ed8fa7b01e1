//! Runs other programs' kernels, with every access checked.

use crate::{Wgpu, device::Device};
use lowbeam_kernels::{Access, Error, ErrorKind, Feature, Job, Language, Platform, Result, Runner};
use std::time::{Duration, Instant};
use wgpu::{BufferUsages, Features};

/// Launches are timed in batches of about this long, so that the submission itself counts for little.
const BATCH_TIME: Duration = Duration::from_millis(5);
const MAX_BATCH: u32 = 1024;
const ROUNDS: usize = 3;

/// A job, compiled and with its buffers on the device.
struct Loaded<'a> {
    gpu: &'a Device,
    job: &'a Job<'a>,
    pipeline: wgpu::ComputePipeline,
    buffers: Vec<wgpu::Buffer>,
    bindings: wgpu::BindGroup,
}

fn failed(cause: lowbeam_plan::Error) -> Error {
    Error::new(ErrorKind::Device, cause)
}

impl<'a> Loaded<'a> {
    fn new(gpu: &'a Device, job: &'a Job) -> Result<Self> {
        let most = gpu.device.limits().max_compute_workgroups_per_dimension;
        if job.grid.iter().any(|&side| side > most) {
            let message = format!("a grid of {:?} is past the limit of {most} workgroups a side", job.grid);
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let pipeline = gpu.compile(&job.code.text().unwrap_or_default(), "custom", None).map_err(failed)?;
        let allocate = |(access, bytes): &(Access, Vec<u8>)| {
            let usage = if *access == Access::Uniform { BufferUsages::UNIFORM } else { BufferUsages::STORAGE };
            gpu.buffer(bytes.len(), usage | BufferUsages::COPY_DST | BufferUsages::COPY_SRC, "a trial").map_err(failed)
        };
        let buffers = job.buffers.iter().map(allocate).collect::<Result<Vec<_>>>()?;
        let bind = || {
            let mut entries = Vec::new();
            for (binding, (buffer, (_, bytes))) in (0..).zip(buffers.iter().zip(job.buffers)) {
                gpu.queue.write_buffer(buffer, 0, bytes);
                // The buffer is padded, and `arrayLength` must not count that.
                let size = wgpu::BufferSize::new(bytes.len() as u64);
                let resource = wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset: 0, size });
                entries.push(wgpu::BindGroupEntry { binding, resource });
            }
            let layout = &pipeline.get_bind_group_layout(0);
            gpu.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries })
        };
        let bindings = gpu
            .guarded("binding the trial's buffers, which must be those that the kernel uses", bind)
            .map_err(failed)?;
        Ok(Self { gpu, job, pipeline, buffers, bindings })
    }

    /// Launches it so many times, and returns how long that took.
    fn launch(&self, count: u32) -> Result<Duration> {
        let (gpu, [x, y, z]) = (self.gpu, self.job.grid);
        let submit = || {
            let mut encoder = gpu.device.create_command_encoder(&Default::default());
            let mut pass = encoder.begin_compute_pass(&Default::default());
            pass.set_pipeline(&self.pipeline);
            pass.set_bind_group(0, &self.bindings, &[]);
            (0..count).for_each(|_| pass.dispatch_workgroups(x, y, z));
            drop(pass);
            let commands = encoder.finish();
            (Instant::now(), gpu.queue.submit([commands]))
        };
        let (start, submission) = gpu.guarded("launching a kernel", submit).map_err(failed)?;
        gpu.wait(submission).map_err(failed)?;
        Ok(start.elapsed())
    }
}

impl Runner for Wgpu {
    fn platform(&self) -> Platform {
        let (target, enabled) = (&self.device.target, self.device.device.features());
        let threads = target.wgsl_features().map_or(0, |wgsl| wgsl.max_threads);
        let features = [
            (Feature::F16, Features::SHADER_F16),
            (Feature::Int64, Features::SHADER_INT64),
            (Feature::Subgroups, Features::SUBGROUP),
            (Feature::CooperativeMatrices, Features::EXPERIMENTAL_COOPERATIVE_MATRIX),
            (Feature::RayQueries, Features::EXPERIMENTAL_RAY_QUERY),
        ];
        let lacking = features.into_iter().filter(|&(_, flag)| !enabled.contains(flag)).map(|(feature, _)| feature);
        lacking.fold(Platform::new(Language::Wgsl).limits(threads, target.shared_bytes), Platform::without)
    }

    fn identity(&self) -> String {
        let (adapter, info) = (&self.device.adapter, &self.device.adapter.info);
        format!("{adapter}, {} {}", info.driver, info.driver_info)
    }

    fn run(&self, job: &Job) -> Result<Vec<Vec<u8>>> {
        let loaded = Loaded::new(&self.device, job)?;
        loaded.launch(1)?;
        let outputs = loaded.buffers.iter().zip(job.buffers).filter(|(_, (access, _))| *access == Access::Output);
        let read = |(buffer, (_, initial)): (_, &(Access, Vec<u8>))| {
            let mut bytes = vec![0; initial.len()];
            self.device.read(buffer, 0, &mut bytes).map(|()| bytes).map_err(failed)
        };
        outputs.map(read).collect()
    }

    fn time(&self, job: &Job) -> Result<Duration> {
        let (loaded, mut count) = (Loaded::new(&self.device, job)?, 1);
        // The first launch also uploads the buffers.
        loaded.launch(1)?;
        while count < MAX_BATCH && loaded.launch(count)? < BATCH_TIME {
            count *= 4;
        }
        (0..ROUNDS).try_fold(Duration::MAX, |best, _| Ok(best.min(loaded.launch(count)? / count)))
    }
}
