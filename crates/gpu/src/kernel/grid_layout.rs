//! How a chunk holds the indices of a [`Grid`], in place of codes.
//!
//! For each of its two rows a lane has a string of bits: its signs, then its indices, and then its sub-scales. The
//! second row's string follows the first's at once, and both lie in words from the lowest bit up. The lanes' whole
//! words are stored in planes of four, two and one, so that a warp's loads are coalesced. The *tails*, the bits that
//! are left of each lane, follow with no gaps between them.
//!
//! A kernel looks the indices up, applies the signs, and so has ordinary codes of 8 bits.

use crate::kernel::layout::LANE_COLUMNS;
use lowbeam_codec::{Grid, Scales, Scheme, Signs};

/// The sizes of the fields in one row's string of bits, and what its codes stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct GridLayout {
    pub grid: Grid,
    /// The level of each scalar code, whose top bit is its sign.
    pub levels: [i8; 16],
    /// The columns that one index stands for: 8 or 4.
    pub entry_len: usize,
    pub index_bits: usize,
    /// With 1 bit, all 32 columns share a sign. With 4, each *octet* of 8 columns does. With 32, see
    /// [`sign_order`](Self::sign_order). With 28, the top four of those are left out: each is the parity of its octet's
    /// seven others.
    pub sign_bits: usize,
    pub sub_bits: usize,
    /// The sub-scales of the 32 columns: 0, 1 or 2.
    pub subs: usize,
}

impl GridLayout {
    /// The layout of a scheme's grid. There is none if the kernels could not find its levels from the entries.
    pub fn of(grid: Grid, scheme: Scheme) -> Option<Self> {
        let sign_bits = match grid.signs() {
            Signs::None => 0,
            Signs::SharedBy32 => 1,
            Signs::SharedBy8 => 4,
            Signs::EvenParity => 28,
            Signs::Free => 32,
        };
        let subs = match scheme.scales {
            Scales::OddSteps { group } => LANE_COLUMNS / usize::from(group),
            _ => 0,
        };
        let sub_bits = match grid {
            _ if subs == 0 => 0,
            Grid::Iq1S | Grid::Iq1M => 3,
            _ => 4,
        };
        let layout = Self {
            grid,
            levels: std::array::from_fn(|code| scheme.levels.level(code as u8) as i8),
            entry_len: grid.entry_len(),
            index_bits: grid.index_bits(),
            sign_bits,
            sub_bits,
            subs,
        };
        layout.has_regular_levels().then_some(layout)
    }

    /// The bits of a lane's string for one row.
    pub fn row_bits(&self) -> usize {
        self.sign_bits + LANE_COLUMNS / self.entry_len * self.index_bits + self.subs * self.sub_bits
    }

    /// The whole words of a lane's two strings, and the bits of their tail.
    pub fn words_and_tail_bits(&self) -> (usize, usize) {
        let lane_bits = 2 * self.row_bits();
        (lane_bits / 32, lane_bits % 32)
    }

    /// Where each weight has a sign, bit `4n + o` is that of column `sign_order[n]` of octet `o`. So one shift and one
    /// mask bring an octet's signs to where its kernel needs them: to nibbles, or to the bytes of words of codes.
    pub fn sign_order(&self, bytewise: bool) -> [usize; 8] {
        match self.entry_len {
            _ if bytewise => [0, 4, 1, 5, 2, 6, 3, 7],
            8 => [0, 2, 1, 3, 4, 6, 5, 7],
            _ => [0, 4, 2, 6, 1, 5, 3, 7],
        }
    }

    /// Whether a sign moves all the levels of an entry by one amount, as in the IQ1 types. Any other sign negates.
    pub fn signs_shift(&self) -> bool {
        matches!(self.grid.signs(), Signs::SharedBy32 | Signs::SharedBy8)
    }

    /// If [signs shift](Self::signs_shift), what each step of an entry's field adds to the level of code 0, and what
    /// the sign subtracts.
    pub fn step_and_shift(&self) -> (i8, i8) {
        (self.levels[1] - self.levels[0], self.levels[0] - self.levels[self.sign_code()])
    }

    /// The code of each weight of each entry in turn, without its sign.
    pub fn fields(&self) -> impl Iterator<Item = u8> {
        let entry_len = self.entry_len;
        let field_bits = 16 / entry_len;
        let field = move |entry: u16, index: usize| (entry >> (field_bits * index)) as u8 & ((1 << field_bits) - 1);
        self.grid.entries().iter().flat_map(move |&entry| (0..entry_len).map(move |index| field(entry, index)))
    }

    /// The bytes of the table that a matrix carries for WGSL, a multiple of 16. A weight takes 2 bits if signs shift,
    /// since such a grid is large and its matrices are small, and otherwise a byte.
    pub fn table_bytes(&self) -> usize {
        let weights = self.grid.entries().len() * self.entry_len;
        if self.signs_shift() { weights / 4 } else { weights }
    }

    /// What a sign adds to a code.
    fn sign_code(&self) -> usize {
        1 << (self.grid.code_bits() - 1)
    }

    fn has_regular_levels(&self) -> bool {
        if self.sign_bits == 0 {
            return true;
        }
        let (step, shift) = self.step_and_shift();
        (0..self.sign_code()).all(|field| {
            let level = self.levels[field];
            let with_sign = self.levels[field + self.sign_code()];
            let is_unused = level == 0 && with_sign == 0;
            if is_unused {
                true
            } else if self.signs_shift() {
                step > 0 && shift > 0 && level == self.levels[0] + field as i8 * step && with_sign == level - shift
            } else {
                level > 0 && with_sign == -level
            }
        })
    }
}
