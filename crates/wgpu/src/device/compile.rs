//! Compiles WGSL into pipelines.

use super::{Device, one_line};
use lowbeam_gpu::kernel::{Schedule, Source, Spec, generate};
use lowbeam_plan::{Error, Result};
use pollster::block_on;
use std::sync::PoisonError;
use wgpu::{ComputePipeline, ShaderRuntimeChecks};

/// Who wrote a kernel.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Author {
    /// It has the runtime's bind group layout, and writes its shared memory before it reads it.
    Runtime,
    /// Its layout is inferred from its source, its shared memory starts as zeros, and every access is checked.
    User,
}

impl Device {
    /// One of the runtime's kernels. Each distinct source is compiled once, for all models.
    pub(crate) fn pipeline(&self, spec: &Spec, schedule: &Schedule) -> Result<ComputePipeline> {
        let source = generate(spec, schedule, &self.capabilities.target);
        self.compile_once(&source, Author::Runtime)
    }

    /// Likewise a kernel of this crate that has bindings of its own. It is compiled as a user's is.
    pub(crate) fn standalone_pipeline(&self, text: &str, name: &'static str) -> Result<ComputePipeline> {
        self.compile_once(&Source { name, text: text.into() }, Author::User)
    }

    fn compile_once(&self, source: &Source, author: Author) -> Result<ComputePipeline> {
        let mut pipelines = self.pipelines.lock().unwrap_or_else(PoisonError::into_inner);
        let cell = pipelines.entry(source.digest()).or_default().clone();
        // Other threads may compile other kernels meanwhile.
        drop(pipelines);
        let outcome = cell.get_or_init(|| self.compile(&source.text, source.name, author)).clone();
        if outcome.is_err() {
            // A failure is not remembered, since a compiler that lacked memory may succeed later.
            self.pipelines.lock().unwrap_or_else(PoisonError::into_inner).remove(&source.digest());
        }
        outcome
    }

    /// How many distinct kernels it has compiled.
    #[cfg(test)]
    pub(crate) fn compiled_count(&self) -> usize {
        self.pipelines.lock().unwrap().len()
    }

    /// Compiles a user's kernel. `name` is for messages.
    pub fn compile_custom(&self, text: &str, name: &str) -> Result<ComputePipeline> {
        self.compile(text, name, Author::User)
    }

    fn compile(&self, text: &str, name: &str, author: Author) -> Result<ComputePipeline> {
        let doing = format!("compiling the {name} kernel");
        let module = self.shader_module(text, name, author, &doing)?;
        self.guarded(&doing, || {
            let layout = (author == Author::Runtime).then(|| {
                self.raw.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                    label: None,
                    bind_group_layouts: &[Some(&self.bind_group_layout)],
                    immediate_size: 0,
                })
            });
            self.raw.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: Some(name),
                layout: layout.as_ref(),
                module: &module,
                entry_point: None,
                compilation_options: wgpu::PipelineCompilationOptions {
                    constants: &[],
                    zero_initialize_workgroup_memory: author == Author::User,
                },
                cache: None,
            })
        })
    }

    fn shader_module(&self, text: &str, name: &str, author: Author, doing: &str) -> Result<wgpu::ShaderModule> {
        // The runtime's own kernels drop the checks that would halve their speed, except where tests run.
        let is_trusted = author == Author::Runtime && !cfg!(debug_assertions);
        let checks = if is_trusted { ShaderRuntimeChecks::unchecked() } else { ShaderRuntimeChecks::checked() };
        let source = wgpu::ShaderSource::Wgsl(text.into());
        let descriptor = wgpu::ShaderModuleDescriptor { label: Some(name), source };
        let mut messages = Vec::new();
        let module = self.guarded(doing, || {
            // SAFETY: a trusted kernel's loops end, and its indices follow from a checked plan and a checked step.
            let module = unsafe { self.raw.create_shader_module_trusted(descriptor, checks) };
            messages = block_on(module.get_compilation_info()).messages;
            module
        });
        // The compiler's own message says more than wgpu's error does.
        module.map_err(|error| match messages.first() {
            Some(first) => {
                Error::new(format!("{} failed while {doing}: {}", self.adapter.info.name, one_line(&first.message)))
            }
            None => error,
        })
    }
}
