//! The trellis codecs, of 1.5 to 5 bits a weight.
//!
//! A row is one string of *symbols*, each of which stands for two weights. Their codes are a hash of a *window*: the
//! symbol and the 16 bits before it. So each choice of a symbol also changes what the next can stand for, and an
//! encoder that looks ahead comes near the least error that any code has on Gaussian numbers. A fixed
//! [rotation](Trellis::rotation) of the inputs makes the weights nearly that.
//!
//! The payload has every row's string, each symbol and each byte with its highest bit first. Then comes every row's
//! scale, as an f16. A weight, in the rotated basis, is `(code − 64) · scale`.

use crate::{InputTransform, Levels, Result, Row, Scales, Scheme, ensure, layout::bits::halves, strips::Strips};
use half::f16;
use std::{
    collections::BTreeMap,
    sync::{Mutex, PoisonError},
};

const MIN_SYMBOL_BITS: u8 = 3;
const NAMES: [&str; 8] =
    ["trellis1.5", "trellis2", "trellis2.5", "trellis3", "trellis3.5", "trellis4", "trellis4.5", "trellis5"];
/// For each width, the one among thousands of random odd numbers that left the least error on Gaussian numbers.
const MULTIPLIERS: [u32; 8] =
    [0xCEDC_1ADF, 0xCDB3_AA99, 0x56B1_62E7, 0x1443_19F7, 0x255E_AF7F, 0x77F4_52ED, 0xC8AB_64EB, 0x3D4B_7077];

const MAX_HADAMARD_LEN: usize = 1024;
/// A shorter Hadamard block may lie within one attention head, whose weights differ in size from another's. Such blocks
/// take their inputs from all over the row.
const MIN_CONTIGUOUS_HADAMARD_LEN: usize = 256;
/// The rotations of so many widths are kept, so that a model's tensors share them.
const MAX_KEPT_ROTATIONS: usize = 16;

/// One of the trellis codecs. Its name is like `trellis2.5`, with the bits of a weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Trellis {
    symbol_bits: u8,
}

/// One encoded row.
pub struct TrellisRow {
    /// There is one for each two columns.
    pub symbols: Vec<u16>,
    pub scale: f16,
}

impl Trellis {
    /// What the plain name `trellis` stands for.
    pub const DEFAULT: Self = Self::known(6);
    /// The columns of a matrix must be a multiple of this. Their symbols fill whole words of 32 bits.
    pub const COL_MULTIPLE: usize = 64;
    /// The most columns, which bounds the memory of a rotation.
    pub const MAX_COLS: usize = 1 << 20;
    /// The bits of a window that come before its symbol.
    pub const STATE_BITS: u32 = 16;
    /// Keeps four small numbers, `a` to `d` from the lowest byte up, of a window's product with the multiplier.
    pub const HASH_MASK: u32 = 0x3F1F_1F3F;
    /// Multiplying those by this puts `b + c − a` in byte 2, and `c + d − b` in byte 3. The two are uncorrelated, and
    /// close to Gaussian.
    pub const MIXER: u32 = (1 + (1u32 << 8)).wrapping_sub(1 << 16);
    /// Adding this brings both bytes into the range from 1 to 126.
    pub const BIAS: u32 = 0x2040_0000;
    /// The code of a weight of zero.
    pub const ZERO_CODE: u8 = 64;
    /// The RMS of the levels of random symbols.
    pub const LEVEL_RMS: f32 = 22.6;

    /// For constants, whose widths a test checks.
    pub(crate) const fn known(symbol_bits: u8) -> Self {
        Self { symbol_bits }
    }

    /// All of them, from the fewest bits up.
    pub fn all() -> impl Iterator<Item = Self> {
        (MIN_SYMBOL_BITS..).take(NAMES.len()).map(Self::known)
    }

    /// The one with so many bits for a weight, if there is one.
    pub fn with_bits(bits: f64) -> Option<Self> {
        Self::all().find(|trellis| trellis.bits() == bits)
    }

    /// The bits of a weight, without the row's scale.
    pub fn bits(self) -> f64 {
        f64::from(self.symbol_bits) / 2.0
    }

    #[inline(always)]
    pub fn symbol_bits(self) -> u32 {
        self.symbol_bits.into()
    }

    /// Its place in [`all`](Self::all).
    #[inline(always)]
    pub fn index(self) -> usize {
        usize::from(self.symbol_bits - MIN_SYMBOL_BITS)
    }

    #[inline(always)]
    pub fn multiplier(self) -> u32 {
        MULTIPLIERS[self.index()]
    }

    /// The window of a symbol, from that of the one before. Before a row's first symbol, the window is 0.
    #[inline(always)]
    pub fn next_window(self, window: u32, symbol: u32) -> u32 {
        (window & ((1 << Self::STATE_BITS) - 1)) << self.symbol_bits | symbol
    }

    /// The codes of the two weights that a window stands for.
    #[inline(always)]
    pub fn codes(self, window: u32) -> [u8; 2] {
        let [_, _, first, second] = Self::mix(window.wrapping_mul(self.multiplier())).to_le_bytes();
        [first, second]
    }

    /// From a window's product with the multiplier, the word whose two upper bytes are its codes.
    #[inline(always)]
    pub fn mix(product: u32) -> u32 {
        (product & Self::HASH_MASK).wrapping_mul(Self::MIXER).wrapping_add(Self::BIAS)
    }

    /// The transform of the inputs that every trellis tensor of this width has.
    pub fn rotation(cols: usize) -> Result<InputTransform> {
        static KEPT: Mutex<BTreeMap<usize, InputTransform>> = Mutex::new(BTreeMap::new());
        let mut kept = KEPT.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(rotation) = kept.get(&cols) {
            return Ok(rotation.clone());
        }
        let rotation = make_rotation(cols)?;
        if kept.len() == MAX_KEPT_ROTATIONS {
            kept.pop_first();
        }
        kept.insert(cols, rotation.clone());
        Ok(rotation)
    }

    /// The payload of a matrix with these rows.
    pub fn payload(self, rows: &[TrellisRow]) -> Vec<u8> {
        let mut payload = Vec::new();
        for row in rows {
            payload.extend(self.words(&row.symbols).flat_map(u32::to_be_bytes));
        }
        payload.extend(rows.iter().flat_map(|row| row.scale.to_le_bytes()));
        payload
    }

    /// A string of symbols in words of 32 bits, each of which starts at its highest bit.
    pub fn words(self, symbols: &[u16]) -> impl Iterator<Item = u32> {
        let mut pending = 0u64;
        let mut pending_bits = 0;
        symbols.iter().filter_map(move |&symbol| {
            pending = pending << self.symbol_bits | u64::from(symbol);
            pending_bits += self.symbol_bits();
            pending_bits = pending_bits.checked_sub(u32::BITS)?;
            Some((pending >> pending_bits) as u32)
        })
    }

    pub(crate) fn name(self) -> &'static str {
        NAMES[self.index()]
    }

    pub(crate) fn scheme(self) -> Scheme {
        Scheme { trellis: Some(self), ..Scheme::new(8, Levels::Offset(Self::ZERO_CODE), Scales::Row) }
    }

    pub(crate) fn strips(self, cols: usize) -> Strips<usize> {
        Strips { main: cols / 16 * usize::from(self.symbol_bits), scales: size_of::<f16>(), tail: 0 }
    }

    pub(crate) fn unpack(self, stored: Strips<&[u8]>, out: &mut Row) {
        let mut words = stored.main.as_chunks().0.iter().map(|&bytes| u32::from_be_bytes(bytes));
        let window_mask = (1 << (Self::STATE_BITS + self.symbol_bits())) - 1;
        let symbol_mask = (1 << self.symbol_bits) - 1;
        // These are the last bits that were read, of which the lowest `unused_bits` belong to later symbols.
        let mut recent = 0u64;
        let mut unused_bits = 0;
        out.indices.extend(out.codes.as_chunks_mut().0.iter_mut().map(|codes| {
            if unused_bits < self.symbol_bits() {
                recent = recent << u32::BITS | u64::from(words.next().unwrap_or(0));
                unused_bits += u32::BITS;
            }
            unused_bits -= self.symbol_bits();
            let window = (recent >> unused_bits) as u32 & window_mask;
            *codes = self.codes(window);
            window as u16 & symbol_mask
        }));
        out.halves.extend(halves(stored.scales));
    }
}

fn make_rotation(cols: usize) -> Result<InputTransform> {
    ensure!((1..=Trellis::MAX_COLS).contains(&cols), "trellis holds 1 to {} columns, not {cols}", Trellis::MAX_COLS);
    let block_len = MAX_HADAMARD_LEN.min(1 << cols.trailing_zeros());
    let blocks = cols / block_len;
    let is_strided = block_len < MIN_CONTIGUOUS_HADAMARD_LEN;
    let input_of = |col: usize| if is_strided { col % block_len * blocks + col / block_len } else { col };
    let order = (0..cols).map(|col| input_of(col) as u32).collect();
    let negated: Vec<bool> = (0..cols as u32).map(is_negated).collect();
    InputTransform::hadamard(order, Some(&negated), block_len)
}

/// A pseudo-random bit for each column.
fn is_negated(col: u32) -> bool {
    const GOLDEN_RATIO: u32 = 0x9E37_79B9;
    let hash = col.wrapping_mul(GOLDEN_RATIO);
    (hash ^ hash >> 16).wrapping_mul(GOLDEN_RATIO) >> 31 == 1
}
