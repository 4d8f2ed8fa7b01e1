//! The few vector operations that kernels are made of, with a file for each instruction set.
//!
//! A vector has 16 lanes: one for each row of a weight tile. A token such as [`Avx2`] can be made only on a CPU that
//! runs its instructions, and vectors only through a token, so holding either is the proof.

pub(crate) mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "x86_64")]
mod avx_vnni;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod vbmi;

#[cfg(target_arch = "x86_64")]
pub use avx_vnni::AvxVnni;
#[cfg(target_arch = "x86_64")]
pub use avx2::Avx2;
#[cfg(target_arch = "x86_64")]
pub use avx512::Avx512;
#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use vbmi::Vbmi;

use std::ops::{Add, Div, Mul, Sub};

/// No CPU of this architecture has AVX-VNNI.
#[cfg(not(target_arch = "x86_64"))]
#[derive(Clone, Copy, Debug)]
pub enum AvxVnni {}

#[cfg(not(target_arch = "x86_64"))]
impl AvxVnni {
    pub fn detect() -> Option<Self> {
        None
    }
}

/// No CPU of this architecture has AVX-512 VBMI.
#[cfg(not(target_arch = "x86_64"))]
#[derive(Clone, Copy, Debug)]
pub enum Vbmi {}

#[cfg(not(target_arch = "x86_64"))]
impl Vbmi {
    pub fn detect() -> Option<Self> {
        None
    }
}

/// [`Simd::load_e4m3`] gives its numbers divided by this.
pub const E4M3_DIVISOR: f32 = 256.0;

/// The numbers in a vector, and the rows in a tile of weights.
pub const LANES: usize = 16;

/// Sixteen f32 numbers in memory.
pub type Lanes = [f32; LANES];

/// A *quad* is the byte codes of four consecutive columns. This has one for each lane: the operand of [`Simd::dot`].
pub type Quads = [u8; 4 * LANES];

/// The 16-bit levels of two consecutive columns.
pub type Pair = [i16; 2];

/// A pair for each lane: the operand of [`Simd::dot_pairs`].
pub type Pairs = [Pair; LANES];

/// Sixteen f32 numbers in registers.
pub trait Floats: Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> {
    /// `self · a + b`.
    fn mul_add(self, a: Self, b: Self) -> Self;
    /// The greater of each pair of lanes, and `other` where either is NaN.
    fn max(self, other: Self) -> Self;
    /// The lesser of each pair of lanes, and `other` where either is NaN.
    fn min(self, other: Self) -> Self;
    /// The greater magnitude, a NaN counting as the greatest.
    fn max_abs(self, other: Self) -> Self;
    /// Rounds to the nearest whole number, for magnitudes below 2²².
    fn round(self) -> Self;
    /// `2^self`, for whole numbers from −127 (which gives 0) to 127.
    fn pow2(self) -> Self;
    /// The sum of the lanes, folded by halves: the same order on every instruction set.
    fn reduce_sum(self) -> f32;
    /// The greatest lane.
    fn reduce_max(self) -> f32;
    /// The greatest lane of a result of `max_abs`, or NaN if it has one.
    fn reduce_max_abs(self) -> f32;
    fn to_array(self) -> Lanes;
    /// Rounds each lane to the nearest integer.
    fn to_i16(self) -> [i16; LANES];
    /// Rounds these 16 numbers and the `next` 16, all within ±127. For each 16 it also gives two sums, which match
    /// those of [`Simd::Sums`]: of the first two numbers of every quad, and of the last two.
    fn to_i8(self, next: Self) -> ([i8; 32], [[i16; 2]; 2]);
}

/// Sixty-four bytes in registers.
pub trait Bytes: Copy {
    /// Shifts each byte right, or left if `shift` is negative, and masks it. The mask must drop the bits shifted in.
    fn shift_and_mask(self, shift: i32, mask: u8) -> Self;
    /// Does the same to each little-endian number of 16 bits. Zeros are shifted in.
    fn shift_and_mask_u16(self, shift: i32, mask: u16) -> Self;
    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn wrapping_add(self, other: Self) -> Self;
    /// `table[byte]`, for bytes below 16.
    fn look_up(self, table: &[u8; 16]) -> Self;
    /// Like `look_up`, but each run of 16 bytes has its own table.
    fn look_up_each(self, tables: &Quads) -> Self;
    /// Moves byte `16i + lane` to `4 · lane + i`.
    fn interleave(self) -> Self;
    /// Of the 32-bit words of `self` and then of `next`, those at even places and those at odd ones.
    fn deinterleave_words(self, next: Self) -> [Self; 2];
    fn to_array(self) -> Quads;
}

/// The token of an instruction set, through which vectors are made.
pub trait Simd: Copy + Send + Sync + 'static {
    /// A vector of floats.
    type F: Floats;
    /// A vector of bytes.
    type B: Bytes;
    /// The accumulator of integer dot products. Each lane has two wrapping i16 sums: one of the first two products of
    /// every quad, and one of the last two.
    type Sums: Copy;
    /// Whether each lane has one i32 sum instead, which also lets codes be any byte.
    const WIDE_SUMS: bool = false;
    /// Whether [`dot`](Self::dot) takes codes as signed bytes, as Arm's `sdot` does.
    const SIGNED_CODES: bool = false;
    /// Whether the registers hold 32 vectors and not 8, so that a microkernel can take more rows.
    const MANY_REGISTERS: bool = false;

    /// Runs `kernel` compiled for this instruction set. Use it through [`vectorized!`].
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;
    /// Hints that the cache line at `address` will be read. Any address is allowed.
    fn prefetch(self, address: *const u8);

    fn splat(self, x: f32) -> Self::F;
    fn load(self, x: &Lanes) -> Self::F;
    fn load_f16(self, x: &[half::f16; LANES]) -> Self::F;
    fn load_bf16(self, x: &[half::bf16; LANES]) -> Self::F;
    fn load_i16(self, x: &[i16; LANES]) -> Self::F;
    fn load_i8(self, x: &[i8; LANES]) -> Self::F;
    fn load_bytes(self, x: &Quads) -> Self::B;

    /// An accumulator with `start` in every lane. With wide sums, its four bytes are one i32.
    fn start_sums(self, start: &[i16; 2]) -> Self::Sums;
    /// Adds the products of each lane's four codes, which are below 128 unless the sums are wide, with `x`.
    fn dot(self, sums: Self::Sums, codes: Self::B, x: &[i8; 4]) -> Self::Sums;
    /// Each lane's total, times `factor`.
    fn finish_sums(self, sums: Self::Sums, factor: i16) -> Self::F;
    /// For each lane, the sum of `low + 16 · high` at bytes `16i + lane`, less `bias`. The bytes are below 128.
    fn add_nibble_sums(self, low: Self::B, high: Self::B, bias: i16) -> Self::F;

    /// Like [`dot`](Self::dot), but each lane has one i32 sum on every instruction set. The codes are below 128.
    #[inline(always)]
    fn dot_widened(self, sums: Self::Sums, codes: Self::B, x: &[i8; 4]) -> Self::Sums {
        assert!(Self::WIDE_SUMS);
        self.dot(sums, codes, x)
    }

    /// Adds the products of each lane's two 16-bit codes with `x[lane % 4]`. Each lane has one i32 sum.
    fn dot_i16(self, sums: Self::Sums, codes: Self::B, x: &[[i16; 2]; 4]) -> Self::Sums;

    /// Each lane's total after [`dot_widened`](Self::dot_widened) or [`dot_i16`](Self::dot_i16).
    #[inline(always)]
    fn finish_widened_sums(self, sums: Self::Sums) -> Self::F {
        assert!(Self::WIDE_SUMS);
        self.finish_sums(sums, 1)
    }

    /// Interleaves two columns of levels.
    #[inline(always)]
    fn pair_up(self, first: &[i16; LANES], second: &[i16; LANES]) -> Pairs {
        std::array::from_fn(|lane| [first[lane], second[lane]])
    }

    /// The dot product of each lane's weights with the start of each row of `x`. It must fit an i32.
    #[inline(always)]
    fn dot_pairs<const ROWS: usize>(self, x: [&[Pair]; ROWS], weights: &[Pairs]) -> [Self::F; ROWS] {
        let dot = |a: Pair, b: Pair| i32::from(a[0]) * i32::from(b[0]) + i32::from(a[1]) * i32::from(b[1]);
        let of_lane =
            |x: &[Pair], lane: usize| weights.iter().zip(x).map(|(pairs, &x)| dot(pairs[lane], x)).sum::<i32>();
        x.map(|x| self.load(&std::array::from_fn(|lane| of_lane(x, lane) as f32)))
    }

    /// Loads 8-bit floats that are not NaN, divided by [`E4M3_DIVISOR`]. That is what their bits mean in an f16.
    #[inline(always)]
    fn load_e4m3(self, x: &[i8; LANES]) -> Self::F {
        let mut halves = [0; LANES];
        for lane in 0..LANES {
            // The sign is extended into the top bit of the exponent too, which the mask clears.
            halves[lane] = (i16::from(x[lane]) << 7) & !0x4000;
        }
        self.load_f16(&bytemuck::cast(halves))
    }

    /// Puts unpacked codes in the order that `dot_panel` reads.
    #[inline(always)]
    fn reorder_panel(self, _panel: &mut [Quads]) {}

    /// Does [`dot`](Self::dot) over 16 columns of a panel, for each of `ROWS` rows of activations.
    #[inline(always)]
    fn dot_panel<const ROWS: usize>(self, sums: &mut [Self::Sums; ROWS], panel: &[Quads; 4], x: [&[[i8; 4]; 4]; ROWS]) {
        dot_panel_by_rows(self, sums, panel, x);
    }

    /// The first 16 numbers of `x`, with zeros for those that it lacks.
    #[inline(always)]
    fn load_partial(self, x: &[f32]) -> Self::F {
        if let Some(whole) = x.first_chunk() {
            return self.load(whole);
        }
        let mut padded = [0.0; LANES];
        padded[..x.len()].copy_from_slice(x);
        self.load(&padded)
    }

    /// Stores as many lanes as `y` has room for.
    #[inline(always)]
    fn store_partial(self, y: &mut [f32], x: Self::F) {
        match y.first_chunk_mut() {
            Some(whole) => *whole = x.to_array(),
            None => y.copy_from_slice(&x.to_array()[..y.len()]),
        }
    }
}

/// [`Simd::dot_panel`] for instruction sets that have no instruction for several rows.
#[inline(always)]
fn dot_panel_by_rows<S: Simd, const ROWS: usize>(
    simd: S,
    sums: &mut [S::Sums; ROWS],
    panel: &[Quads; 4],
    x: [&[[i8; 4]; 4]; ROWS],
) {
    unrolled!(j in [0, 1, 2, 3] {
        let codes = simd.load_bytes(&panel[j]);
        for row in 0..ROWS {
            sums[row] = simd.dot(sums[row], codes, &x[row][j]);
        }
    });
}

/// Repeats a block with a constant counter: the optimiser declines to unroll loops with bodies this large.
#[macro_export]
macro_rules! unrolled {
    ($i:ident in [$($value:literal),*] $body:block) => { $({ let $i: usize = $value; $body })* };
}
pub(crate) use unrolled;

/// Compiles a block for the instruction set of `$simd`. Whatever it calls with vectors must be `#[inline(always)]`, and
/// must not be a closure: code left outside is built for the baseline CPU, and calls each intrinsic as a function.
#[macro_export]
macro_rules! vectorized {
    ($simd:expr, $body:expr) => {
        $simd.enter(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorized;
