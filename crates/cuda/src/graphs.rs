//! A model's CUDA graphs: one for each [`GraphKey`] that its steps have had.
//!
//! A graph holds the addresses of the batch metadata and of the scratch memory, which all graphs share. So when either
//! buffer has to grow, all graphs are dropped and recorded again.

use crate::driver::{Allocation, Graph, KernelLaunch, Stream};
use crate::kernels::Kernels;
use crate::memory::SMALLER_STEP;
use lowbeam_gpu::{DeviceModel, GraphKey, Profiler, Scratch, StepAddresses};
use lowbeam_plan::Result;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Instant;

const INITIAL_METADATA_BYTES: usize = 1 << 20;
/// The metadata's buffer grows to twice what a step needs, but by no more than this. Images' features can be large.
const MAX_SPARE_METADATA_BYTES: usize = 16 << 20;
/// The kernels' timestamps count nanoseconds.
const TICK_SECONDS: f64 = 1e-9;

pub struct Graphs {
    kernels: Arc<Kernels>,
    /// The generation of the schedules with which the graphs were recorded. Tuning starts a new one.
    generation: u64,
    graphs: HashMap<GraphKey, StepGraph>,
    metadata: Allocation,
    scratch: Allocation,
}

struct StepGraph {
    graph: Graph,
    /// The name of each launch, for a profile.
    launch_names: Vec<String>,
    /// A timestamp for each launch, and then the counters of split-K and the like. Those must stay zero between steps,
    /// so they cannot lie in the shared scratch memory.
    timestamps_and_counters: Allocation,
}

/// The memory that one graph needs.
struct MemoryNeeds {
    /// The bytes of each buffer within the shared scratch memory.
    scratch: BTreeMap<Scratch, usize>,
    counter_bytes: usize,
    timestamp_bytes: usize,
}

impl MemoryNeeds {
    /// Finds them by lowering the step once with no addresses.
    fn of(kernels: &Kernels, model: &DeviceModel, key: &GraphKey) -> Result<Self> {
        let lowered = kernels.lower(model, key, StepAddresses::default())?;
        let mut scratch = lowered.scratch_bytes;
        let counter_bytes = scratch.remove(&Scratch::Counters).unwrap_or(0);
        // A profile adds one launch, whose timestamp closes the last interval.
        let timestamp_bytes = (size_of::<u64>() * (lowered.launches.len() + 1)).next_multiple_of(1024);
        Ok(Self { scratch, counter_bytes, timestamp_bytes })
    }

    /// Packing puts the batch metadata after the scratch buffers, so from address 0 its address is their size.
    fn scratch_bytes(&self) -> usize {
        StepAddresses::packed(0, self.scratch.clone()).metadata as usize
    }
}

impl Graphs {
    /// The scratch memory that is enough for the steps of all these keys. It fails if one has a kernel that does not
    /// fit the GPU.
    pub fn scratch_bytes_for(kernels: &Kernels, model: &DeviceModel, keys: &[GraphKey]) -> Result<usize> {
        let mut bytes = 0;
        for key in keys {
            bytes = MemoryNeeds::of(kernels, model, key)?.scratch_bytes().max(bytes);
        }
        Ok(bytes)
    }

    pub fn new(kernels: Arc<Kernels>, stream: &Stream, scratch_bytes: usize) -> Result<Self> {
        Ok(Self {
            generation: kernels.schedules.generation(),
            kernels,
            graphs: HashMap::new(),
            metadata: allocate_metadata(stream, INITIAL_METADATA_BYTES)?,
            scratch: allocate_scratch(stream, scratch_bytes)?,
        })
    }

    pub fn scratch_bytes(&self) -> usize {
        self.scratch.bytes()
    }

    /// Drops all graphs, once none is running.
    pub fn clear(&mut self, stream: &Stream) -> Result<()> {
        stream.synchronize()?;
        self.graphs.clear();
        Ok(())
    }

    /// Drops the graphs whose launches depend on the skills that are loaded.
    pub fn clear_those_with_skills(&mut self, stream: &Stream) -> Result<()> {
        stream.synchronize()?;
        self.graphs.retain(|key, _| !key.has_skills());
        Ok(())
    }

    /// Drops all graphs if tuning has changed the schedules since they were recorded.
    pub fn clear_if_outdated(&mut self, stream: &Stream) -> Result<()> {
        let generation = self.kernels.schedules.generation();
        if generation != self.generation {
            self.generation = generation;
            self.clear(stream)?;
        }
        Ok(())
    }

    /// Makes room for so many bytes of batch metadata.
    pub fn reserve_metadata(&mut self, stream: &Stream, bytes: usize) -> Result<()> {
        if bytes > self.metadata.bytes() {
            self.clear(stream)?;
            self.metadata = allocate_metadata(stream, bytes + bytes.min(MAX_SPARE_METADATA_BYTES))?;
        }
        Ok(())
    }

    /// Records the graph for a key, unless there is one. With `profiling`, its kernels write timestamps.
    pub fn record(&mut self, stream: &Stream, model: &DeviceModel, key: &GraphKey, profiling: bool) -> Result<()> {
        if self.graphs.contains_key(key) {
            return Ok(());
        }
        if GraphKey::are_too_many(self.graphs.keys(), model) {
            self.clear_those_with_skills(stream)?;
        }
        let start = Instant::now();
        let needs = MemoryNeeds::of(&self.kernels, model, key)?;
        if needs.scratch_bytes() > self.scratch.bytes() {
            self.clear(stream)?;
            self.scratch = allocate_scratch(stream, needs.scratch_bytes())?;
        }
        let graph = self.capture(stream, model, key, needs, profiling)?;
        tracing::debug!("recorded a graph in {} ms for {:?}", start.elapsed().as_millis(), key.bucket());
        self.graphs.insert(key.clone(), graph);
        Ok(())
    }

    fn capture(
        &self,
        stream: &Stream,
        model: &DeviceModel,
        key: &GraphKey,
        needs: MemoryNeeds,
        profiling: bool,
    ) -> Result<StepGraph> {
        let timestamps_and_counters =
            stream.allocate(needs.timestamp_bytes + needs.counter_bytes, "a step's counters", SMALLER_STEP)?;
        let timestamps = timestamps_and_counters.address();
        let mut scratch = StepAddresses::packed(self.scratch.address(), needs.scratch).scratch;
        scratch.insert(Scratch::Counters, timestamps + needs.timestamp_bytes as u64);
        let addresses =
            StepAddresses { metadata: self.metadata.address(), timestamps: profiling.then_some(timestamps), scratch };

        let launches = self.kernels.lower(model, key, addresses)?.launches;
        let functions = self.kernels.functions(&launches)?;
        let target = self.kernels.target();
        let kernel_launches =
            launches.iter().zip(functions).enumerate().map(|(index, (launch, function))| KernelLaunch {
                function,
                grid: launch.grid,
                threads: launch.schedule.threads,
                shared_bytes: launch.schedule.shared_bytes(&launch.spec, target),
                args: &launch.args,
                // Kernels read the batch metadata before their PDL wait, so the first must not start early.
                uses_pdl: index > 0 && target.profile().has_pdl,
            });
        let graph = stream.capture_graph(kernel_launches)?;
        let launch_names = launches.into_iter().map(|launch| launch.name).collect();
        Ok(StepGraph { graph, launch_names, timestamps_and_counters })
    }

    /// Uploads a step's batch metadata, and launches its graph, which must have been recorded. With a profiler, it also
    /// waits for the timestamps.
    pub fn replay(
        &self,
        stream: &Stream,
        key: &GraphKey,
        metadata: &[u32],
        profiler: Option<&mut Profiler>,
    ) -> Result<()> {
        let step_graph = &self.graphs[key];
        stream.upload(self.metadata.address(), bytemuck::cast_slice(metadata))?;
        stream.launch_graph(&step_graph.graph)?;
        if let Some(profiler) = profiler {
            let mut timestamps = vec![0u64; step_graph.launch_names.len()];
            stream.download(step_graph.timestamps_and_counters.address(), &mut timestamps)?;
            profiler.add(step_graph.launch_names.iter(), &timestamps, TICK_SECONDS);
        }
        Ok(())
    }
}

fn allocate_metadata(stream: &Stream, bytes: usize) -> Result<Allocation> {
    stream.allocate(bytes, "a step's batch metadata", SMALLER_STEP)
}

fn allocate_scratch(stream: &Stream, bytes: usize) -> Result<Allocation> {
    stream.allocate(bytes, "a step's scratch memory", SMALLER_STEP)
}
