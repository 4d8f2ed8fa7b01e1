//! A step's launches as dispatches that are ready to encode. This is wgpu's counterpart of a CUDA graph.

use super::work::Work;
use crate::device::{Bindings, Buffer, Device};
use lowbeam_gpu::kernel::{Schedule, Spec};
use lowbeam_gpu::{ARGS_BYTES, Launch};
use lowbeam_plan::{Remedy, Result, ensure};
use rayon::prelude::*;
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use wgpu::{BufferUsages, ComputePass, ComputePipeline, QuerySet};

/// Its bind groups hold the buffers that they were made with, so it is out of date once any of those is replaced.
pub struct DispatchList {
    dispatches: Vec<Dispatch>,
    /// That of each dispatch.
    pub work: Vec<Work>,
    /// The arguments of all dispatches, kept here so that they stay in the device's count of its memory.
    _args: Buffer,
}

struct Dispatch {
    /// What profiles call it.
    name: String,
    pipeline: ComputePipeline,
    bind_group: wgpu::BindGroup,
    args_offset: u32,
    grid: [u32; 3],
}

impl DispatchList {
    /// `bindings_of` must depend only on a launch's banks and its cache region.
    pub fn new<'a>(
        device: &Device,
        launches: &[Launch],
        bindings_of: impl Fn(&Launch) -> Bindings<'a>,
    ) -> Result<Self> {
        check_grids(device, launches)?;
        let pipelines = compile_all(device, launches)?;
        let args_bytes: Vec<u8> = launches.iter().flat_map(|launch| launch.args.iter().copied()).collect();
        let args = device.allocate(args_bytes.len(), BufferUsages::UNIFORM | BufferUsages::COPY_DST, "arguments")?;

        let mut dispatches = Vec::new();
        device.guarded("preparing a step", || {
            device.queue.write_buffer(&args, 0, &args_bytes);
            // Launches share their bind groups, whose descriptors then stay in the device's caches.
            let mut bind_groups = HashMap::new();
            for (index, launch) in launches.iter().enumerate() {
                let bind_group = bind_groups
                    .entry((launch.banks, launch.cache_region))
                    .or_insert_with(|| bindings_of(launch).create_group(&device.raw, &device.bind_group_layout, &args));
                dispatches.push(Dispatch {
                    name: launch.name.clone(),
                    pipeline: pipelines[&(&launch.spec, &launch.schedule)].clone(),
                    bind_group: bind_group.clone(),
                    args_offset: (index * ARGS_BYTES) as u32,
                    grid: launch.grid.map(|workgroups| workgroups as u32),
                });
            }
        })?;
        Ok(Self { dispatches, work: launches.iter().map(|launch| Work::of(&launch.spec)).collect(), _args: args })
    }

    pub fn names(&self) -> impl ExactSizeIterator<Item = &String> {
        self.dispatches.iter().map(|dispatch| &dispatch.name)
    }

    /// Records some of the dispatches. With `timestamps`, the time is noted before the list's first and after each.
    pub fn encode(&self, pass: &mut ComputePass, indices: Range<usize>, timestamps: Option<&QuerySet>) {
        if let Some(timestamps) = timestamps
            && indices.start == 0
        {
            pass.write_timestamp(timestamps, 0);
        }
        for index in indices {
            let dispatch = &self.dispatches[index];
            let [x, y, z] = dispatch.grid;
            pass.set_pipeline(&dispatch.pipeline);
            pass.set_bind_group(0, &dispatch.bind_group, &[dispatch.args_offset]);
            pass.dispatch_workgroups(x, y, z);
            if let Some(timestamps) = timestamps {
                pass.write_timestamp(timestamps, index as u32 + 1);
            }
        }
    }
}

fn check_grids(device: &Device, launches: &[Launch]) -> Result<()> {
    let limit = device.raw.limits().max_compute_workgroups_per_dimension as usize;
    ensure!(
        launches.iter().flat_map(|launch| launch.grid).all(|workgroups| workgroups <= limit),
        [Remedy::SmallerPrefillBatch],
        "a step needs more than the {limit} workgroups that {} starts at once",
        device.adapter
    );
    Ok(())
}

/// Compiles each distinct kernel, in parallel.
pub fn compile_all<'a>(
    device: &Device,
    launches: &'a [Launch],
) -> Result<HashMap<(&'a Spec, &'a Schedule), ComputePipeline>> {
    let kernels: HashSet<_> = launches.iter().map(|launch| (&launch.spec, &launch.schedule)).collect();
    kernels.into_par_iter().map(|(spec, schedule)| Ok(((spec, schedule), device.pipeline(spec, schedule)?))).collect()
}
