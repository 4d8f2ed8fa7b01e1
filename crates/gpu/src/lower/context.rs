//! A lowering in progress: the launches so far, and the addresses and sizes that the next one needs.

use super::launch::{Launch, Lowered, Scratch, StepAddresses};
use super::views::{View, Views};
use crate::kernel::args::{BatchArgs, CountIndex, CudaGemvArgs, DeviceStruct};
use crate::kernel::{DeviceProfile, MatmulSpec, Schedule, Spec, Target};
use crate::load::DeviceModel;
use crate::schedules::Schedules;
use crate::step::{Bucket, GraphKey, Slice};
use lowbeam_plan::{CacheRegion, Plan, Result, Rope, Rows, Value};
use std::collections::{BTreeMap, HashMap};

pub struct Lowering<'a> {
    pub model: &'a DeviceModel,
    pub target: &'a Target,
    /// Whether a row's bits must not depend on its batch.
    pub deterministic: bool,
    /// Whether some span of the step has LoRA adapters.
    pub has_lora: bool,
    /// Whether some row is an image's token.
    pub has_images: bool,
    /// Whether sparse attention selects and gathers its keys. Otherwise every row sees all, and it runs as dense
    /// attention does. That rounds differently, so a deterministic step never takes it.
    pub is_sparse: bool,
    /// The plan of the stage that is being lowered: the model's, or that of a skill which replaces the stage.
    pub plan: &'a Plan,
    /// The bucket of the slice that is being lowered.
    pub bucket: Bucket,
    /// The banks that the next launches bind. A kernel that reads no weights ignores them.
    pub banks: [usize; 2],
    /// Likewise their share of the KV cache or of the recurrent state.
    pub cache_region: Option<CacheRegion>,
    /// The route, and the slots in a block, for which [`Scratch::SortedRows`] was last filled.
    pub sorted_for: Option<(Value, usize)>,
    /// The last launch, if a convolution could still join it.
    pub last_gemv: Option<OneRowGemv>,
    pub views: Views,
    slice: &'a Slice,
    addresses: StepAddresses,
    schedules: &'a Schedules,
    /// The answers of `schedules`, which takes a lock for each and, while tuning, runs the cost model anew.
    known_schedules: HashMap<Spec, Schedule>,
    launches: Vec<Launch>,
    scratch_bytes: BTreeMap<Scratch, usize>,
}

/// A GEMV whose first part computes the whole of a value that has one row.
pub struct OneRowGemv {
    /// The address of that value.
    pub out: u64,
    pub spec: MatmulSpec,
    pub args: CudaGemvArgs,
}

impl<'a> Lowering<'a> {
    /// Begins with the model's own plan, and the whole step.
    pub fn new(
        model: &'a DeviceModel,
        schedules: &'a Schedules,
        deterministic: bool,
        key: &'a GraphKey,
        addresses: StepAddresses,
    ) -> Self {
        let whole_step = &key.slices[0];
        Self {
            model,
            target: &schedules.target,
            deterministic,
            has_lora: key.has_lora,
            has_images: key.has_images,
            is_sparse: key.is_sparse || deterministic,
            plan: &model.plan,
            bucket: whole_step.bucket,
            banks: [0; 2],
            cache_region: None,
            sorted_for: None,
            last_gemv: None,
            views: Views::new(model, key, schedules.target.profile().takes_strided_heads),
            slice: whole_step,
            addresses,
            schedules,
            known_schedules: HashMap::new(),
            launches: Vec::new(),
            scratch_bytes: BTreeMap::new(),
        }
    }

    /// Makes the next launches those of a plan's weights, for a slice's rows.
    pub fn enter(&mut self, plan: &'a Plan, slice: &'a Slice) {
        if self.slice != slice {
            self.sorted_for = None;
        }
        self.plan = plan;
        self.slice = slice;
        self.bucket = slice.bucket;
    }

    pub fn finish(self) -> Lowered {
        self.schedules.note_launches(self.launches.iter().map(|launch| (launch.name.as_str(), &launch.spec)));
        Lowered { launches: self.launches, scratch_bytes: self.scratch_bytes }
    }

    pub fn profile(&self) -> &'static DeviceProfile {
        self.target.profile()
    }

    /// Adds a launch. `grid` gives its blocks, from the schedule that the spec gets.
    pub fn launch(
        &mut self,
        name: impl Into<String>,
        spec: Spec,
        args: impl DeviceStruct,
        grid: impl FnOnce(&Schedule) -> [usize; 3],
    ) -> Result<()> {
        let schedule = self.schedule(&spec)?;
        self.last_gemv = None;
        self.launches.push(Launch {
            name: name.into(),
            grid: grid(&schedule),
            spec,
            schedule,
            args: args.to_bytes(self.target.language()),
            banks: self.banks,
            cache_region: self.cache_region,
        });
        Ok(())
    }

    /// Takes the last launch back, so that a fused one can take its place.
    pub fn remove_last_launch(&mut self) {
        self.launches.pop();
    }

    pub fn last_spec(&self) -> Option<&Spec> {
        self.launches.last().map(|launch| &launch.spec)
    }

    /// A spec's schedule. It fails if no schedule fits the device.
    pub fn schedule(&mut self, spec: &Spec) -> Result<Schedule> {
        if !self.known_schedules.contains_key(spec) {
            self.known_schedules.insert(spec.clone(), self.schedules.get(spec)?);
        }
        Ok(self.known_schedules[spec].clone())
    }

    /// Asks for at least so many bytes of scratch memory, and returns their address. In a first lowering that is null.
    pub fn scratch(&mut self, kind: Scratch, bytes: usize) -> u64 {
        let needed = self.scratch_bytes.entry(kind).or_default();
        *needed = bytes.max(*needed);
        self.addresses.scratch.get(&kind).copied().unwrap_or(0)
    }

    /// The same, for so many 32-bit numbers.
    pub fn scratch_numbers(&mut self, kind: Scratch, count: usize) -> u64 {
        self.scratch(kind, size_of::<f32>() * count)
    }

    /// Where the slice's batch metadata is. This holds for the next launch only, whose timestamp it names.
    pub fn batch(&self) -> BatchArgs {
        let offsets = self.bucket.metadata_offsets();
        let timestamp_offset = (size_of::<u64>() * self.launches.len()) as u64;
        BatchArgs {
            words: self.metadata_address(0),
            spans: self.metadata_address(offsets.spans),
            outputs: self.metadata_address(offsets.outputs),
            timestamp: self.addresses.timestamps.map_or(0, |first| first + timestamp_offset),
        }
    }

    /// The address of a word of the slice's batch metadata.
    pub fn metadata_address(&self, word: usize) -> u64 {
        self.addresses.metadata + (size_of::<u32>() * (self.slice.first_word + word)) as u64
    }

    /// The address of the slice's rows of a value. A skill's rows may be narrower than the model's, but they begin
    /// where those would.
    pub fn address(&self, value: Value) -> u64 {
        let value = self.views.get(value).filter(View::is_reshape).map_or(value, |view| view.x);
        let shape = self.model.plan.shape(value);
        let rows_before = shape.row_count(self.slice.offset.rows, self.slice.offset.outputs);
        self.model.address(value) + (size_of::<f32>() * rows_before * shape.width) as u64
    }

    pub fn address_or_null(&self, value: Option<Value>) -> u64 {
        value.map_or(0, |value| self.address(value))
    }

    /// The address of the slice's rows of a RoPE's cos and sin, as they are `lag` positions before each row.
    pub fn cos_sin_address(&self, rope: &Rope, lag: usize) -> u64 {
        let Some(table) = self.model.rope_tables.iter().find(|table| table.serves(rope, lag)) else { return 0 };
        table.cos_sin + (size_of::<[f32; 2]>() * self.slice.offset.rows * rope.frequencies.len()) as u64
    }

    /// The most tokens that a value has in this bucket. In a MoE layer, each may have a row for each of its experts.
    pub fn tokens(&self, value: Value) -> usize {
        if self.is_of_every_token(value) { self.bucket.rows } else { self.bucket.outputs }
    }

    /// Which count of the batch metadata gives the true number of those tokens.
    pub fn count_index(&self, value: Value) -> CountIndex {
        if self.is_of_every_token(value) { CountIndex::Tokens } else { CountIndex::Outputs }
    }

    fn is_of_every_token(&self, value: Value) -> bool {
        self.model.plan.shape(value).rows == Rows::Tokens
    }

    /// The offset of the layer's share within a page or a state slot, and the size of that share, in bytes.
    pub fn cache_start_and_bytes(&self) -> (u64, u64) {
        self.cache_region.map_or((0, 0), |region| (region.start as u64, region.bytes as u64))
    }
}
