//! A bucket's launches as dispatches that are ready to encode.

use crate::device::{BINDINGS, Device};
use lowbeam_gpu::kernel::generate;
use lowbeam_gpu::{ARGS_BYTES, Launch};
use lowbeam_plan::{Remedy, Result, ensure};
use rayon::prelude::*;
use std::collections::{HashMap, HashSet};
use wgpu::{Buffer, BufferUsages};

pub struct Program {
    pub dispatches: Vec<Dispatch>,
}

pub struct Dispatch {
    pub name: String,
    pipeline: wgpu::ComputePipeline,
    group: wgpu::BindGroup,
    /// Of its arguments.
    offset: u32,
    grid: [u32; 3],
}

impl Program {
    /// `buffers` gives what a launch binds after its arguments: the heap twice, two banks, and its cache twice.
    pub fn new<'a>(
        device: &Device,
        launches: Vec<Launch>,
        buffers: impl Fn(&Launch) -> [&'a Buffer; BINDINGS as usize - 1],
    ) -> Result<Self> {
        let most = device.device.limits().max_compute_workgroups_per_dimension as usize;
        let fits = launches.iter().all(|launch| launch.grid.iter().all(|&blocks| blocks <= most));
        ensure!(
            fits,
            [Remedy::SmallerPrefillBatch],
            "a step needs more than the {most} workgroups that {} starts at once",
            device.adapter
        );
        let distinct: HashSet<_> = launches.iter().map(|launch| (&launch.spec, &launch.schedule)).collect();
        let compile =
            |kernel @ (spec, schedule)| Ok((kernel, device.pipeline(&generate(spec, schedule, &device.target))?));
        let pipelines: HashMap<_, _> = distinct.into_par_iter().map(compile).collect::<Result<_>>()?;

        let args: Vec<u8> = launches.iter().flat_map(|launch| launch.args.iter().copied()).collect();
        let uniforms = device.buffer(args.len(), BufferUsages::UNIFORM | BufferUsages::COPY_DST, "arguments")?;
        let bind = |buffers: [&Buffer; BINDINGS as usize - 1]| {
            let args =
                wgpu::BufferBinding { buffer: &uniforms, offset: 0, size: wgpu::BufferSize::new(ARGS_BYTES as u64) };
            let resources =
                [wgpu::BindingResource::Buffer(args)].into_iter().chain(buffers.map(Buffer::as_entire_binding));
            let entries: Vec<_> =
                (0..).zip(resources).map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource }).collect();
            device.device.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout: &device.layout,
                entries: &entries,
            })
        };
        // Launches share their bind groups, whose descriptors then stay in the device's caches.
        let mut groups = HashMap::new();
        let dispatch = |(index, launch): (usize, &Launch)| Dispatch {
            name: launch.name.clone(),
            pipeline: pipelines[&(&launch.spec, &launch.schedule)].clone(),
            group: groups.entry((launch.banks, launch.cache_region)).or_insert_with(|| bind(buffers(launch))).clone(),
            offset: (index * ARGS_BYTES) as u32,
            grid: launch.grid.map(|blocks| blocks as u32),
        };
        device.guarded("preparing a step", || {
            device.queue.write_buffer(&uniforms, 0, &args);
            Self { dispatches: launches.iter().enumerate().map(dispatch).collect() }
        })
    }

    /// One compute pass. With `stamps`, the time is noted before the first dispatch and after each.
    pub fn encode(&self, encoder: &mut wgpu::CommandEncoder, stamps: Option<&wgpu::QuerySet>) {
        let mut pass = encoder.begin_compute_pass(&Default::default());
        stamps.inspect(|stamps| pass.write_timestamp(stamps, 0));
        for (index, Dispatch { pipeline, group, offset, grid: [x, y, z], .. }) in (1..).zip(&self.dispatches) {
            pass.set_pipeline(pipeline);
            pass.set_bind_group(0, group, &[*offset]);
            pass.dispatch_workgroups(*x, *y, *z);
            stamps.inspect(|stamps| pass.write_timestamp(stamps, index));
        }
    }
}
