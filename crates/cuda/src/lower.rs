//! A model's stages as the launches of one bucket. Each list of arguments follows its template's `Args`.

use crate::args::Args;
use crate::frame::Bucket;
use crate::model::{Loaded, Model, attention_spec};
use lowbeam_kernels::{AttentionSpec, Schedule, Spec, Target};
use lowbeam_plan::stage::{Attend, Heads, Map, Recur, Stage};
use lowbeam_plan::{HeadOrder, Index, Result, Rows, Value};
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
}

/// Where a bucket's own memory is. A first lowering, with all of it null, finds how much is needed.
#[derive(Clone, Default)]
pub struct Places {
    pub frame: u64,
    /// When profiling: a time stamp for each launch.
    pub stamps: Option<u64>,
    pub scratch: BTreeMap<Scratch, u64>,
}

pub struct Lowering<'a> {
    pub model: &'a Model,
    pub target: &'a Target,
    pub deterministic: bool,
    pub bucket: Bucket,
    /// The route, and the size of its blocks, that the sorted slots are for.
    pub sorted: Option<(Value, usize)>,
    places: Places,
    needs: BTreeMap<Scratch, usize>,
    schedules: HashMap<Spec, Schedule>,
    launches: Vec<Launch>,
}

/// Returns the launches, and the bytes of scratch memory that they need.
pub fn lower(
    model: &Model,
    target: &Target,
    deterministic: bool,
    bucket: Bucket,
    places: Places,
) -> Result<(Vec<Launch>, BTreeMap<Scratch, usize>)> {
    let (needs, schedules, launches) = Default::default();
    let mut lowering =
        Lowering { model, target, deterministic, bucket, sorted: None, places, needs, schedules, launches };
    for (rope, frequencies, turns) in &model.ropes {
        let args =
            lowering.args().addresses([*frequencies, *turns]).counts([rope.frequencies.len()]).float(rope.magnitude);
        lowering.launch("turns", Spec::Turns, args, |_| [bucket.rows, 1, 1])?;
    }
    for loaded in &model.stages {
        if lowering.rows(loaded.stage.outputs()[0]).0 > 0 {
            lowering.stage(loaded)?;
        }
    }
    if bucket.picks {
        lowering.pick()?;
    }
    if lowering.places.stamps.is_some() {
        lowering.launch("end", Spec::Stamp, lowering.args(), |_| [1; 3])?;
    }
    Ok((lowering.launches, lowering.needs))
}

impl Lowering<'_> {
    /// The frame with which the next launch's arguments begin.
    pub fn args(&self) -> Args {
        let [spans, outputs, ..] = self.bucket.starts().map(|word| self.places.frame + 4 * word as u64);
        let stamp = self.places.stamps.map_or(0, |stamps| stamps + 8 * self.launches.len() as u64);
        Args::default().addresses([self.places.frame, spans, outputs, stamp])
    }

    pub fn schedule(&mut self, spec: &Spec) -> Result<Schedule> {
        if !self.schedules.contains_key(spec) {
            self.schedules.insert(spec.clone(), Schedule::choose(spec, self.target)?);
        }
        Ok(self.schedules[spec].clone())
    }

    pub fn launch(
        &mut self,
        name: impl Into<String>,
        spec: Spec,
        args: Args,
        grid: impl FnOnce(&Schedule) -> [usize; 3],
    ) -> Result<()> {
        let schedule = self.schedule(&spec)?;
        self.launches.push(Launch { name: name.into(), grid: grid(&schedule), spec, schedule, args: args.finish() });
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
    pub fn rows(&self, value: Value) -> (usize, usize) {
        if self.model.plan.shape(value).rows == Rows::Tokens { (self.bucket.rows, 0) } else { (self.bucket.outputs, 1) }
    }

    pub fn optional(&self, value: Option<Value>) -> u64 {
        value.map_or(0, |value| self.model.address(value))
    }

    fn stage(&mut self, loaded: &Loaded) -> Result<()> {
        let (model, bucket, out) = (self.model, self.bucket, loaded.stage.outputs()[0]);
        let (at, width, (rows, count)) = (|value| model.address(value), model.plan.shape(out).width, self.rows(out));
        match &loaded.stage {
            &Stage::Embed { table, index, scale, .. } => {
                let counts = [model.plan.weights()[table.0].rows(), width, usize::from(index == Index::Position)];
                let args = self.args().addresses([loaded.table.0, model.picked, at(out)]).counts(counts).float(scale);
                self.launch("embed", Spec::Embed(loaded.table.1), args, |s| [rows, width.div_ceil(32 * s.threads), 1])
            }
            Stage::Map(map) => self.map(map, loaded, false),
            &Stage::Gather { x, out } => {
                self.map(&Map { x, norm: None, activation: None, times: None, plus: None, out }, loaded, true)
            }
            Stage::Stack(stack) => loaded.passes.iter().try_for_each(|pass| self.pass(stack, loaded.norms[0], pass)),
            Stage::Attend(attend) => self.attend(attend, loaded),
            &Stage::Conv { x, ref conv, activation, .. } => {
                let args = self
                    .args()
                    .addresses([at(x), loaded.vectors[0], at(out), loaded.start])
                    .counts([width])
                    .activation(activation);
                let blocks = |size: usize| if bucket.decoding { rows } else { rows / size + bucket.spans };
                let spec = Spec::Conv { taps: conv.taps, decoding: bucket.decoding };
                self.launch("convolution", spec, args, |s| [blocks(s.tokens), width.div_ceil(s.threads), 1])
            }
            Stage::Recur(Recur { qkv, a, b, delta, gate, .. }) => {
                let [decay, dt_bias] = loaded.vectors;
                let args = self.args().addresses([
                    at(*qkv),
                    at(*a),
                    at(*b),
                    self.optional(*gate),
                    decay,
                    dt_bias,
                    at(out),
                    loaded.start,
                ]);
                let args =
                    args.counts([delta.key_heads, usize::from(delta.order == HeadOrder::Tiled)]).norm(loaded.norms[0]);
                // One kernel for every step keeps the compiler from rounding two of them differently.
                let (decoding, deterministic) = (bucket.decoding && !self.deterministic, self.deterministic);
                let spec = Spec::Delta { key_dim: delta.key_dim, value_dim: delta.value_dim, decoding, deterministic };
                self.launch("delta rule", spec, args, |_| [delta.value_heads, bucket.spans, 1])
            }
            Stage::Route { scores, route, .. } => {
                let counts = [route.top_k, count, route.sigmoid.into(), route.normalize.into()];
                let args =
                    self.args().addresses([at(*scores), loaded.vectors[0], at(out)]).counts(counts).float(route.scale);
                self.launch("route", Spec::Route { experts: model.plan.shape(*scores).width }, args, |s| {
                    [rows.div_ceil(s.warps()), 1, 1]
                })
            }
            &Stage::Combine { x, route, plus, .. } => {
                let args = self.args().addresses([at(x), at(route), self.optional(plus), at(out)]);
                let args = args.counts([width, model.plan.shape(route).width / 2, count]);
                self.launch("combine", Spec::Combine, args, |s| [rows, width.div_ceil(s.threads), 1])
            }
        }
    }

    fn map(&mut self, map: &Map, loaded: &Loaded, gathers: bool) -> Result<()> {
        let (plan, (rows, count)) = (&self.model.plan, self.rows(map.out));
        let (width, choices) = (plan.shape(map.out).width, plan.shape(map.out).choices.unwrap_or(1));
        let (run, times_width) = (
            map.norm.as_ref().map_or(MAP_RUN, |norm| norm.gain.len()),
            map.times.map_or(0, |times| plan.shape(times).width),
        );
        let args =
            self.args().addresses([Some(map.x), map.times, map.plus, Some(map.out)].map(|value| self.optional(value)));
        let args = args
            .counts([width, run, times_width, count, choices, gathers.into()])
            .norm(loaded.norms[0])
            .activation(map.activation);
        self.launch(if gathers { "gather" } else { "map" }, Spec::Map { run }, args, |_| {
            [rows * choices, width.div_ceil(run), 1]
        })
    }

    fn attend(&mut self, attend: &Attend, loaded: &Loaded) -> Result<()> {
        let Self { model, deterministic, bucket: Bucket { rows, spans, decoding, .. }, .. } = *self;
        let (layer, attention) =
            (AttentionSpec { tokens: rows, decoding, deterministic, ..attention_spec(attend) }, &attend.attention);
        let source = |args: Args, heads: &Heads, norm| {
            let turns =
                model.ropes.iter().find(|(rope, ..)| Some(rope) == heads.rope.as_ref()).map_or(0, |(.., turns)| *turns);
            args.addresses([model.address(heads.x), turns]).norm(norm)
        };
        let entries = |args: Args| {
            source(source(args, &attend.k, loaded.norms[1]), &Heads { x: attend.v, norm: None, rope: None }, None)
        };
        let cache =
            |args: Args| args.addresses([loaded.start]).counts([layer.kv_heads, attention.window.is_some().into()]);
        if !decoding {
            let args = cache(entries(self.args()));
            self.launch("cache", Spec::Store(layer), args, |s| {
                [(2 * rows * layer.kv_heads * s.team).div_ceil(s.threads), 1, 1]
            })?;
        }

        let schedule = self.schedule(&Spec::Attention(layer))?;
        let blocks =
            if decoding { rows * layer.group.div_ceil(16) } else { rows * layer.group / schedule.queries() + spans };
        let segments = match schedule.splits {
            1 => 0,
            _ if deterministic => model.context.div_ceil(schedule.segment_tiles * schedule.tokens),
            splits => splits,
        };
        let units = blocks * layer.kv_heads;
        let partials = self.scratch(Scratch::Partials, units * segments * 16 * (4 * layer.padded_dim() + 16));
        let counters = self.scratch(Scratch::Counters, 4 * units);
        let args = cache(source(entries(self.args()), &attend.q, loaded.norms[0]));
        let args = args.addresses([self.optional(attend.gate), model.address(attend.out), partials, counters]);
        let args = args
            .counts([attention.window.unwrap_or(usize::MAX), segments])
            .float(attention.scale)
            .float(attention.softcap.unwrap_or(0.0));
        self.launch("attention", Spec::Attention(layer), args, |s| [blocks, layer.kv_heads, s.splits])
    }

    fn pick(&mut self) -> Result<()> {
        let (model, rows) = (self.model, self.bucket.outputs);
        let (width, picks) = (model.plan.output_width(), self.places.frame + 4 * self.bucket.starts()[2] as u64);
        let slices = width.div_ceil(4096).min(PICK_SLICES).min((2 * self.target.multiprocessors).div_ceil(rows));
        let (summaries, counters) =
            (self.scratch(Scratch::Partials, 16 * rows * slices), self.scratch(Scratch::Counters, 4 * rows));
        let args = self
            .args()
            .addresses([picks, model.address(model.plan.output()), summaries, counters, model.picked])
            .counts([width]);
        self.launch("pick", Spec::Pick, args, |_| [rows, slices, 1])
    }
}
