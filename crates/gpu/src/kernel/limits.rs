//! What each template needs of its schedule. A schedule that breaks a limit would hang, or be silently wrong.

use crate::kernel::cost::deal;
use crate::kernel::schedule::MAX_ITEMS;
use crate::kernel::{AttentionSpec, PartShape, Product, Schedule, Spec, Target};
use lowbeam_plan::{PAGE_TOKENS, Result, ensure};

const MAX_THREADS: usize = 1024;
/// Of a multiprocessor.
const MAX_RESIDENT_THREADS: usize = 2048;
const MAX_REGISTERS: usize = 1 << 16;
const MAX_THREAD_REGISTERS: usize = 255;
/// Along the second and third axes of a grid.
const MAX_BLOCKS: usize = 65_535;
/// Far above use; it keeps the sums of sizes from overflowing.
const MAX_COUNT: usize = 4096;
const MAX_STAGES: usize = 32;

impl Schedule {
    /// Refuses a schedule that the kernel cannot run with, naming the limit that it breaks.
    pub fn check(&self, spec: &Spec, target: &Target) -> Result<()> {
        let Self { threads, resident, stages, splits, warp_tiles, tokens, queries, key_warps, segment_tiles, .. } =
            *self;
        ensure!(stages <= MAX_STAGES, "{stages} stages exceed the limit of {MAX_STAGES}");
        for (name, count) in [
            ("threads", threads),
            ("resident blocks", resident),
            ("splits", splits),
            ("tiles of a warp", warp_tiles),
            ("tokens", tokens),
            ("queries", queries),
            ("key warps", key_warps),
            ("tiles of a segment", segment_tiles),
            ("lanes of a team", self.team),
        ] {
            let most =
                if name == "threads" { target.wgsl.map_or(MAX_THREADS, |device| device.threads) } else { MAX_COUNT };
            ensure!(count <= most, "{count} {name} exceed the limit of {most}");
        }
        if let Some(device) = target.wgsl {
            return crate::kernel::wgsl::check(self, spec, target, device);
        }
        ensure!(threads > 0 && threads % 32 == 0, "the threads must be whole warps of 32, not {threads}");
        let most = MAX_RESIDENT_THREADS / threads;
        ensure!(
            (1..=most).contains(&resident),
            "1 to {most} blocks of {threads} threads can be resident, not {resident}"
        );
        match spec {
            Spec::Gemv(product) => self.check_gemv(product)?,
            Spec::Gemm(product) => self.check_gemm(product, target)?,
            Spec::Attention(layer) => self.check_attention(layer)?,
            Spec::Store(layer) => self.check_team(layer)?,
            Spec::Prepare { .. } | Spec::Map { .. } => self.check_block_sum()?,
            Spec::Conv { decoding: true, .. } => {
                ensure!(tokens == 1, "a decoding convolution takes 1 token a block, not {tokens}");
            }
            Spec::Conv { taps, .. } => {
                let least = taps.saturating_sub(1).max(2);
                ensure!(
                    tokens >= least,
                    "a convolution of {taps} taps needs at least {least} tokens a block, not {tokens}"
                );
            }
            _ => {
                let own = Self::choose(spec, target)?.threads;
                ensure!(threads == own, "this kernel is written for {own} threads, not {threads}");
            }
        }
        let (bytes, room) = (self.shared_bytes(spec, target), target.shared_bytes);
        ensure!(
            bytes <= room,
            "{bytes} bytes of shared memory exceed the limit of {room}: lower the stages or threads"
        );
        Ok(())
    }

    /// Sets the fields that follow from the others: `part_blocks` and, for CUDA, `queries`.
    pub fn completed(mut self, spec: &Spec, target: &Target) -> Self {
        match spec {
            // `check` refuses these, whose products could overflow.
            _ if self.threads.max(self.warp_tiles) > MAX_COUNT => {}
            _ if target.wgsl.is_some() => self.part_blocks = crate::kernel::wgsl::part_blocks(&self, spec),
            Spec::Gemv(product) => self.part_blocks = deal(product, target, self.threads, 1),
            Spec::Gemm(product) => self.part_blocks = self.gemm_blocks(product),
            Spec::Attention(_) => self.queries = 16 * (self.warps() / self.key_warps.max(1)),
            _ => {}
        }
        self
    }

    fn gemm_blocks(&self, product: &Product) -> Vec<usize> {
        let tiles = |part: &PartShape| (self.warps().saturating_mul(self.warp_tiles) / part.matrices()).max(1);
        product.parts.iter().map(|part| part.tiles().div_ceil(tiles(part))).collect()
    }

    fn check_block_sum(&self) -> Result<()> {
        ensure!(
            self.threads.is_power_of_two(),
            "a sum over a block needs a power of two of threads, not {}",
            self.threads
        );
        Ok(())
    }

    fn check_gemv(&self, product: &Product) -> Result<()> {
        let (Self { threads, stages, splits, part_blocks, .. }, parts) = (self, &product.parts);
        self.check_block_sum()?;
        ensure!(self.warps() >= product.tokens, "gemv needs a warp for each of its {} rows", product.tokens);
        ensure!(*stages > 0, "gemv needs at least 1 stage");
        ensure!(*splits == 1, "gemv splits its sums among warps, so it takes 1 split, not {splits}");
        ensure!(
            part_blocks.len() == parts.len(),
            "{} parts need as many counts of blocks, not {part_blocks:?}",
            parts.len()
        );
        for (part, blocks) in parts.iter().zip(part_blocks) {
            ensure!(self.warps() >= part.matrices(), "a pair of matrices needs at least 64 threads, not {threads}");
            let (least, tiles) = (part.least_gemv_blocks(*threads), part.tiles());
            ensure!(
                (least..=tiles).contains(blocks),
                "{tiles} tiles need {least} to {tiles} blocks of {threads} threads, not {blocks}"
            );
        }
        Ok(())
    }

    fn check_gemm(&self, product: &Product, target: &Target) -> Result<()> {
        let Self { threads, resident, stages, splits, warp_tiles, tokens, .. } = *self;
        let size = product.slot_size(target);
        ensure!(tokens == size, "the input is prepared in blocks of {size} tokens, not {tokens}");
        ensure!((1..=2).contains(&warp_tiles), "a warp holds 1 or 2 tiles, not {warp_tiles}");
        ensure!(warp_tiles == 2 || !product.parts[0].paired, "a pair of matrices needs 2 tiles a warp, not 1");
        ensure!(target.level < 90 || threads % 128 == 0, "wgmma needs whole groups of 128 threads, not {threads}");
        // The copy engine refills a stage only once the next is under way.
        let least = if target.level >= 90 { 2 } else { 1 };
        ensure!(stages >= least, "the stages of gemm must be at least {least}, not {stages}");
        let chunks = product.parts.iter().map(PartShape::chunks).min().filter(|_| product.routing.is_none());
        let most = chunks.unwrap_or(1);
        ensure!((1..=most).contains(&splits), "the splits of this product must be from 1 to {most}, not {splits}");
        let (whole, segments) = (!product.deterministic || product.segments.is_multiple_of(splits), product.segments);
        ensure!(whole, "{splits} splits do not divide the {segments} segments of a deterministic product");
        let totals = if splits == 1 && segments > 1 { tokens / 2 } else { 0 };
        let each = warp_tiles * (tokens / 2 + totals + 44) + 36;
        ensure!(each <= MAX_THREAD_REGISTERS, "{each} registers a thread exceed the limit of {MAX_THREAD_REGISTERS}");
        let registers = each * threads * resident;
        ensure!(
            registers <= MAX_REGISTERS,
            "{registers} registers exceed the limit of {MAX_REGISTERS}: lower the threads, tiles or resident blocks"
        );
        let blocks = self.gemm_blocks(product);
        ensure!(
            self.part_blocks == blocks,
            "these threads and tiles need {blocks:?} blocks, not {:?}",
            self.part_blocks
        );
        ensure!(blocks.iter().sum::<usize>() <= MAX_BLOCKS, "{blocks:?} blocks exceed the limit of {MAX_BLOCKS}");
        Ok(())
    }

    fn check_team(&self, layer: &AttentionSpec) -> Result<()> {
        let (team, half) = (self.team, layer.half);
        let fits = team.is_power_of_two() && team <= 16 && half % team == 0;
        ensure!(fits, "a team must be a power of two, at most 16, that divides the {half} rotated pairs, not {team}");
        Ok(())
    }

    fn check_attention(&self, layer: &AttentionSpec) -> Result<()> {
        let Self { threads, stages, splits, tokens, queries, key_warps, segment_tiles, .. } = *self;
        self.check_team(layer)?;
        ensure!(
            stages > 0 && splits > 0 && segment_tiles > 0,
            "attention needs at least 1 stage, split and tile a segment"
        );
        let fits = tokens >= 16 && PAGE_TOKENS.is_multiple_of(tokens);
        ensure!(fits, "a tile must be 16, 32 or {PAGE_TOKENS} keys, to divide a page, not {tokens}");
        let fits = key_warps > 0 && tokens % (16 * key_warps) == 0;
        ensure!(fits, "{key_warps} key warps cannot share a tile of {tokens} keys in blocks of 16");
        if key_warps > 1 {
            ensure!(threads == 32 * key_warps, "{key_warps} key warps need {} threads, not {threads}", 32 * key_warps);
        } else {
            ensure!(splits == 1 && !layer.deterministic, "split or deterministic attention needs at least 2 key warps");
        }
        let own = 16 * self.warps() / key_warps;
        ensure!(queries == own, "{threads} threads in {key_warps} key warps take {own} queries, not {queries}");
        Ok(())
    }
}

impl PartShape {
    /// A block of `gemv.cu` holds so many items, and has a thread to finish each row.
    pub(crate) fn least_gemv_blocks(&self, threads: usize) -> usize {
        self.tiles().div_ceil((threads / 16).clamp(1, MAX_ITEMS / self.matrices()))
    }
}

impl Product {
    /// The matrices, or slices of one, that each token meets.
    pub fn choices(&self) -> usize {
        self.routing.map_or(self.slices, |routing| routing.top_k)
    }
}
