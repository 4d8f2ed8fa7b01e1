//! Puts a vision tower on a device, and runs its two plans on one tile at a time.

use crate::{
    cancel::Cancel,
    device::{Device, DeviceSet},
    error::{Error, ErrorKind, OrKind, Result},
};
use lowbeam_error::ensure;
use lowbeam_models::vision::{Merge, PATCHES_INPUT, POSITIONS_INPUT, Size, Tower, part_name};
use lowbeam_place::{Footprint, Member};
use lowbeam_plan::{Backend, Capacity, Executor, Images, PAGE_TOKENS, Plan, Step, fuse};

/// A tower is compiled for at least so many tokens, and again for a power of two when an image has more.
const MIN_COMPILED_TOKENS: usize = 512;

/// What a text model's loading must allow for its tower.
#[derive(Clone, Copy, Default)]
pub(crate) struct TowerNeeds {
    /// The rows that a step must have, for a model that takes an image whole.
    pub step_rows: usize,
    /// About the most that the tower will take of the first device.
    pub bytes: usize,
}

impl TowerNeeds {
    pub fn of(tower: &Tower, text_plan: &Plan, device: &dyn Backend) -> Self {
        let tokens = tower.processor.max_tile_tokens;
        let step_rows = if text_plan.needs_whole_images() { tokens } else { 0 };
        Self { step_rows, bytes: tower_bytes(tower, tokens, device) }
    }
}

pub(super) struct TowerRunner {
    devices: DeviceSet,
    loaded: Option<LoadedTower>,
}

struct LoadedTower {
    /// The most tokens in a tile.
    tokens: usize,
    encoder: LoadedPlan,
    projector: LoadedPlan,
}

struct LoadedPlan {
    plan: Plan,
    executor: Box<dyn Executor>,
    /// The stages that are submitted one by one, before the rest.
    single_stages: usize,
}

impl TowerRunner {
    pub fn new(devices: DeviceSet) -> Self {
        Self { devices, loaded: None }
    }

    /// The features of each token of a tile, with its parts side by side. It is `None` if it was cancelled.
    pub fn run(&mut self, tower: &Tower, tile: Size, patches: &[f32], cancel: &Cancel) -> Result<Option<Vec<f32>>> {
        let grid = tower.processor.token_grid(tile);
        let cells = tower.processor.patches(tile);
        let patch_grid = grid.map(|tokens| tokens * tower.processor.merge_size);
        let positions = tower.positions.embed(patch_grid, &cells).or_kind(ErrorKind::Model)?;
        let inputs = [(PATCHES_INPUT, patches), (POSITIONS_INPUT, &positions)];

        let mut loaded = match self.loaded.take().filter(|loaded| loaded.tokens >= grid.area()) {
            Some(loaded) => loaded,
            None => self.load(tower, grid.area())?,
        };
        let features = loaded.run(tower, &inputs, &cells, cancel).or_kind(ErrorKind::Device)?;
        self.loaded = Some(loaded);
        let is_finite = features.iter().flatten().all(|number| number.is_finite());
        let not_finite = "the vision tower computed a NaN or an infinity; verify the model, or try --device cpu";
        ensure!(is_finite, Error::new(ErrorKind::Model, not_finite));
        Ok(features)
    }

    /// Takes the first of the model's devices that has room.
    fn load(&mut self, tower: &Tower, tokens: usize) -> Result<LoadedTower> {
        let tokens = tokens.next_power_of_two().max(MIN_COMPILED_TOKENS).min(tower.processor.max_tile_tokens);
        let mut members = self.devices.members().to_vec().into_iter().peekable();
        loop {
            let member = members.next().expect("a model has a device");
            let mut checked = if member.is_host { Ok(()) } else { self.devices.check_weight_formats(&tower.encoder) };
            if !member.is_host && members.peek().is_some() {
                let bytes = tower_bytes(tower, tokens, member.backend.as_ref());
                checked = checked.and_then(|()| self.devices.check_room_beside_cache(&member, bytes));
            }
            match (checked.and_then(|()| LoadedTower::new(&member, tower, tokens)), members.peek()) {
                (Ok(loaded), _) => return Ok(loaded),
                (Err(error), Some(next)) => {
                    self.devices.warner()(&format!(
                        "images go to {}, since {} failed: {error}",
                        next.name, member.name
                    ));
                }
                (Err(error), None) => {
                    return Err(Error::new(error.kind(), format!("the vision tower cannot be loaded: {error}")));
                }
            }
        }
    }
}

/// The encoder and the projector, each with its capacity for a tile of so many tokens.
fn plans(tower: &Tower, tokens: usize) -> [(&Plan, Capacity); 2] {
    let patches = tokens * tower.processor.merge_size.pow(2);
    [(&tower.encoder, patches), (&tower.projector, tokens)].map(|(plan, rows)| (plan, capacity(plan, rows)))
}

/// About what a tower takes of a device, for a tile of so many tokens.
fn tower_bytes(tower: &Tower, tokens: usize, device: &dyn Backend) -> usize {
    let bytes_of = |(plan, capacity)| {
        let footprint = Footprint::of(plan, device, capacity);
        footprint.fixed_bytes() + footprint.cache_bytes(capacity)
    };
    plans(tower, tokens).map(bytes_of).iter().sum()
}

/// For one sequence of so many rows, all of which are outputs.
fn capacity(plan: &Plan, rows: usize) -> Capacity {
    let pages = if plan.has_full_attention() { rows.div_ceil(PAGE_TOKENS) } else { 0 };
    Capacity { rows, outputs: rows, context: rows, pages, window_pages: 0, slots: 0 }
}

impl LoadedTower {
    fn new(member: &Member, tower: &Tower, tokens: usize) -> Result<Self> {
        let [encoder, projector] = plans(tower, tokens).map(|(plan, capacity)| LoadedPlan::new(member, plan, capacity));
        Ok(Self { tokens, encoder: encoder?, projector: projector? })
    }

    /// `cells` has each patch's row and column.
    fn run(
        &mut self,
        tower: &Tower,
        inputs: &[(&str, &[f32])],
        cells: &[[usize; 2]],
        cancel: &Cancel,
    ) -> lowbeam_plan::Result<Option<Vec<f32>>> {
        let patches_per_token = tower.processor.merge_size.pow(2);
        let tokens = cells.len() / patches_per_token;
        for &(name, numbers) in inputs {
            self.encoder.write(name, numbers)?;
        }
        let rope_positions = cells.iter().map(|&[row, column]| [row as u32, column as u32, 0]).collect();
        let Some(parts) = self.encoder.run(cells.len(), Images::of_patches(rope_positions)?, cancel)? else {
            return Ok(None);
        };
        for (part, rows) in parts.into_iter().enumerate() {
            self.projector.write(&part_name(part), &merge(&tower.merge, rows, patches_per_token))?;
        }
        let Some(parts) = self.projector.run(tokens, Images::default(), cancel)? else { return Ok(None) };

        let width = tower.projector.output_width();
        let mut features = Vec::with_capacity(tokens * width * parts.len());
        for token in 0..tokens {
            for part in &parts {
                features.extend_from_slice(&part[token * width..][..width]);
            }
        }
        Ok(Some(features))
    }
}

impl LoadedPlan {
    fn new(member: &Member, plan: &Plan, capacity: Capacity) -> Result<Self> {
        let executor = member.backend.compile(plan, capacity).or_kind(ErrorKind::Model)?;
        // A CPU takes seconds for an image. Between stages, it can stop, and answers that are under way get their turn.
        // The reference back end has no stages.
        let single_stages = if member.name == Device::Cpu.to_string() { fuse(plan).len() - 1 } else { 0 };
        Ok(Self { plan: plan.clone(), executor, single_stages })
    }

    fn write(&mut self, input: &str, numbers: &[f32]) -> lowbeam_plan::Result<()> {
        self.executor.write(self.plan.named_input(input).expect("a tower's plans have these inputs"), numbers)
    }

    /// Runs one sequence, and returns the rows of each part of the result.
    fn run(&mut self, rows: usize, images: Images, cancel: &Cancel) -> lowbeam_plan::Result<Option<Vec<Vec<f32>>>> {
        let pages: Vec<u32> = (0..capacity(&self.plan, rows).pages as u32).collect();
        let mut step = Step::default();
        step.push(&vec![0; rows], 0, [&pages, &[]], 0, rows).images = images;
        for stage in 0..self.single_stages {
            if cancel.is_cancelled() {
                return Ok(None);
            }
            step.part = Some(stage..stage + 1);
            self.executor.submit(&step)?;
        }
        step.part = Some(self.single_stages..Step::END);
        let ticket = self.executor.submit(&step)?;

        let mut parts = vec![self.executor.wait(ticket)?.to_vec()];
        while let Some(value) = self.plan.named_output(&part_name(parts.len())) {
            let mut numbers = vec![0.0; rows * self.plan.shape(value).width];
            self.executor.read(value, &mut numbers)?;
            parts.push(numbers);
        }
        Ok(Some(parts))
    }
}

/// Makes one row of each `count` consecutive ones.
fn merge(how: &Merge, rows: Vec<f32>, count: usize) -> Vec<f32> {
    let Merge::Average { scale, shift } = how else { return rows };
    let width = scale.len();
    let mut merged = Vec::with_capacity(rows.len() / count);
    for group in rows.chunks(count * width) {
        for column in 0..width {
            let mean = group[column..].iter().step_by(width).sum::<f32>() / count as f32;
            merged.push(mean * scale[column] + shift[column]);
        }
    }
    merged
}
