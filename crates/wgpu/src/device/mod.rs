//! An open device: its queue, its memory and its compiled kernels, with wgpu's failures turned into errors.

mod bindings;
mod buffer;
mod capabilities;
mod compile;
mod readback;
mod transfer;

pub use bindings::Bindings;
pub use buffer::Buffer;
pub use readback::PendingRead;
#[cfg(test)]
pub use transfer::TRANSFERS_BEFORE_LOSS;

use crate::adapter::{Adapter, adapters};
use crate::native::memory_budget;
use crate::options::Options;
use buffer::MemoryAccount;
use capabilities::Capabilities;
use lowbeam_gpu::kernel::Digest;
use lowbeam_plan::{Error, Remedy, Result, ensure};
use pollster::block_on;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};
use wgpu::{BufferUsages, CommandEncoder, ComputePipeline, ErrorFilter, SubmissionIndex};

/// The remedies for a failure of the device or its driver.
const TRY_AGAIN: &[Remedy] = &[Remedy::Advice("try again"), Remedy::UseCpu];

/// A kernel that is compiled by the first thread that needs it, while any others wait.
type PipelineCell = Arc<OnceLock<Result<ComputePipeline>>>;

/// All models on an adapter share one of these, from any number of threads.
pub struct Device {
    pub raw: wgpu::Device,
    pub memory: MemoryAccount,
    pub(crate) ordinal: usize,
    pub(crate) adapter: Adapter,
    pub(crate) capabilities: Capabilities,
    pub(crate) queue: wgpu::Queue,
    /// That of the runtime's kernels.
    pub(crate) bind_group_layout: wgpu::BindGroupLayout,
    /// The runtime's kernels, by the digest of their source.
    pipelines: Mutex<HashMap<Digest, PipelineCell>>,
    /// The first failure that no caller was waiting for, such as the loss of the device.
    fault: Arc<OnceLock<String>>,
}

impl Device {
    /// Only the registry calls this.
    pub(crate) fn open(options: Options) -> Result<Self> {
        let adapter = adapter_at(options.ordinal)?;
        let capabilities = Capabilities::of(adapter, options)?;
        let descriptor = wgpu::DeviceDescriptor {
            required_features: capabilities.features,
            required_limits: adapter.raw.limits(),
            // SAFETY: the one experimental feature is cooperative matrices, in kernels that `lowbeam check` tests.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            ..Default::default()
        };
        let (raw, queue) = block_on(adapter.raw.request_device(&descriptor)).map_err(|cause| {
            Error::new(format!("cannot open {adapter} ({cause})"))
                .with_remedies(&[Remedy::Advice("update its driver"), Remedy::UseCpu])
        })?;
        let fault = watch_for_faults(&raw);
        let budget_adapter = adapter.clone();
        Ok(Self {
            memory: MemoryAccount::new(move || memory_budget(&budget_adapter)),
            ordinal: options.ordinal,
            adapter: adapter.clone(),
            capabilities,
            queue,
            bind_group_layout: bindings::create_layout(&raw),
            pipelines: Mutex::default(),
            fault,
            raw,
        })
    }

    /// Whether it has been lost, or has failed in another way that no caller caught. Every later call then fails.
    pub(crate) fn has_failed(&self) -> bool {
        // wgpu may report a loss only when it is polled.
        self.guarded("checking the device", || self.raw.poll(wgpu::PollType::Poll)).is_err()
    }

    /// Runs calls to wgpu, and fails if any of them did, or if the device has. `doing` ends "failed while …".
    ///
    /// Every call that can fail must be made within this, since a failure outside it ends the device for all models.
    /// wgpu keeps error scopes for each thread, so one model's failure does not reach another.
    pub(crate) fn guarded<T>(&self, doing: &str, calls: impl FnOnce() -> T) -> Result<T> {
        let filters = [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory];
        let scopes = filters.map(|filter| self.raw.push_error_scope(filter));
        let result = calls();
        // The scopes are a stack, so a lack of memory comes first.
        let errors: Vec<wgpu::Error> = scopes.into_iter().rev().filter_map(|scope| block_on(scope.pop())).collect();

        let name = &self.adapter.info.name;
        ensure!(
            !matches!(errors.first(), Some(wgpu::Error::OutOfMemory { .. })),
            [Remedy::SmallerModel, Remedy::SmallerContext, Remedy::UseCpu],
            "{name} ran out of memory while {doing}"
        );
        match self.fault.get().cloned().or(errors.first().map(one_line)) {
            Some(cause) => Err(Error::new(format!("{name} failed while {doing} ({cause})")).with_remedies(TRY_AGAIN)),
            None => Ok(result),
        }
    }

    /// Allocates a buffer of zeros. With `MAP_WRITE`, it is mapped until the caller unmaps it.
    pub(crate) fn allocate(&self, bytes: usize, usage: BufferUsages, purpose: &str) -> Result<Buffer> {
        let descriptor = wgpu::BufferDescriptor {
            label: Some(purpose),
            // Kernels see a buffer as an array of 16-byte vectors, which must not be empty.
            size: bytes.max(16).next_multiple_of(16) as u64,
            usage,
            mapped_at_creation: usage.contains(BufferUsages::MAP_WRITE),
        };
        let doing = format!("allocating {} MB for {purpose}", bytes.div_ceil(1_000_000));
        let raw = self.guarded(&doing, || self.raw.create_buffer(&descriptor))?;
        Ok(self.memory.track(raw))
    }

    pub(crate) fn encoder(&self) -> CommandEncoder {
        self.raw.create_command_encoder(&Default::default())
    }

    /// Submits the commands that `encode` records, after the writes that are waiting in the queue.
    pub(crate) fn submit(
        &self,
        doing: &str,
        encode: impl FnOnce(&mut CommandEncoder),
    ) -> Result<Option<SubmissionIndex>> {
        self.guarded(doing, || {
            let mut encoder = self.encoder();
            encode(&mut encoder);
            self.queue.submit([encoder.finish()])
        })
    }

    /// Runs the commands that `encode` records, and returns how long they took. Recording them does not count.
    pub(crate) fn time(&self, doing: &str, encode: impl FnOnce(&mut CommandEncoder)) -> Result<Duration> {
        let commands = self.guarded(doing, || {
            let mut encoder = self.encoder();
            encode(&mut encoder);
            encoder.finish()
        })?;
        let start = Instant::now();
        let submission = self.guarded(doing, || self.queue.submit([commands]))?;
        self.wait(submission)?;
        Ok(start.elapsed())
    }

    /// Waits for one submission, or with `None` for all that have been made.
    pub(crate) fn wait(&self, submission_index: Option<SubmissionIndex>) -> Result<()> {
        let poll_type = wgpu::PollType::Wait { submission_index, timeout: None };
        match self.guarded("running a step", || self.raw.poll(poll_type))? {
            Ok(_) => Ok(()),
            Err(cause) => {
                Err(Error::new(format!("{} stopped answering ({cause})", self.adapter)).with_remedies(TRY_AGAIN))
            }
        }
    }
}

fn adapter_at(ordinal: usize) -> Result<&'static Adapter> {
    let count = adapters().len();
    ensure!(
        count > 0,
        [Remedy::Advice("install a GPU driver"), Remedy::UseCpu],
        "there is no Vulkan, Metal or DirectX 12 device here"
    );
    ensure!(
        ordinal < count,
        [Remedy::Advice("see `lowbeam devices`"), Remedy::UseCpu],
        "there is no device wgpu:{ordinal} among the {count} that Vulkan, Metal or DirectX 12 offers"
    );
    Ok(&adapters()[ordinal])
}

/// Returns a cell that gets the device's first uncaught error, or its loss. By default wgpu would panic.
fn watch_for_faults(device: &wgpu::Device) -> Arc<OnceLock<String>> {
    let fault = Arc::new(OnceLock::new());
    let on_error = fault.clone();
    device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| {
        on_error.get_or_init(|| one_line(&error));
    }));
    let on_loss = fault.clone();
    device.set_device_lost_callback(move |reason, message| {
        on_loss.get_or_init(|| format!("the device was lost: {reason:?} {message}"));
    });
    fault
}

/// wgpu's messages have several lines, and an error must have one.
pub fn one_line(message: &impl ToString) -> String {
    message.to_string().split_whitespace().collect::<Vec<_>>().join(" ")
}
