//! The one bind group layout that all of the runtime's kernels use. `common/prelude.wgsl` in `lowbeam-gpu` is its other
//! side.

use lowbeam_gpu::ARGS_BYTES;
use wgpu::{BindingResource, Buffer, BufferBindingType};

const READ_ONLY: BufferBindingType = BufferBindingType::Storage { read_only: true };
const READ_WRITE: BufferBindingType = BufferBindingType::Storage { read_only: false };

/// The type of each binding, in the order of [`Bindings::create_group`].
const BINDING_TYPES: [BufferBindingType; 7] =
    [BufferBindingType::Uniform, READ_WRITE, READ_WRITE, READ_ONLY, READ_ONLY, READ_WRITE, READ_WRITE];

pub fn create_layout(device: &wgpu::Device) -> wgpu::BindGroupLayout {
    let mut entries = Vec::new();
    for (binding, ty) in (0..).zip(BINDING_TYPES) {
        // A dynamic offset picks each dispatch's arguments, so that many dispatches can share a bind group.
        let has_dynamic_offset = ty == BufferBindingType::Uniform;
        entries.push(wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset, min_binding_size: None },
            count: None,
        });
    }
    device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries })
}

/// The buffers that a launch reads and writes.
pub struct Bindings<'a> {
    /// The activations, the constants and the batch metadata.
    pub heap: &'a Buffer,
    /// Two banks of weights.
    pub banks: [&'a Buffer; 2],
    /// The layer's KV cache or recurrent state. A launch that has neither must have the heap here.
    pub cache: &'a Buffer,
}

impl Bindings<'_> {
    /// `args` has the arguments of all launches, [`ARGS_BYTES`] apart.
    pub fn create_group(
        &self,
        device: &wgpu::Device,
        layout: &wgpu::BindGroupLayout,
        args: &Buffer,
    ) -> wgpu::BindGroup {
        let args = wgpu::BufferBinding { buffer: args, offset: 0, size: wgpu::BufferSize::new(ARGS_BYTES as u64) };
        // WGSL cannot cast a pointer, so a buffer that kernels see under two types is bound twice.
        let resources = [
            BindingResource::Buffer(args),
            self.heap.as_entire_binding(),
            self.heap.as_entire_binding(),
            self.banks[0].as_entire_binding(),
            self.banks[1].as_entire_binding(),
            self.cache.as_entire_binding(),
            self.cache.as_entire_binding(),
        ];
        let entries: Vec<_> =
            (0..).zip(resources).map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource }).collect();
        device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries })
    }
}
