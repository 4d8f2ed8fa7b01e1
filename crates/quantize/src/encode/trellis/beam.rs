//! The beam search for one row's symbols (the M-algorithm), in which each path feeds its own errors forward.
//!
//! The row is taken a *block* of columns at a time. A path's errors shift its targets in their own block and the next.
//! When that next block ends, the best path decides the first, and the paths that disagree there are dropped. Its
//! errors are then the same for all paths, so the caller feeds them to all later columns with one matmul.
//!
//! All weights and errors here are in codes.

use super::nearest::{self, LANES, Query, SUBSETS, Symbols, round_target};
use lowbeam_codec::Trellis;

pub const BLOCK_LEN: usize = 32;
pub const BLOCK_SYMBOLS: usize = BLOCK_LEN / 2;
/// The halvings of the range in which the cost of the last path to keep is sought.
const BISECTIONS: usize = 7;

/// A number for each column of a block and of the next.
pub type TwoBlocks = [f32; 2 * BLOCK_LEN];

/// What the Hessian says about one block.
pub struct BlockMetric {
    /// The cost of a squared miss in each column.
    pub importance: [f32; BLOCK_LEN],
    /// For each column, how far its error shifts each later target. It is 0 for the others.
    pub feedback: [TwoBlocks; BLOCK_LEN],
}

/// One row's part of a block.
pub struct BlockInput {
    pub weights: [f32; BLOCK_LEN],
    /// The weights, shifted by the errors of the blocks that are decided.
    pub targets: [f32; BLOCK_LEN],
}

/// The search of one row, with at most `PATHS` paths, which is a multiple of [`LANES`].
pub struct Beam<const PATHS: usize> {
    trellis: Trellis,
    /// The paths' costs above the best one's. A place without a path has infinity.
    costs: [f32; PATHS],
    windows: [u32; PATHS],
    /// The place that each path had when the present block began.
    origins: [u8; PATHS],
    /// How far each path's own errors shift its targets. Even and odd symbols read one copy and write the other.
    shifts: [[TwoBlocks; PATHS]; 2],
    /// How the paths came about, in the block before and in the present one.
    history: [[[Link; PATHS]; BLOCK_SYMBOLS]; 2],
    /// The cost of the best path.
    least_cost: f32,
    /// How much more than the best a path could cost at the last symbol, and still be kept.
    margin: f32,
}

#[derive(Clone, Copy, Default)]
struct Link {
    /// The path's place before this symbol.
    parent: u8,
    symbol: u16,
}

/// The ways in which the paths might go on, as `[subset][path]`.
struct Candidates<const PATHS: usize> {
    symbols: [[u32; PATHS]; SUBSETS],
    costs: [[f32; PATHS]; SUBSETS],
}

impl<const PATHS: usize> Beam<PATHS> {
    pub fn new(trellis: Trellis) -> Self {
        Self {
            trellis,
            costs: std::array::from_fn(|path| if path == 0 { 0.0 } else { f32::INFINITY }),
            windows: [0; PATHS],
            origins: [0; PATHS],
            shifts: [[[0.0; 2 * BLOCK_LEN]; PATHS]; 2],
            history: [[[Link::default(); PATHS]; BLOCK_SYMBOLS]; 2],
            least_cost: 0.0,
            margin: 0.0,
        }
    }

    /// Takes the paths through a block, and returns the symbols of the block before. After a row's first block they
    /// mean nothing.
    pub fn advance(&mut self, input: &BlockInput, metric: &BlockMetric) -> [u16; BLOCK_SYMBOLS] {
        self.begin_block();
        self.extend_on_this_cpu(input, metric);
        let origin = self.origins[self.best_path()];
        for (cost, &other) in self.costs.iter_mut().zip(&self.origins) {
            if other != origin {
                *cost = f32::INFINITY;
            }
        }
        trace_back(&self.history[0], origin.into())
    }

    /// The symbols of the last block, and the whole row's cost.
    pub fn finish(&self) -> ([u16; BLOCK_SYMBOLS], f32) {
        (trace_back(&self.history[1], self.best_path()), self.least_cost)
    }

    fn best_path(&self) -> usize {
        self.costs.iter().position(|&cost| cost == 0.0).unwrap_or(0)
    }

    fn begin_block(&mut self) {
        self.history[0] = self.history[1];
        self.origins = std::array::from_fn(|path| path as u8);
        for shifts in &mut self.shifts[0] {
            shifts.copy_within(BLOCK_LEN.., 0);
            shifts[BLOCK_LEN..].fill(0.0);
        }
    }

    fn extend_on_this_cpu(&mut self, input: &BlockInput, metric: &BlockMetric) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: this CPU has AVX2.
            return unsafe { self.extend_with_avx2(input, metric) };
        }
        self.extend(input, metric, nearest::portable);
    }

    /// Rust never fuses or reorders arithmetic, so this has the bits of the portable search.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    fn extend_with_avx2(&mut self, input: &BlockInput, metric: &BlockMetric) {
        self.extend(input, metric, |trellis, query| nearest::avx2(trellis, query));
    }

    /// Adds a block's symbols to the paths.
    #[inline(always)]
    fn extend(&mut self, input: &BlockInput, metric: &BlockMetric, find: impl Fn(Trellis, &Query) -> Symbols) {
        let mut candidates = Candidates { symbols: [[0; PATHS]; SUBSETS], costs: [[0.0; PATHS]; SUBSETS] };
        for step in 0..BLOCK_SYMBOLS {
            for first_path in (0..PATHS).step_by(LANES) {
                self.propose(step, first_path, input, metric, &find, &mut candidates);
            }
            let threshold = self.cost_threshold(&mut candidates, metric.importance[2 * step]);
            self.keep(step, &candidates, threshold, input, metric);
        }
    }

    /// Finds the candidates of the [`LANES`] paths from `first_path` on.
    #[inline(always)]
    fn propose(
        &self,
        step: usize,
        first_path: usize,
        input: &BlockInput,
        metric: &BlockMetric,
        find: &impl Fn(Trellis, &Query) -> Symbols,
        candidates: &mut Candidates<PATHS>,
    ) {
        let col = 2 * step;
        let multiplier = self.trellis.multiplier();
        let pair_feedback = metric.feedback[col][col + 1];
        let mut targets = [[0.0; LANES]; 2];
        for (lane, shifts) in self.shifts[step % 2][first_path..][..LANES].iter().enumerate() {
            targets[0][lane] = shifts[col];
            targets[1][lane] = shifts[col + 1];
        }
        let mut query = Query { first_products: [0; LANES], targets: [[0; LANES]; 2] };
        for (lane, &window) in self.windows[first_path..][..LANES].iter().enumerate() {
            targets[0][lane] += input.targets[col];
            // The second target is that for a first code which meets its own exactly.
            targets[1][lane] += input.targets[col + 1] + pair_feedback * (input.weights[col] - targets[0][lane]);
            query.targets[0][lane] = round_target(targets[0][lane]);
            query.targets[1][lane] = round_target(targets[1][lane]);
            query.first_products[lane] = self.trellis.next_window(window, 0).wrapping_mul(multiplier);
        }

        let path_costs = &self.costs[first_path..][..LANES];
        for (subset, symbols) in find(self.trellis, &query).iter().enumerate() {
            let mut costs = [0.0; LANES];
            for lane in 0..LANES {
                let product = query.first_products[lane].wrapping_add(symbols[lane].wrapping_mul(multiplier));
                let codes = Trellis::mix(product) as i32;
                let first_miss = targets[0][lane] - (codes >> 16 & 255) as f32;
                let second_miss = targets[1][lane] + pair_feedback * first_miss - (codes >> 24) as f32;
                costs[lane] = path_costs[lane]
                    + metric.importance[col] * first_miss * first_miss
                    + metric.importance[col + 1] * second_miss * second_miss;
            }
            candidates.symbols[subset][first_path..][..LANES].copy_from_slice(symbols);
            candidates.costs[subset][first_path..][..LANES].copy_from_slice(&costs);
        }
    }

    /// Makes the candidates' costs relative to the least, and finds a cost that nearly `PATHS` of them do not exceed.
    /// Only a tie for the least lets more through.
    #[inline(always)]
    fn cost_threshold(&mut self, candidates: &mut Candidates<PATHS>, importance: f32) -> f32 {
        let costs = candidates.costs.as_flattened_mut();
        // Costs are not negative, and so have the order of their bits.
        let least = f32::from_bits(costs.iter().fold(u32::MAX, |least, cost| least.min(cost.to_bits())));
        for cost in costs.iter_mut() {
            *cost -= least;
        }
        self.least_cost += least;

        let mut threshold = 0.0;
        let mut increment = self.margin + importance;
        for _ in 0..BISECTIONS {
            let trial = threshold + increment;
            let count: u32 = costs.iter().map(|&cost| u32::from(cost <= trial)).sum();
            threshold = std::hint::select_unpredictable(count as usize <= PATHS, trial, threshold);
            increment /= 2.0;
        }
        self.margin = threshold;
        threshold
    }

    /// Replaces the paths by the candidates that cost no more than the threshold.
    #[inline(always)]
    fn keep(&mut self, step: usize, all: &Candidates<PATHS>, threshold: f32, input: &BlockInput, metric: &BlockMetric) {
        let costs = all.costs.as_flattened();
        let mut kept = [0u8; 256];
        let mut kept_count = 0u8;
        for (index, &cost) in costs.iter().enumerate() {
            kept[usize::from(kept_count)] = index as u8;
            kept_count += u8::from(cost <= threshold);
        }

        let col = 2 * step;
        let old_windows = self.windows;
        let old_origins = self.origins;
        let [even, odd] = &mut self.shifts;
        let (old_shifts, new_shifts) = if step.is_multiple_of(2) { (&*even, odd) } else { (&*odd, even) };
        let first_feedback = metric.feedback[col].as_chunks::<LANES>().0;
        let second_feedback = metric.feedback[col + 1].as_chunks::<LANES>().0;
        self.costs.fill(f32::INFINITY);
        for (path, &index) in kept[..PATHS.min(kept_count.into())].iter().enumerate() {
            let index = usize::from(index) % costs.len();
            let parent = index % PATHS;
            let symbol = all.symbols.as_flattened()[index];
            let window = self.trellis.next_window(old_windows[parent], symbol);
            self.costs[path] = costs[index];
            self.windows[path] = window;
            self.origins[path] = old_origins[parent];
            self.history[1][step][path] = Link { parent: parent as u8, symbol: symbol as u16 };

            let codes = self.trellis.codes(window);
            let first_error = input.weights[col] - f32::from(codes[0]);
            let second_error = input.weights[col + 1] - f32::from(codes[1]);
            let old = old_shifts[parent].as_chunks::<LANES>().0;
            let new = new_shifts[path].as_chunks_mut::<LANES>().0;
            for chunk in (col + 2) / LANES..new.len() {
                let mut shifts = old[chunk];
                for (lane, shift) in shifts.iter_mut().enumerate() {
                    *shift += first_error * first_feedback[chunk][lane] + second_error * second_feedback[chunk][lane];
                }
                new[chunk] = shifts;
            }
        }
    }
}

/// A block's symbols on the path that has this place at the block's end.
fn trace_back<const PATHS: usize>(links: &[[Link; PATHS]; BLOCK_SYMBOLS], mut path: usize) -> [u16; BLOCK_SYMBOLS] {
    let mut symbols = [0; BLOCK_SYMBOLS];
    for (symbol, links) in symbols.iter_mut().zip(links).rev() {
        *symbol = links[path].symbol;
        path = links[path].parent.into();
    }
    symbols
}
