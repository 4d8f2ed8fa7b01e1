//! An adapter and its device, with wgpu's failures as errors.

use crate::Options;
use lowbeam_gpu::kernel::{CooperativeMatrices, Digest, Isa, Source, Target, WgslFeatures};
use lowbeam_plan::{Error, Remedy, Result, ensure};
use pollster::block_on;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, mpsc};
use wgpu::{Buffer, BufferUsages, ComputePipeline, CooperativeScalarType, DeviceType, ErrorFilter, Features};

/// Addresses within a buffer are 32 bits.
const MOST_BINDING_BYTES: u64 = (1 << 31) - 256;

/// Binding 0 is the arguments; these two are banks of weights, and the rest are written.
const BANK_BINDINGS: [u32; 2] = [3, 4];
pub(crate) const BINDINGS: u32 = 7;

#[derive(Clone, Debug)]
pub struct Adapter {
    adapter: wgpu::Adapter,
    pub info: wgpu::AdapterInfo,
}

impl Adapter {
    /// Whether it is an emulation on the CPU.
    pub fn is_software(&self) -> bool {
        self.info.device_type == DeviceType::Cpu
    }
}

impl std::fmt::Display for Adapter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}, {}{}", self.info.name, self.info.backend, if self.is_software() { ", in software" } else { "" })
    }
}

/// False only where there is surely no GPU. Linux drivers reach one through a node in `/dev`, and looking there is far
/// cheaper than [`adapters`], which loads every installed driver, the software ones with their compilers.
pub fn may_have_gpu() -> bool {
    const NODES: [&str; 7] = ["dri", "nv", "dxg", "mali", "kgsl", "galcore", "pvr"];
    let is_node =
        |name: &str| NODES.iter().any(|node| name.starts_with(node)) && !name.starts_with("nvme") && name != "nvram";
    let any = |nodes: std::fs::ReadDir| nodes.flatten().any(|node| is_node(&node.file_name().to_string_lossy()));
    !cfg!(target_os = "linux") || std::fs::read_dir("/dev").map_or(true, any)
}

/// Discrete GPUs first and software last.
pub fn adapters() -> &'static [Adapter] {
    static ADAPTERS: OnceLock<Vec<Adapter>> = OnceLock::new();
    ADAPTERS.get_or_init(|| {
        let backends = wgpu::Backends::VULKAN | wgpu::Backends::METAL | wgpu::Backends::DX12;
        let flags = wgpu::InstanceFlags::empty();
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
            backends,
            flags,
            ..wgpu::InstanceDescriptor::new_without_display_handle()
        });
        let found = block_on(instance.enumerate_adapters(backends)).into_iter();
        let mut adapters: Vec<Adapter> = found.map(|adapter| Adapter { info: adapter.get_info(), adapter }).collect();
        let order = [DeviceType::DiscreteGpu, DeviceType::IntegratedGpu, DeviceType::VirtualGpu, DeviceType::Other];
        adapters.sort_by_key(|adapter| {
            order.iter().position(|&kind| kind == adapter.info.device_type).unwrap_or(order.len())
        });
        adapters
    })
}

type Pipeline = Arc<OnceLock<std::result::Result<ComputePipeline, String>>>;

pub struct Device {
    pub ordinal: usize,
    pub adapter: Adapter,
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub target: Target,
    pub(crate) binding_bytes: usize,
    pub(crate) bank_bytes: usize,
    /// Whether weights can be written where the kernels read them.
    pub(crate) unified: bool,
    pub(crate) layout: wgpu::BindGroupLayout,
    pipelines: Mutex<HashMap<Digest, Pipeline>>,
    /// The first failure that no caller was waiting for, such as the loss of the device.
    fault: Arc<OnceLock<String>>,
}

/// The side of the cooperative matrices, and the size of the subgroups, if `gemm` can use them.
fn matrices(adapter: &Adapter) -> Option<(usize, usize)> {
    let needed = Features::EXPERIMENTAL_COOPERATIVE_MATRIX | Features::SHADER_F16 | Features::SUBGROUP;
    let (subgroup, sizes) = (adapter.info.subgroup_max_size as usize, adapter.adapter.cooperative_matrix_properties());
    let suits = |side: &u32| {
        let wanted = ([*side; 3], CooperativeScalarType::F16, CooperativeScalarType::F32);
        sizes.iter().any(|size| ([size.m_size, size.n_size, size.k_size], size.ab_type, size.cr_type) == wanted)
    };
    let fixed = adapter.info.subgroup_min_size as usize == subgroup && subgroup >= 32;
    Some(([16, 8].into_iter().find(suits)? as usize, subgroup))
        .filter(|_| fixed && adapter.adapter.features().contains(needed))
}

impl Device {
    pub(crate) fn open(options: &Options) -> Result<Self> {
        let (ordinal, count, without) = (options.ordinal, adapters().len(), options.without);
        ensure!(
            count > 0,
            [Remedy::Advice("install a GPU driver"), Remedy::UseCpu],
            "there is no Vulkan, Metal or DirectX 12 device here"
        );
        ensure!(
            ordinal < count,
            [Remedy::Advice("see `lowbeam devices`"), Remedy::UseCpu],
            "there is no device wgpu:{ordinal} among {count}"
        );
        let adapter = adapters()[ordinal].clone();
        let (offered, limits, info) = (adapter.adapter.features(), adapter.adapter.limits(), &adapter.info);
        let threads = limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x) as usize;
        ensure!(threads >= 256, [Remedy::UseCpu], "{adapter} runs {threads} threads a workgroup, but 256 are needed");
        let subgroups = offered.contains(Features::SUBGROUP) && info.subgroup_min_size >= 4 && !without.subgroups;
        let matrices = matrices(&adapter).filter(|_| !without.matrices && !without.subgroups);
        let shares_memory = matches!(info.device_type, DeviceType::IntegratedGpu | DeviceType::Cpu);
        let unified = shares_memory && offered.contains(Features::MAPPABLE_PRIMARY_BUFFERS) && !without.mapping;
        let mut features = offered & (Features::TIMESTAMP_QUERY | Features::TIMESTAMP_QUERY_INSIDE_PASSES);
        features.set(Features::SUBGROUP, subgroups);
        features.set(Features::EXPERIMENTAL_COOPERATIVE_MATRIX | Features::SHADER_F16, matrices.is_some());
        features.set(Features::MAPPABLE_PRIMARY_BUFFERS, unified);
        let descriptor = wgpu::DeviceDescriptor {
            required_features: features,
            required_limits: limits.clone(),
            // SAFETY: the one experimental feature is cooperative matrices, in kernels that `lowbeam check` tests.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            ..Default::default()
        };
        let (device, queue) = block_on(adapter.adapter.request_device(&descriptor)).map_err(|cause| {
            Error::new(format!("cannot open {adapter} ({cause})"))
                .with_remedies(&[Remedy::Advice("update its driver"), Remedy::UseCpu])
        })?;

        let fault = Arc::new(OnceLock::new());
        let (on_error, on_loss) = (fault.clone(), fault.clone());
        device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| _ = on_error.set(one_line(&error))));
        device.set_device_lost_callback(move |reason, message| {
            _ = on_loss.set(format!("the device was lost: {reason:?} {message}"))
        });

        let entry = |binding: u32| {
            let storage = wgpu::BufferBindingType::Storage { read_only: BANK_BINDINGS.contains(&binding) };
            let ty = if binding == 0 { wgpu::BufferBindingType::Uniform } else { storage };
            let ty = wgpu::BindingType::Buffer { ty, has_dynamic_offset: binding == 0, min_binding_size: None };
            wgpu::BindGroupLayoutEntry { binding, visibility: wgpu::ShaderStages::COMPUTE, ty, count: None }
        };
        let entries: Vec<_> = (0..BINDINGS).map(entry).collect();
        let layout =
            device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries });
        let binding_bytes =
            limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(MOST_BINDING_BYTES) as usize;
        let emulated = adapter.is_software() && !options.like_hardware;
        let target = Target {
            // wgpu does not tell, so this is a guess by the kind of device; tuning corrects what follows from it.
            multiprocessors: if info.device_type == DeviceType::DiscreteGpu { 128 } else { 16 },
            shared_bytes: limits.max_compute_workgroup_storage_size as usize,
            isa: Isa::Wgsl(WgslFeatures {
                max_threads: threads,
                subgroups,
                cooperative_matrices: matrices.map(|(side, subgroup_size)| CooperativeMatrices { side, subgroup_size }),
                integer_dots: !without.integer_dots,
                emulated,
            }),
        };
        let bank_bytes = options.bank_bytes.unwrap_or(usize::MAX).min(binding_bytes);
        Ok(Self {
            ordinal,
            adapter,
            device,
            queue,
            target,
            binding_bytes,
            bank_bytes,
            unified,
            layout,
            pipelines: Mutex::default(),
            fault,
        })
    }

    /// Runs calls to wgpu, and fails if any of them did or the device has.
    pub fn guarded<T>(&self, doing: &str, calls: impl FnOnce() -> T) -> Result<T> {
        let scopes = [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory]
            .map(|filter| self.device.push_error_scope(filter));
        let result = calls();
        let errors: Vec<wgpu::Error> = scopes.into_iter().rev().filter_map(|scope| block_on(scope.pop())).collect();
        let name = &self.adapter.info.name;
        let exhausted = matches!(errors.first(), Some(wgpu::Error::OutOfMemory { .. }));
        ensure!(
            !exhausted,
            [Remedy::SmallerModel, Remedy::SmallerContext, Remedy::UseCpu],
            "{name} ran out of memory while {doing}"
        );
        match self.fault.get().cloned().or(errors.first().map(one_line)) {
            Some(cause) => Err(Error::new(format!("{name} failed while {doing} ({cause})"))
                .with_remedies(&[Remedy::Advice("try again"), Remedy::UseCpu])),
            None => Ok(result),
        }
    }

    /// Zeroed.
    pub fn buffer(&self, bytes: usize, usage: BufferUsages, purpose: &str) -> Result<Buffer> {
        let size = bytes.max(16).next_multiple_of(16) as u64;
        let descriptor = wgpu::BufferDescriptor {
            label: Some(purpose),
            size,
            usage,
            mapped_at_creation: usage.contains(BufferUsages::MAP_WRITE),
        };
        self.guarded(&format!("allocating {} MB for {purpose}", bytes.div_ceil(1_000_000)), || {
            self.device.create_buffer(&descriptor)
        })
    }

    /// With no layout, it is inferred from the source, and every access is checked.
    pub fn compile(&self, text: &str, label: &str, layout: Option<&wgpu::BindGroupLayout>) -> Result<ComputePipeline> {
        // The runtime's own kernels drop the checks that would halve their speed, except where tests run.
        let trusted = layout.is_some() && !cfg!(debug_assertions);
        let checks =
            if trusted { wgpu::ShaderRuntimeChecks::unchecked() } else { wgpu::ShaderRuntimeChecks::checked() };
        let module = wgpu::ShaderModuleDescriptor { label: Some(label), source: wgpu::ShaderSource::Wgsl(text.into()) };
        let doing = format!("compiling the {label} kernel");
        let mut messages = Vec::new();
        let module = self.guarded(&doing, || {
            // SAFETY: a trusted kernel's loops end, and its indices follow from a checked plan and a checked step.
            let module = unsafe { self.device.create_shader_module_trusted(module, checks) };
            messages = block_on(module.get_compilation_info()).messages;
            module
        });
        let module = module.map_err(|error| match messages.first() {
            Some(first) => {
                Error::new(format!("{} failed while {doing}: {}", self.adapter.info.name, one_line(&first.message)))
            }
            None => error,
        })?;
        self.guarded(&doing, || {
            let describe = |layout| {
                self.device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                    label: None,
                    bind_group_layouts: &[Some(layout)],
                    immediate_size: 0,
                })
            };
            self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: Some(label),
                layout: layout.map(describe).as_ref(),
                module: &module,
                entry_point: None,
                compilation_options: wgpu::PipelineCompilationOptions {
                    constants: &[],
                    zero_initialize_workgroup_memory: layout.is_none(),
                },
                cache: None,
            })
        })
    }

    /// One of the runtime's kernels, compiled once for each specialisation.
    pub(crate) fn pipeline(&self, source: &Source) -> Result<ComputePipeline> {
        let cell =
            self.pipelines.lock().unwrap_or_else(PoisonError::into_inner).entry(source.digest()).or_default().clone();
        cell.get_or_init(|| {
            self.compile(&source.text, source.name, Some(&self.layout)).map_err(|error| error.to_string())
        })
        .clone()
        .map_err(Error::new)
    }

    /// Waits for one submission, or for all.
    pub fn wait(&self, submission_index: Option<wgpu::SubmissionIndex>) -> Result<()> {
        let polled = self
            .guarded("running a step", || self.device.poll(wgpu::PollType::Wait { submission_index, timeout: None }))?;
        polled.map(drop).map_err(|cause| {
            Error::new(format!("{} stopped answering ({cause})", self.adapter))
                .with_remedies(&[Remedy::Advice("try again"), Remedy::UseCpu])
        })
    }

    /// Asks for a `MAP_READ` buffer once the work submitted so far has written it.
    pub(crate) fn request(&self, buffer: &Buffer) -> mpsc::Receiver<bool> {
        let (sender, receiver) = mpsc::channel();
        buffer.map_async(wgpu::MapMode::Read, .., move |mapped| _ = sender.send(mapped.is_ok()));
        receiver
    }

    /// Fills `to` from a requested buffer whose submission has been waited for, and hands the buffer back.
    pub(crate) fn collect(&self, buffer: &Buffer, request: &mpsc::Receiver<bool>, to: &mut [u8]) -> Result<()> {
        let view = request.recv().unwrap_or(false).then(|| buffer.get_mapped_range(..).ok()).flatten();
        let copied = view.map(|view| to.copy_from_slice(&view[..to.len()])).is_some();
        self.guarded("returning results", || buffer.unmap())?;
        ensure!(copied, [Remedy::Advice("try again"), Remedy::UseCpu], "{} did not return its results", self.adapter);
        Ok(())
    }

    /// Fills `to`, a multiple of 4 bytes, from a `COPY_SRC` buffer.
    pub fn read(&self, buffer: &Buffer, offset: u64, to: &mut [u8]) -> Result<()> {
        let staging = self.buffer(to.len(), BufferUsages::MAP_READ | BufferUsages::COPY_DST, "results")?;
        let request = self.guarded("returning results", || {
            let mut encoder = self.device.create_command_encoder(&Default::default());
            encoder.copy_buffer_to_buffer(buffer, offset, &staging, 0, to.len() as u64);
            self.queue.submit([encoder.finish()]);
            self.request(&staging)
        })?;
        self.wait(None)?;
        self.collect(&staging, &request, to)
    }
}

fn one_line(error: &impl ToString) -> String {
    error.to_string().split_whitespace().collect::<Vec<_>>().join(" ")
}
