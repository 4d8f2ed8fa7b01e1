//! Applies one chunk's scales and mins to the dot products of its codes. [`ScaleKind`] describes each way to store
//! them.

use super::codes::Dots;
use super::input::InputChunk;
use half::f16;
use lowbeam_cpu::math::exp2;
use lowbeam_cpu::simd::{Floats, LANES, Lanes, Simd};
use lowbeam_cpu::{unrolled, vectorized};
use lowbeam_gpu::kernel::{Layout, ScaleKind};

/// Each lane's part of its results, as `[half of the warp][row of the lane]`.
pub type Sums<S> = [[<S as Simd>::F; 2]; 2];

/// How to read the scales of one tile's chunks.
pub struct TileScales<'a> {
    layout: &'a Layout,
    /// The bytes that half of the warp has of each kind of scale.
    own_bytes: usize,
    shared_bytes: usize,
    zero_point_bytes: usize,
    /// They are arranged as the [`Sums`] are.
    ladders: Option<[[Ladder; 2]; 2]>,
}

/// The base-2 logarithm of each lane's scale at rung 0, and what a rung adds to it.
struct Ladder {
    start: Lanes,
    step: Lanes,
}

impl<'a> TileScales<'a> {
    pub fn new(layout: &'a Layout, headers: &[[f32; 4]]) -> Self {
        let (lane_bytes, quad_bytes) = layout.scale_bytes();
        let ladder = |first_row: usize| Ladder {
            start: std::array::from_fn(|lane| headers[first_row + lane / 4][0]),
            step: std::array::from_fn(|lane| headers[first_row + lane / 4][1]),
        };
        Self {
            layout,
            own_bytes: LANES * lane_bytes,
            shared_bytes: LANES / 4 * quad_bytes,
            zero_point_bytes: layout.zero_point_bytes() / 2,
            ladders: (layout.scales == ScaleKind::Ladder).then(|| [[ladder(0), ladder(8)], [ladder(4), ladder(12)]]),
        }
    }

    /// Adds a chunk's share to the sums. `bytes` are those after its codes.
    pub fn accumulate<S: Simd>(&self, simd: S, bytes: &[u8], x: &InputChunk, dots: &Dots<S>, sums: &mut Sums<S>) {
        // Each arm is compiled with its kind as a constant, which makes it twice as fast.
        macro_rules! each_kind {
            ($($kind:ident $has_min:literal),*) => {
                match (self.layout.scales, self.layout.has_min) {
                    $((ScaleKind::$kind, $has_min) => {
                        vectorized!(simd, self.accumulate_as(simd, (ScaleKind::$kind, $has_min), bytes, x, dots, sums))
                    })*
                    (kind, _) => unreachable!("no plain chunk has such scales of the kind {kind:?}"),
                }
            };
        }
        each_kind!(
            Row false, Ladder false, E4m3 false,
            Group false, Group64 false, Wide false, TwoLevel32 false, TwoLevel16 false,
            Group true, Group64 true, Wide true, TwoLevel32 true, TwoLevel16 true
        );
    }

    #[inline(always)]
    fn accumulate_as<S: Simd>(
        &self,
        simd: S,
        (kind, has_min): (ScaleKind, bool),
        bytes: &[u8],
        x: &InputChunk,
        dots: &Dots<S>,
        sums: &mut Sums<S>,
    ) {
        let (own, rest) = bytes.split_at(2 * self.own_bytes);
        let (shared, zero_points) = rest.split_at(2 * self.shared_bytes);
        let negated_offset = simd.splat(-0.5 * f32::from(self.layout.twice_offset));
        let x_scales = simd.load(&x.scales);
        let x_sums = [simd.load(&x.sums[0]), simd.load(&x.sums[1])];
        for half_warp in 0..2 {
            let scales = HalfWarpScales {
                kind,
                has_min,
                layout: self.layout,
                own: &own[half_warp * self.own_bytes..],
                shared: &shared[half_warp * self.shared_bytes..],
                zero_points: &zero_points[half_warp * self.zero_point_bytes..],
            };
            unrolled!(lane_row in [0, 1] {
                let ladder = self.ladders.as_ref().map(|ladders| &ladders[half_warp][lane_row]);
                let [first, last] = scales.read(simd, lane_row, ladder);
                let dots = dots[half_warp][lane_row];
                let sum = &mut sums[half_warp][lane_row];
                if matches!(kind, ScaleKind::TwoLevel16 | ScaleKind::E4m3) {
                    *sum = add_scaled(*sum, first, negated_offset, dots[0] * x_scales, x_sums[0]);
                    *sum = add_scaled(*sum, last, negated_offset, dots[1] * x_scales, x_sums[1]);
                } else {
                    *sum = add_scaled(*sum, first, negated_offset, (dots[0] + dots[1]) * x_scales, x_sums[0] + x_sums[1]);
                }
            });
        }
    }
}

/// Adds `Σ ((code − offset) · scale + min) · x`, given `Σ code · x` and `Σ x`.
#[inline(always)]
fn add_scaled<F: Floats>(sum: F, (scale, min): (F, F), negated_offset: F, dot: F, x_sum: F) -> F {
    scale.mul_add(dot, scale.mul_add(negated_offset, min).mul_add(x_sum, sum))
}

/// Each slice begins with the part of one half of the warp.
struct HalfWarpScales<'a> {
    kind: ScaleKind,
    has_min: bool,
    layout: &'a Layout,
    /// The bytes that each lane has to itself.
    own: &'a [u8],
    /// The f16 that neighbouring lanes share.
    shared: &'a [u8],
    zero_points: &'a [u8],
}

impl HalfWarpScales<'_> {
    /// The scale and the min of the first 16 columns of one of each lane's rows, and those of the last 16.
    #[inline(always)]
    fn read<S: Simd>(&self, simd: S, lane_row: usize, ladder: Option<&Ladder>) -> [(S::F, S::F); 2] {
        let zero = simd.splat(0.0);
        let signed = simd.splat(128.0);
        let has_min = self.has_min;
        match self.kind {
            ScaleKind::Row => [(simd.splat(1.0), zero); 2],
            ScaleKind::Group => [self.halves::<S, 1>(simd, self.own, lane_row); 2],
            ScaleKind::Group64 => [self.halves::<S, 2>(simd, self.shared, lane_row); 2],
            ScaleKind::Wide => [self.halves::<S, 4>(simd, self.shared, lane_row); 2],
            ScaleKind::Ladder => {
                let ladder = ladder.expect("the tile's ladders are given");
                let rung = self.own_field::<S, u16>(simd, 8 * lane_row, 255);
                let scale = exp2(simd, rung.mul_add(simd.load(&ladder.step), simd.load(&ladder.start)));
                [(if self.layout.zero_rung { scale * rung.min(simd.splat(1.0)) } else { scale }, zero); 2]
            }
            ScaleKind::TwoLevel32 => {
                let (scale, min) = self.halves::<S, 4>(simd, self.shared, lane_row);
                if has_min {
                    let sub_scale = self.own_field::<S, u32>(simd, 8 * lane_row, 255) - signed;
                    [(scale * sub_scale, zero - min * self.own_field::<S, u32>(simd, 16 + 8 * lane_row, 255)); 2]
                } else {
                    [(scale * (self.own_field::<S, u16>(simd, 8 * lane_row, 255) - signed), zero); 2]
                }
            }
            ScaleKind::TwoLevel16 => {
                let (scale, min) = self.halves::<S, 4>(simd, self.shared, lane_row);
                let mut halves = [(zero, zero); 2];
                unrolled!(half in [0, 1] {
                    let shift = 16 * half + 8 * lane_row;
                    halves[half] = if has_min {
                        let sub_min = self.own_field::<S, u32>(simd, shift + 4, 15);
                        (scale * self.own_field::<S, u32>(simd, shift, 15), zero - min * sub_min)
                    } else {
                        (scale * (self.own_field::<S, u32>(simd, shift, 255) - signed), zero)
                    };
                });
                halves
            }
            ScaleKind::E4m3 => {
                let own: &[i8] = bytemuck::cast_slice(self.own);
                let first = simd.load_e4m3(&pick::<_, 1, 4>(own, lane_row));
                [(first, zero), (simd.load_e4m3(&pick::<_, 1, 4>(own, 2 + lane_row)), zero)]
            }
            ScaleKind::Floats | ScaleKind::OddSteps32 | ScaleKind::OddSteps16 => unreachable!("the chunks are plain"),
        }
    }

    /// The f16 scale that each `SHARING` lanes have, and their f16 min or what their zero point comes to.
    #[inline(always)]
    fn halves<S: Simd, const SHARING: usize>(&self, simd: S, bytes: &[u8], lane_row: usize) -> (S::F, S::F) {
        let halves: &[f16] = bytemuck::cast_slice(bytes);
        if self.has_min {
            let scale = simd.load_f16(&pick::<_, SHARING, 4>(halves, lane_row));
            return (scale, simd.load_f16(&pick::<_, SHARING, 4>(halves, 2 + lane_row)));
        }
        let scale = simd.load_f16(&pick::<_, SHARING, 2>(halves, lane_row));
        if !self.layout.has_zero_point {
            return (scale, simd.splat(0.0));
        }
        let bytes = pick::<_, SHARING, 2>(self.zero_points, lane_row);
        let mut negated = [0; LANES];
        for lane in 0..LANES {
            negated[lane] = -i16::from(bytes[lane]);
        }
        (scale, scale * simd.load_i16(&negated))
    }

    /// Some bits of the `Word` that each lane has to itself, as a number.
    #[inline(always)]
    fn own_field<S: Simd, Word: bytemuck::Pod + Into<u32>>(&self, simd: S, shift: usize, mask: u32) -> S::F {
        let words: &[Word] = bytemuck::cast_slice(&self.own[..LANES * size_of::<Word>()]);
        let mut numbers = [0.0; LANES];
        for lane in 0..LANES {
            numbers[lane] = (words[lane].into() >> shift & mask) as i32 as f32;
        }
        simd.load(&numbers)
    }
}

/// One field for each lane, from records of `FIELDS` items that each serve `SHARING` lanes.
#[inline(always)]
fn pick<T: Copy, const SHARING: usize, const FIELDS: usize>(records: &[T], field: usize) -> [T; LANES] {
    let records = &records[..LANES / SHARING * FIELDS];
    let mut picked = [records[field]; LANES];
    for lane in 0..LANES {
        picked[lane] = records[lane / SHARING * FIELDS + field];
    }
    picked
}
