//! The fallback for any CPU: plain arrays, which the compiler vectorises as far as the target's baseline allows.

use super::{Bytes, Floats, LANES, Lanes, Quads, Simd};

/// The token that any CPU may have.
#[derive(Clone, Copy)]
pub struct Portable;

#[derive(Clone, Copy)]
pub struct Array(Lanes);

/// An array of an expression's value at each index.
macro_rules! each {
    ($i:ident < $count:expr => $body:expr) => {{
        let mut out = [Default::default(); $count];
        for $i in 0..$count {
            out[$i] = $body;
        }
        out
    }};
}

/// Implements an arithmetic operator lane by lane.
macro_rules! impl_operator {
    ($trait:ident, $method:ident) => {
        impl std::ops::$trait for Array {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(each!(i < LANES => self.0[i].$method(other.0[i])))
            }
        }
    };
}
impl_operator!(Add, add);
impl_operator!(Sub, sub);
impl_operator!(Mul, mul);
impl_operator!(Div, div);

/// Adding 1.5 · 2²³ rounds a number to a whole one and leaves that in the low bits.
const ROUNDER: f32 = 12_582_912.0;

/// The nearest whole number, in the low bits of the result.
#[inline(always)]
fn rounded_bits(x: f32) -> u32 {
    (x + ROUNDER).to_bits()
}

impl Floats for Array {
    #[inline(always)]
    fn mul_add(self, a: Self, b: Self) -> Self {
        // Elsewhere the baseline may lack a fused instruction, and its emulation is slow.
        if cfg!(target_arch = "aarch64") {
            Self(each!(i < LANES => self.0[i].mul_add(a.0[i], b.0[i])))
        } else {
            self * a + b
        }
    }
    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(each!(i < LANES => if self.0[i] > other.0[i] { self.0[i] } else { other.0[i] }))
    }
    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self(each!(i < LANES => if self.0[i] < other.0[i] { self.0[i] } else { other.0[i] }))
    }
    #[inline(always)]
    fn max_abs(self, other: Self) -> Self {
        Self(each!(i < LANES => f32::from_bits(self.0[i].abs().to_bits().max(other.0[i].abs().to_bits()))))
    }
    #[inline(always)]
    fn round(self) -> Self {
        Self(each!(i < LANES => self.0[i] + ROUNDER - ROUNDER))
    }
    #[inline(always)]
    fn pow2(self) -> Self {
        Self(each!(i < LANES => f32::from_bits(rounded_bits(self.0[i] + 127.0) << 23)))
    }
    #[inline(always)]
    fn reduce_sum(self) -> f32 {
        let x: [f32; 4] = each!(i < 4 => (self.0[i] + self.0[i + 8]) + (self.0[i + 4] + self.0[i + 12]));
        (x[0] + x[2]) + (x[1] + x[3])
    }
    #[inline(always)]
    fn reduce_max(self) -> f32 {
        self.0.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }
    #[inline(always)]
    fn reduce_max_abs(self) -> f32 {
        f32::from_bits(self.0.into_iter().map(f32::to_bits).fold(0, u32::max))
    }
    #[inline(always)]
    fn to_array(self) -> Lanes {
        self.0
    }
    #[inline(always)]
    fn to_i16(self) -> [i16; LANES] {
        each!(i < LANES => rounded_bits(self.0[i]) as i16)
    }
    #[inline(always)]
    fn to_i8(self, next: Self) -> ([i8; 32], [[i16; 2]; 2]) {
        let halves = [self, next].map(|x| each!(i < LANES => rounded_bits(x.0[i]) as i8));
        let mut sums = [[0; 2]; 2];
        for (sums, half) in sums.iter_mut().zip(&halves) {
            for (i, &x) in half.iter().enumerate() {
                sums[i / 2 % 2] += i16::from(x);
            }
        }
        (bytemuck::cast(halves), sums)
    }
}

impl Bytes for Quads {
    #[inline(always)]
    fn shift_and_mask(self, shift: i32, mask: u8) -> Self {
        each!(i < 64 => (if shift < 0 { self[i] << -shift } else { self[i] >> shift }) & mask)
    }
    #[inline(always)]
    fn shift_and_mask_u16(self, shift: i32, mask: u16) -> Self {
        let numbers: [u16; 32] = bytemuck::cast(self);
        bytemuck::cast(each!(i < 32 => (if shift < 0 { numbers[i] << -shift } else { numbers[i] >> shift }) & mask))
    }
    #[inline(always)]
    fn deinterleave_words(self, next: Self) -> [Self; 2] {
        let words: [[u32; 2]; LANES] = bytemuck::cast([self, next]);
        bytemuck::cast([each!(i < LANES => words[i][0]), each!(i < LANES => words[i][1])])
    }
    #[inline(always)]
    fn and(self, other: Self) -> Self {
        each!(i < 64 => self[i] & other[i])
    }
    #[inline(always)]
    fn or(self, other: Self) -> Self {
        each!(i < 64 => self[i] | other[i])
    }
    #[inline(always)]
    fn look_up(self, table: &[u8; 16]) -> Self {
        each!(i < 64 => table[usize::from(self[i] & 15)])
    }
    #[inline(always)]
    fn wrapping_add(self, other: Self) -> Self {
        each!(i < 64 => self[i].wrapping_add(other[i]))
    }
    #[inline(always)]
    fn look_up_each(self, tables: &Quads) -> Self {
        each!(i < 64 => tables[i / 16 * 16 + usize::from(self[i] & 15)])
    }
    #[inline(always)]
    fn interleave(self) -> Self {
        each!(i < 64 => self[i % 4 * LANES + i / 4])
    }
    #[inline(always)]
    fn to_array(self) -> Quads {
        self
    }
}

/// Converts an f16. It moves the bits into place and lets a multiplication correct the exponent, which needs no branch.
#[inline(always)]
fn widen_f16(x: half::f16) -> f32 {
    let bits = u32::from(x.to_bits());
    let magnitude = f32::from_bits((bits & 0x7FFF) << 13) * f32::from_bits((127 + 112) << 23);
    let not_finite = if bits & 0x7C00 == 0x7C00 { 0x7F80_0000 } else { 0 };
    f32::from_bits(magnitude.to_bits() | not_finite | (bits & 0x8000) << 16)
}

impl Simd for Portable {
    type F = Array;
    type B = Quads;
    type Sums = [i16; 2 * LANES];

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }
    #[inline(always)]
    fn prefetch(self, _: *const u8) {}
    #[inline(always)]
    fn splat(self, x: f32) -> Array {
        Array([x; LANES])
    }
    #[inline(always)]
    fn load(self, x: &Lanes) -> Array {
        Array(*x)
    }
    #[inline(always)]
    fn load_f16(self, x: &[half::f16; LANES]) -> Array {
        Array(each!(i < LANES => widen_f16(x[i])))
    }
    #[inline(always)]
    fn load_bf16(self, x: &[half::bf16; LANES]) -> Array {
        Array(each!(i < LANES => f32::from_bits(u32::from(x[i].to_bits()) << 16)))
    }
    #[inline(always)]
    fn load_i16(self, x: &[i16; LANES]) -> Array {
        Array(each!(i < LANES => f32::from(x[i])))
    }
    #[inline(always)]
    fn load_i8(self, x: &[i8; LANES]) -> Array {
        Array(each!(i < LANES => f32::from(x[i])))
    }
    #[inline(always)]
    fn load_bytes(self, x: &Quads) -> Quads {
        *x
    }
    #[inline(always)]
    fn start_sums(self, start: &[i16; 2]) -> Self::Sums {
        bytemuck::cast([*start; LANES])
    }
    #[inline(always)]
    fn dot(self, sums: Self::Sums, codes: Quads, x: &[i8; 4]) -> Self::Sums {
        let pairs = bytemuck::cast::<_, [u16; 32]>(codes);
        let even: Self::Sums = bytemuck::cast([[i16::from(x[0]), i16::from(x[2])]; LANES]);
        let odd: Self::Sums = bytemuck::cast([[i16::from(x[1]), i16::from(x[3])]; LANES]);
        each!(i < 32 => {
            let pair = u16::from_le(pairs[i]);
            let even_product = ((pair & 255) as i16).wrapping_mul(even[i]);
            let odd_product = ((pair >> 8) as i16).wrapping_mul(odd[i]);
            sums[i].wrapping_add(even_product).wrapping_add(odd_product)
        })
    }
    #[inline(always)]
    fn dot_i16(self, sums: Self::Sums, codes: Quads, x: &[[i16; 2]; 4]) -> Self::Sums {
        let sums: [i32; LANES] = bytemuck::cast(sums);
        let codes: [[i16; 2]; LANES] = bytemuck::cast(codes);
        let product = |lane: usize, side: usize| i32::from(codes[lane][side]) * i32::from(x[lane % 4][side]);
        bytemuck::cast(each!(i < LANES => sums[i] + product(i, 0) + product(i, 1)))
    }
    #[inline(always)]
    fn finish_sums(self, sums: Self::Sums, factor: i16) -> Array {
        Array(each!(i < LANES => ((i32::from(sums[2 * i]) + i32::from(sums[2 * i + 1])) * i32::from(factor)) as f32))
    }
    #[inline(always)]
    fn dot_widened(self, sums: Self::Sums, codes: Quads, x: &[i8; 4]) -> Self::Sums {
        let sums: [i32; LANES] = bytemuck::cast(sums);
        let pairs = self.dot([0; 2 * LANES], codes, x);
        bytemuck::cast(each!(i < LANES => sums[i] + i32::from(pairs[2 * i]) + i32::from(pairs[2 * i + 1])))
    }
    #[inline(always)]
    fn finish_widened_sums(self, sums: Self::Sums) -> Array {
        let sums: [i32; LANES] = bytemuck::cast(sums);
        Array(each!(i < LANES => sums[i] as f32))
    }
    #[inline(always)]
    fn add_nibble_sums(self, low: Quads, high: Quads, bias: i16) -> Array {
        let parts: [i16; 64] = each!(i < 64 => i16::from(low[i]) + 16 * i16::from(high[i]));
        Array(each!(i < LANES => f32::from(parts[i] + parts[i + 16] + parts[i + 32] + parts[i + 48] - bias)))
    }
}
