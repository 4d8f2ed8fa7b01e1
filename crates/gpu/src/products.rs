//! Lowers one pass of a stack: to `gemv` for a few tokens, and otherwise to `prepare` and a `gemm` for each layout.

use crate::frame::FEW_ROWS;
use crate::kernel::args::{
    ActivationArgs, CountIndex, CudaGemvArgs, FusedConvArgs, GemmArgs, NormArgs, PartArgs, Parts, PrepareArgs,
    SortArgs, WgslGemvArgs,
};
use crate::kernel::{CHUNK_COLUMNS, Layout, MAX_PARTS, MatmulSpec, PartShape, Routing, Schedule, Spec};
use crate::lower::{Lowering, Scratch};
use crate::stack::{Part, Pass, Place, Variant};
use lowbeam_plan::stage::FusedProjections;
use lowbeam_plan::{NormKind, Op, Result};

/// The most rows of floats that ride with another layout's launch.
const RIDING_ROWS: usize = 256;
/// The widest input of which `gemv` holds several rows and still has room to stream the weights.
const FEW_COLUMNS: usize = 6656;
/// The convolutions whose past `gemv` has registers for.
const GEMV_TAPS: std::ops::RangeInclusive<usize> = 2..=4;

type Group<'a> = (Variant, Vec<&'a Part>);

/// A launch of CUDA's `gemv` whose first part makes the whole of the one row at `address`.
pub struct LoneRow {
    address: u64,
    product: MatmulSpec,
    args: CudaGemvArgs,
}

/// What the launches of a pass share.
struct Setting<'a> {
    stack: &'a FusedProjections,
    pass: &'a Pass,
    norm: NormArgs,
    /// With no parts yet.
    product: MatmulSpec,
    /// Which of the frame's counts is that of the tokens.
    count: CountIndex,
    x: u64,
    /// The output rows that read one input row.
    copies: usize,
}

impl Setting<'_> {
    /// The parts that can share a launch, for kernels that read one variant.
    fn groups(&self) -> Vec<Group<'_>> {
        let variants: std::collections::BTreeSet<Variant> =
            self.pass.parts.iter().flat_map(|part| part.variants.iter().copied()).collect();
        let mut groups = Vec::new();
        for variant in variants {
            let parts: Vec<&Part> = self.pass.parts.iter().filter(|part| part.variants.contains(&variant)).collect();
            groups.extend(parts.chunks(MAX_PARTS).map(|parts| (variant, parts.to_vec())));
        }
        groups
    }

    /// Takes out a group of a few rows of floats, if they can ride with the first of the others in WGSL.
    fn take_riders<'a>(&self, groups: &mut Vec<Group<'a>>) -> Option<Group<'a>> {
        let MatmulSpec { tokens: 1, routing: None, deterministic: false, norm: None | Some(NormKind::Rms), .. } =
            self.product
        else {
            return None;
        };
        let floats = |(variant, _): &Group| self.pass.layouts[variant.layout] == Layout::FLOATS;
        let index = groups.iter().position(floats)?;
        let (rider, host) = (&groups[index], groups.get(usize::from(index == 0))?);
        let few = rider.1.iter().map(|part| part.rows).sum::<usize>() <= RIDING_ROWS;
        let fit = !floats(host) && !host.0.paired && !rider.0.paired && host.1.len() + rider.1.len() <= MAX_PARTS;
        (few && fit).then(|| groups.remove(index))
    }

    fn product(&self, parts: &[&Part], layouts: Vec<Layout>) -> MatmulSpec {
        let shape = |part: &&Part| {
            let chunk_bytes =
                part.variants.iter().map(|variant| self.pass.layouts[variant.layout].chunk_bytes()).max().unwrap_or(0);
            PartShape {
                rows: part.rows,
                cols: part.cols / self.product.column_slices,
                paired: part.matrices[1] != 0,
                chunk_bytes,
            }
        };
        MatmulSpec {
            layouts,
            parts: parts.iter().map(shape).collect(),
            two_inputs: self.pass.input == Place::Middle && parts.iter().any(|part| part.matrices[1] != 0),
            activation_mask: parts
                .iter()
                .fold(0, |kinds, part| kinds | 1 << ActivationArgs::from(part.epilogue.activation).kind as u32),
            has_times: parts.iter().any(|part| part.epilogue.times.is_some()),
            has_plus: parts.iter().any(|part| part.epilogue.plus.is_some()),
            ..self.product.clone()
        }
    }
}

fn name(kernel: &str, product: &MatmulSpec) -> String {
    let rows: usize = product.parts.iter().map(|part| part.rows << usize::from(part.paired)).sum();
    format!("{kernel} {rows}x{}", product.parts[0].cols * product.column_slices)
}

impl Lowering<'_> {
    /// Its input is the sum of so many rows. Returns the same of its result, for the next pass.
    pub fn pass(&mut self, stack: &FusedProjections, norm: NormArgs, pass: &Pass, summands: usize) -> Result<usize> {
        let (plan, (tokens, count)) = (self.plan, self.rows(stack.x));
        let routing = stack.route.and_then(|route| match &plan.nodes()[route.0].op {
            Op::Route { scores, route } => Some(Routing { experts: plan.shape(*scores).width, top_k: route.top_k }),
            _ => None,
        });
        let (own_input, choices) = (pass.input != Place::Middle, routing.map_or(1, |routing| routing.top_k));
        let norm = if own_input { norm } else { NormArgs::default() };
        let lone = self.target.wgsl_features().is_none() && tokens == 1 && !self.deterministic && routing.is_none();
        let slices = if lone && norm.compiled_kind().is_none() { pass.slices() } else { 1 };
        let product = MatmulSpec {
            layouts: Vec::new(),
            parts: Vec::new(),
            tokens,
            routing,
            two_inputs: false,
            norm: norm.compiled_kind(),
            activation_mask: 0,
            has_times: false,
            has_plus: false,
            // WGSL's compilers may round two kernels differently.
            has_lora: !self.addends.is_empty() || (self.deterministic && self.target.wgsl_features().is_some()),
            exclusive_sm: false,
            deterministic: self.deterministic,
            k_segments: 1,
            column_slices: slices,
            input_summands: summands,
            conv_taps: 0,
        };
        let copies = if own_input && plan.shape(stack.x).choices.is_none() { choices } else { 1 };
        let x = self.place(pass.input, tokens * choices * pass.width);
        let mut setting = Setting { stack, pass, norm, product, count, x, copies };
        let parts: Vec<&Part> = pass.parts.iter().collect();
        setting.product.k_segments = setting.product(&parts, Vec::new()).deterministic_segments(self.target);
        let rows_a_matrix = routing.map_or(tokens, |routing| 4 * tokens * routing.top_k / routing.experts);
        let wgsl = self.target.wgsl_features();
        match wgsl {
            None if tokens == 1 && (!self.deterministic || self.gemv_matches_gemm(&setting, &parts)) => {
                self.gemv(&setting)
            }
            None if tokens <= FEW_ROWS && self.gemv_takes_few(&setting, &parts) => self.gemv(&setting),
            Some(device) if device.cooperative_matrices.is_none() || self.deterministic || rows_a_matrix < 16 => {
                self.gemv_by_variant(&setting)
            }
            _ => self.gemm(&setting),
        }?;
        Ok(slices)
    }

    /// Whether a deterministic `gemv` fits, and rounds its input as `prepare` does: by the peak of the whole row.
    fn gemv_matches_gemm(&mut self, setting: &Setting, parts: &[&Part]) -> bool {
        let spec = |parts| Spec::Gemv(setting.product(parts, setting.pass.layouts.clone()));
        (setting.pass.input != Place::Middle || parts.len() == 1)
            && parts.chunks(MAX_PARTS).all(|parts| self.schedule(&spec(parts)).is_ok())
    }

    fn gemv_takes_few(&mut self, setting: &Setting, parts: &[&Part]) -> bool {
        let spec = |parts| Spec::Gemv(setting.product(parts, setting.pass.layouts.clone()));
        (!self.deterministic && setting.product.routing.is_none() && setting.pass.width <= FEW_COLUMNS)
            && parts.chunks(MAX_PARTS).all(|parts| self.schedule(&spec(parts)).is_ok())
    }

    /// The address of a place that holds so many numbers.
    fn place(&mut self, place: Place, len: usize) -> u64 {
        match place {
            Place::Value(value) => self.address(value),
            Place::Middle => self.scratch(Scratch::Middle, 4 * len),
            Place::Up(index) => self.scratch(Scratch::Up(index), 4 * len),
        }
    }

    /// The arguments of the parts, and the blocks that they take.
    fn parts(
        &mut self,
        setting: &Setting,
        parts: &[&Part],
        product: &MatmulSpec,
        schedule: &Schedule,
    ) -> (Parts, usize) {
        let (rows, mut blocks) = (product.tokens * setting.product.choices(), 0);
        let mut args = Parts::default();
        for (index, (part, &own)) in parts.iter().zip(&schedule.part_blocks).enumerate() {
            let epilogue = &part.epilogue;
            let stride = if epilogue.out == Place::Middle { setting.pass.middle_width } else { epilogue.stride };
            let [times, plus, out] = [epilogue.times, epilogue.plus.map(Place::Value), Some(epilogue.out)]
                .map(|place| place.map_or(0, |place| self.place(place, rows * stride) + 4 * epilogue.column as u64));
            let addends = [0, 1].map(|which| {
                let side = epilogue.side.filter(|_| part.matrices[which] != 0);
                side.and_then(|side| self.addends.get(&(side + which)))
                    .map_or(0, |start| start + 4 * epilogue.column as u64)
            });
            args.0[index] = PartArgs {
                matrices: part.matrices,
                addends,
                bias: epilogue.bias,
                times,
                plus,
                out,
                rows: part.rows,
                cols: part.cols,
                stride,
                first_chunk: part.first_chunk,
                first_block: blocks,
                blocks: own,
                activation: epilogue.activation.into(),
            };
            blocks += own;
        }
        (args, blocks)
    }

    fn gemv(&mut self, setting: &Setting) -> Result<()> {
        let Setting { stack, pass, norm, count, x, copies, .. } = *setting;
        self.expand(stack)?;
        for parts in pass.parts.iter().collect::<Vec<_>>().chunks(MAX_PARTS) {
            let alone = !matches!(self.last_spec(), Some(Spec::Gemv(MatmulSpec { exclusive_sm: true, .. })));
            let product = MatmulSpec { exclusive_sm: alone, ..setting.product(parts, pass.layouts.clone()) };
            let spec = Spec::Gemv(product.clone());
            let schedule = self.schedule(&spec)?;
            let stride = if copies == 1 { pass.width / product.column_slices } else { 0 };
            let (part_args, blocks) = self.parts(setting, parts, &product, &schedule);
            let args = CudaGemvArgs {
                batch: self.batch(),
                x,
                route: self.optional(stack.route),
                x_stride: stride,
                count_index: count,
                norm,
                parts: part_args,
                convolution: FusedConvArgs::default(),
            };
            self.launch(name("gemv", &product), spec, args, |_| [blocks, product.choices(), 1])?;
            if let Place::Value(value) = parts[0].epilogue.out
                && product.tokens * product.choices() == 1
                && parts[0].rows == self.plan.shape(value).width
            {
                self.lone_row = Some(LoneRow { address: self.address(value), product, args });
            }
        }
        Ok(())
    }

    /// Adds a convolution of the row at `x` to the last launch, if that is a `gemv` which makes it. Says whether it did.
    pub fn convolve_in_gemv(&mut self, x: u64, taps: usize, convolution: FusedConvArgs) -> Result<bool> {
        let fits = |row: &mut LoneRow| row.address == x && self.bucket.rows == 1 && GEMV_TAPS.contains(&taps);
        let Some(LoneRow { product, args, .. }) = self.lone_row.take_if(fits) else { return Ok(false) };
        self.launches.pop();
        let (name, spec) = (name("gemv", &product), Spec::Gemv(MatmulSpec { conv_taps: taps, ..product }));
        self.launch(name, spec, CudaGemvArgs { convolution, ..args }, |schedule| {
            [schedule.part_blocks.iter().sum(), 1, 1]
        })?;
        Ok(true)
    }

    fn gemv_by_variant(&mut self, setting: &Setting) -> Result<()> {
        let Setting { stack, pass, norm, count, x, copies, .. } = *setting;
        self.expand(stack)?;
        let mut groups = setting.groups();
        let mut riders = setting.take_riders(&mut groups);
        for (Variant { layout, mut banks, .. }, mut parts) in groups {
            let mut layouts = vec![pass.layouts[layout]];
            if let Some((floats, more)) = riders.take() {
                banks[1] = floats.banks[0];
                layouts.push(Layout::FLOATS);
                parts.extend(more);
            }
            let product = setting.product(&parts, layouts);
            let spec = Spec::Gemv(product.clone());
            let schedule = self.schedule(&spec)?;
            let (parts, blocks) = self.parts(setting, &parts, &product, &schedule);
            let args = WgslGemvArgs {
                batch: self.batch(),
                x,
                route: self.optional(stack.route),
                width: pass.width,
                count_index: count,
                copies,
                top_k: setting.product.choices(),
                layout_index: layout,
                first_bank: banks[0],
                second_bank: banks[1],
                norm,
                parts,
            };
            self.banks = banks;
            self.launch(name("gemv", &product), spec, args, |s| {
                [blocks, product.tokens.div_ceil(s.tokens), setting.product.choices()]
            })?;
        }
        Ok(())
    }

    fn gemm(&mut self, setting: &Setting) -> Result<()> {
        let Setting { stack, pass, norm, count, x, copies, .. } = *setting;
        let size = setting.product.slots_per_block(self.target);
        let slot_blocks = setting.product.slot_blocks(size);
        let (slot_count, mut sorted, mut experts) = (size * slot_blocks, 0, 0);
        if let Some((route, Routing { experts: expert_count, top_k })) = stack.route.zip(setting.product.routing) {
            (sorted, experts) =
                (self.scratch(Scratch::Sorted, 4 * slot_count), self.scratch(Scratch::Experts, 4 * slot_blocks));
            if self.sorted.replace((route, size)) != Some((route, size)) {
                let args = SortArgs {
                    batch: self.batch(),
                    route: self.address(route),
                    sorted,
                    experts,
                    top_k,
                    count_index: count,
                    expert_count,
                    block_slots: size,
                    blocks: slot_blocks,
                };
                self.launch("sort", Spec::Sort { experts: expert_count }, args, |_| [1; 3])?;
            }
        }
        let operand = self.scratch(Scratch::Operand, 2 * slot_count * pass.width.next_multiple_of(CHUNK_COLUMNS));
        let slots = self.scratch(Scratch::Slots, 8 * slot_count);
        let after_shrink = matches!(self.last_spec(), Some(Spec::Shrink { .. }));
        let args = PrepareArgs {
            batch: self.batch(),
            x,
            sorted,
            operand,
            slots,
            width: pass.width,
            count_index: count,
            copies,
            norm,
            after_shrink,
        };
        let spec = Spec::Prepare { width: pass.width, norm: setting.product.norm, deterministic: self.deterministic };
        self.launch(format!("prepare {}", pass.width), spec, args, |_| [slot_count, 1, 1])?;
        self.expand(stack)?;

        for (Variant { layout, banks, .. }, parts) in setting.groups() {
            let product = MatmulSpec { norm: None, ..setting.product(&parts, vec![pass.layouts[layout]]) };
            let spec = Spec::Gemm(product.clone());
            let schedule = self.schedule(&spec)?;
            let blocks = slot_blocks * schedule.part_blocks.iter().sum::<usize>();
            let sums = if schedule.splits > 1 || self.target.wgsl_features().is_some() {
                blocks
                    * schedule.splits
                    * schedule.block_segments(&product)
                    * schedule.warps()
                    * schedule.warp_tiles
                    * 16
                    * size
            } else {
                0
            };
            let (partials, counters) =
                (self.scratch(Scratch::Partials, 4 * sums), self.scratch(Scratch::Counters, 4 * blocks));
            let (parts, row_blocks) = self.parts(setting, &parts, &product, &schedule);
            let args = GemmArgs {
                batch: self.batch(),
                operand,
                slots,
                experts,
                partials,
                counters,
                slot_count,
                count_index: count,
                layout_index: layout,
                first_bank: banks[0],
                second_bank: banks[1],
                width: pass.width,
                parts,
            };
            self.banks = banks;
            self.launch(name("gemm", &product), spec, args, |s| [slot_blocks, row_blocks, s.splits])?;
        }
        Ok(())
    }
}
