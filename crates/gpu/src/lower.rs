//! A model's stages as the launches of one bucket.

use crate::adapters::Shrunk;
use crate::frame::Bucket;
use crate::kernel::args::{
    BatchArgs, CombineArgs, ConvArgs, CountIndex, DeltaArgs, DeviceStruct, ElementwiseArgs, EmbedArgs, FusedConvArgs,
    Gather, RopeArgs, RopeTableArgs, RouteArgs, SampleArgs, TimestampArgs,
};
use crate::kernel::{Schedule, Spec, Target};
use crate::model::{DeviceModel, Loaded, RopeTable};
use crate::outline::{GraphKey, Slice};
use crate::products::LoneRow;
use crate::schedules::Schedules;
use lowbeam_plan::stage::{Elementwise, FusedDelta, Stage};
use lowbeam_plan::{CacheRegion, HeadOrder, Index, Plan, Result, Rope, Rows, Value};
use std::collections::{BTreeMap, HashMap};

/// The columns that a block takes where no norm ties a row together.
const MAP_RUN: usize = 1024;
const PICK_SLICES: usize = 32;

pub struct Launch {
    /// For profiles.
    pub name: String,
    pub spec: Spec,
    pub schedule: Schedule,
    pub grid: [usize; 3],
    pub args: Vec<u8>,
    /// What it reads beside the common memory, for devices that must bind that.
    pub banks: [usize; 2],
    pub cache_region: Option<CacheRegion>,
}

/// Memory that launches hand to one another. Counters must be zero between launches, and kernels leave them so.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scratch {
    Counters,
    Partials,
    Operand,
    Slots,
    Sorted,
    Experts,
    Middle,
    Up(usize),
    Addends(usize),
}

/// Where a bucket's own memory is. A first lowering, with all of it null, finds how much is needed.
#[derive(Clone, Default)]
pub struct StepAddresses {
    pub metadata: u64,
    /// When profiling: a time stamp for each launch.
    pub timestamps: Option<u64>,
    pub scratch: BTreeMap<Scratch, u64>,
}

impl StepAddresses {
    /// Lays what a lowering needs out from `start` on, and puts the frame after it.
    pub fn packed(start: u64, needs: BTreeMap<Scratch, usize>) -> Self {
        let mut end = start;
        let take = |(kind, bytes): (Scratch, usize)| {
            let at = end;
            end += bytes.max(1).next_multiple_of(256) as u64;
            (kind, at)
        };
        let scratch = needs.into_iter().map(take).collect();
        Self { metadata: end, timestamps: None, scratch }
    }
}

pub struct Lowered {
    pub launches: Vec<Launch>,
    pub scratch_bytes: BTreeMap<Scratch, usize>,
}

pub struct Lowering<'a> {
    pub model: &'a DeviceModel,
    pub target: &'a Target,
    pub deterministic: bool,
    /// Of the stage and the slice that are being lowered.
    pub plan: &'a Plan,
    pub bucket: Bucket,
    slice: &'a Slice,
    pub adapted: bool,
    /// What LoRAs add to each side of the present stack.
    pub addends: HashMap<usize, u64>,
    pub shrunk: Option<Shrunk>,
    /// The route, and the size of its blocks, that the sorted slots are for.
    pub sorted: Option<(Value, usize)>,
    /// Of the launches being made.
    pub banks: [usize; 2],
    /// The last launch, if it is such.
    pub lone_row: Option<LoneRow>,
    pub launches: Vec<Launch>,
    kept: Option<CacheRegion>,
    chosen: &'a Schedules,
    places: StepAddresses,
    needs: BTreeMap<Scratch, usize>,
    schedules: HashMap<Spec, Schedule>,
}

/// Returns the launches, and the bytes of scratch memory that they need.
pub fn lower(
    model: &DeviceModel,
    chosen: &Schedules,
    deterministic: bool,
    outline: &GraphKey,
    places: StepAddresses,
) -> Result<Lowered> {
    let ((needs, schedules, launches), target) = (Default::default(), &chosen.target);
    let whole @ &Slice { bucket, .. } = &outline.slices[0];
    let mut lowering = Lowering {
        model,
        target,
        deterministic,
        plan: &model.plan,
        bucket,
        slice: whole,
        adapted: outline.adapted,
        addends: HashMap::new(),
        shrunk: None,
        sorted: None,
        banks: [0; 2],
        lone_row: None,
        kept: None,
        chosen,
        places,
        needs,
        schedules,
        launches,
    };
    // WGSL's sine is too rough for large angles, so there the host makes the turns.
    for RopeTable { rope, frequencies, cos_sin: turns } in
        model.rope_tables.iter().filter(|_| target.wgsl_features().is_none())
    {
        let args = RopeTableArgs {
            batch: lowering.batch(),
            frequencies: *frequencies,
            cos_sin: *turns,
            pairs: rope.frequencies.len(),
            magnitude: rope.magnitude,
        };
        lowering.launch("turns", Spec::RopeTable, args, |_| [bucket.rows, 1, 1])?;
    }
    for (at, shared) in model.stages.iter().enumerate().take(outline.stages.end).skip(outline.stages.start) {
        let (out, first) = (shared.stage.outputs()[0], outline.runs.partition_point(|run| run.0 < at));
        let own = &outline.runs[first..outline.runs.partition_point(|run| run.0 <= at)];
        for &(_, slot, slice) in if own.is_empty() { &[(0, 0, 0)] } else { own } {
            let (plan, loaded) =
                model.skills.get(&slot).map_or((&model.plan, shared), |skill| (&skill.plan, &skill.stages[&at]));
            lowering.enter(plan, &outline.slices[slice]);
            if plan.runs(out, outline.drafting) && plan.holds(out) && lowering.rows(out).0 > 0 {
                (lowering.banks, lowering.kept) = ([0; 2], loaded.kept);
                lowering.stage(loaded)?;
            }
        }
    }
    lowering.enter(&model.plan, whole);
    if bucket.samples {
        lowering.pick(model.plan.logits(outline.drafting))?;
    }
    if lowering.places.timestamps.is_some() {
        lowering.launch("end", Spec::Timestamp, TimestampArgs { batch: lowering.batch() }, |_| [1; 3])?;
    }
    chosen.note(&lowering.launches);
    Ok(Lowered { launches: lowering.launches, scratch_bytes: lowering.needs })
}

impl<'a> Lowering<'a> {
    fn enter(&mut self, plan: &'a Plan, slice: &'a Slice) {
        self.sorted.take_if(|_| self.slice != slice);
        (self.plan, self.slice, self.bucket) = (plan, slice, slice.bucket);
    }

    /// Of the present slice's rows. A skill's may be narrower than the model's, but begin where those would.
    pub fn address(&self, value: Value) -> u64 {
        let shape = self.model.plan.shape(value);
        let lowbeam_plan::StepOffset { rows, outputs } = self.slice.before;
        self.model.address(value) + (4 * shape.row_count(rows, outputs) * shape.width) as u64
    }

    /// Likewise of the turns of a rotation.
    pub fn turns(&self, rope: &Rope) -> u64 {
        let known = self.model.rope_tables.iter().find(|table| table.rope == *rope);
        known.map_or(0, |table| table.cos_sin + (8 * self.slice.before.rows * rope.frequencies.len()) as u64)
    }

    /// The frame with which the next launch's arguments begin.
    pub fn batch(&self) -> BatchArgs {
        let frame = self.places.metadata + 4 * self.slice.start as u64;
        let [spans, outputs, ..] = self.bucket.starts().map(|word| frame + 4 * word as u64);
        let stamp = self.places.timestamps.map_or(0, |stamps| stamps + 8 * self.launches.len() as u64);
        BatchArgs { words: frame, spans, outputs, timestamp: stamp }
    }

    pub fn schedule(&mut self, spec: &Spec) -> Result<Schedule> {
        if !self.schedules.contains_key(spec) {
            self.schedules.insert(spec.clone(), self.chosen.get(spec)?);
        }
        Ok(self.schedules[spec].clone())
    }

    pub fn launch(
        &mut self,
        name: impl Into<String>,
        spec: Spec,
        args: impl DeviceStruct,
        grid: impl FnOnce(&Schedule) -> [usize; 3],
    ) -> Result<()> {
        let schedule = self.schedule(&spec)?;
        self.lone_row = None;
        self.launches.push(Launch {
            name: name.into(),
            grid: grid(&schedule),
            spec,
            schedule,
            args: args.to_bytes(self.target.language()),
            banks: self.banks,
            cache_region: self.kept,
        });
        Ok(())
    }

    pub fn last_spec(&self) -> Option<&Spec> {
        self.launches.last().map(|launch| &launch.spec)
    }

    pub fn scratch(&mut self, kind: Scratch, bytes: usize) -> u64 {
        let need = self.needs.entry(kind).or_default();
        *need = bytes.max(*need);
        self.places.scratch.get(&kind).copied().unwrap_or(0)
    }

    /// The most tokens that a value has, and which of the frame's counts gives the true number.
    pub fn rows(&self, value: Value) -> (usize, CountIndex) {
        if self.model.plan.shape(value).rows == Rows::Tokens {
            (self.bucket.rows, CountIndex::Tokens)
        } else {
            (self.bucket.outputs, CountIndex::Outputs)
        }
    }

    pub fn optional(&self, value: Option<Value>) -> u64 {
        value.map_or(0, |value| self.address(value))
    }

    fn stage(&mut self, loaded: &Loaded) -> Result<()> {
        let (model, bucket, out) = (self.model, self.bucket, loaded.stage.outputs()[0]);
        let (plan, width, (rows, count)) = (self.plan, self.plan.shape(out).width, self.rows(out));
        let (state_start, state_bytes) = loaded.kept.map_or((0, 0), |kept| (kept.start as u64, kept.bytes as u64));
        match &loaded.stage {
            &Stage::Embed { table, index, scale, .. } => loaded.table.iter().try_for_each(|piece| {
                let args = EmbedArgs {
                    batch: self.batch(),
                    table: piece.address,
                    sampled: model.sampled_tokens,
                    out: self.address(out),
                    rows: piece.rows.len(),
                    cols: width,
                    by_position: index == Index::Position,
                    scale,
                    first_row: piece.rows.start,
                    all_rows: plan.weights()[table.0].rows(),
                };
                self.banks = [(piece.address >> 32) as usize; 2];
                self.launch("embed", Spec::Embed(piece.layout), args, |s| [rows, width.div_ceil(32 * s.threads), 1])
            }),
            Stage::Input { .. } => Ok(()),
            Stage::Rope { x, rope, .. } => {
                let args = RopeArgs {
                    batch: self.batch(),
                    x: self.address(*x),
                    cos_sin: self.turns(rope),
                    out: self.address(out),
                    width,
                    head_dim: rope.head_dim,
                    pairs: rope.frequencies.len(),
                };
                self.launch("rope", Spec::Rope, args, |s| [rows, width.div_ceil(s.threads), 1])
            }
            Stage::Elementwise(map) => self.map(map, loaded, Gather::None),
            &Stage::Gather { x, out } | &Stage::MtpHidden { x, out } => {
                let gathers =
                    if matches!(loaded.stage, Stage::Gather { .. }) { Gather::Outputs } else { Gather::MtpHidden };
                self.map(
                    &Elementwise { x, norm: None, activation: None, times: None, plus: None, out },
                    loaded,
                    gathers,
                )
            }
            Stage::Projections(stack) => {
                self.shrink(stack, loaded)?;
                loaded.passes.iter().try_fold(1, |rows, pass| self.pass(stack, loaded.norms[0], pass, rows)).map(drop)
            }
            Stage::Attention(attend) => self.attend(attend, loaded),
            &Stage::Conv { x, ref conv, activation, .. } => {
                let args = ConvArgs {
                    batch: self.batch(),
                    x: self.address(x),
                    weights: loaded.vectors[0],
                    out: self.address(out),
                    state_start,
                    state_bytes,
                    width,
                    activation: activation.into(),
                };
                let fused =
                    FusedConvArgs { weights: args.weights, out: args.out, state_start, activation: args.activation };
                if self.convolve_in_gemv(args.x, conv.taps, fused)? {
                    return Ok(());
                }
                let blocks = |size: usize| if bucket.decoding { rows } else { rows / size + bucket.spans };
                let spec = Spec::Conv { taps: conv.taps, decoding: bucket.decoding };
                self.launch("convolution", spec, args, |s| [blocks(s.tokens), width.div_ceil(s.threads), 1])
            }
            Stage::Delta(FusedDelta { qkv, a, b, delta, gate, .. }) => {
                let [decay, dt_bias] = loaded.vectors;
                let args = DeltaArgs {
                    batch: self.batch(),
                    qkv: self.address(*qkv),
                    decay_inputs: self.address(*a),
                    beta_inputs: self.address(*b),
                    gate: self.optional(*gate),
                    decay,
                    dt_bias,
                    out: self.address(out),
                    state_start,
                    state_bytes,
                    key_heads: delta.key_heads,
                    tiled: delta.order == HeadOrder::Tiled,
                    norm: loaded.norms[0],
                };
                // One kernel for every step keeps the compiler from rounding two of them differently.
                let (decoding, deterministic) = (bucket.decoding && !self.deterministic, self.deterministic);
                let spec = Spec::Delta { key_dim: delta.key_dim, value_dim: delta.value_dim, decoding, deterministic };
                self.launch("delta rule", spec, args, |_| [delta.value_heads, bucket.spans, 1])
            }
            Stage::Route { scores, route, .. } => {
                let args = RouteArgs {
                    batch: self.batch(),
                    scores: self.address(*scores),
                    bias: loaded.vectors[0],
                    out: self.address(out),
                    top_k: route.top_k,
                    count_index: count,
                    sigmoid: route.sigmoid,
                    renormalize: route.normalize,
                    scale: route.scale,
                };
                self.launch("route", Spec::Route { experts: model.plan.shape(*scores).width }, args, |s| {
                    [rows.div_ceil(s.warps()), 1, 1]
                })
            }
            &Stage::Combine { x, route, plus, .. } => {
                let args = CombineArgs {
                    batch: self.batch(),
                    x: self.address(x),
                    route: self.address(route),
                    plus: self.optional(plus),
                    out: self.address(out),
                    width,
                    top_k: model.plan.shape(route).width / 2,
                    count_index: count,
                };
                self.launch("combine", Spec::Combine, args, |s| [rows, width.div_ceil(s.threads), 1])
            }
        }
    }

    fn map(&mut self, map: &Elementwise, loaded: &Loaded, gathers: Gather) -> Result<()> {
        let (plan, (rows, count)) = (self.plan, self.rows(map.out));
        let (width, choices) = (plan.shape(map.out).width, plan.shape(map.out).choices.unwrap_or(1));
        let (run, times_width) = (
            map.norm.as_ref().map_or(MAP_RUN, |norm| norm.weight.len()),
            map.times.map_or(0, |times| plan.shape(times).width),
        );
        let args = ElementwiseArgs {
            batch: self.batch(),
            x: self.address(map.x),
            times: self.optional(map.times),
            plus: self.optional(map.plus),
            out: self.address(map.out),
            width,
            run,
            times_width,
            count_index: count,
            choices,
            gather: gathers,
            norm: loaded.norms[0],
            activation: map.activation.into(),
        };
        self.launch(
            if gathers != Gather::None { "gather" } else { "map" },
            Spec::Elementwise { block_cols: run },
            args,
            |_| [rows * choices, width.div_ceil(run), 1],
        )
    }

    fn pick(&mut self, logits: Value) -> Result<()> {
        let (model, rows) = (self.model, self.bucket.outputs);
        let (width, picks) = (model.plan.output_width(), self.places.metadata + 4 * self.bucket.starts()[2] as u64);
        let slices = width.div_ceil(4096).min(PICK_SLICES).min((2 * self.target.multiprocessors).div_ceil(rows));
        let slices = if self.target.wgsl_features().is_some() { 1 } else { slices };
        let (summaries, counters) =
            (self.scratch(Scratch::Partials, 16 * rows * slices), self.scratch(Scratch::Counters, 4 * rows));
        let args = SampleArgs {
            batch: self.batch(),
            params: picks,
            logits: model.address(logits),
            summaries,
            counters,
            sampled: model.sampled_tokens,
            width,
        };
        self.launch("pick", Spec::Sample, args, |_| [rows, slices, 1])
    }
}
