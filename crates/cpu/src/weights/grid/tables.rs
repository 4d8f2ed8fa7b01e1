//! A grid's entries, in the forms that its decoders look up.

use crate::simd::Quads;
use lowbeam_codec::Grid;
use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

/// No index has more than 11 bits.
pub const MAX_ENTRIES: usize = 1 << 11;

#[repr(C, align(64))]
pub struct GridTables {
    /// Each entry as a word of decoded codes, with no signs. An entry of 4 weights has the low nibbles.
    pub words: [u32; MAX_ENTRIES],
    /// Two bytes of each entry, each in a table of its own. The first is byte 0 of the entry's word, with byte 2 in the
    /// bits that it leaves free. The second has bytes 1 and 3 likewise.
    pub bytes: [[Quads; MAX_ENTRIES / 64]; 2],
}

impl GridTables {
    /// All matrices of a grid share its tables, so that these stay in the cache.
    pub fn of(grid: Grid) -> Arc<Self> {
        static KNOWN: LazyLock<Mutex<HashMap<Grid, Arc<GridTables>>>> = LazyLock::new(Mutex::default);
        let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        known.entry(grid).or_insert_with(|| Arc::new(Self::new(grid))).clone()
    }

    fn new(grid: Grid) -> Self {
        let field_bits = u16::BITS as usize / grid.entry_len();
        let mut tables = Self { words: [0; MAX_ENTRIES], bytes: [[[0; 64]; MAX_ENTRIES / 64]; 2] };
        for (index, entry) in grid.entries().iter().enumerate() {
            let mut word = [0; 4];
            for column in 0..grid.entry_len() {
                let code = entry >> (field_bits * column) & ((1 << field_bits) - 1);
                word[column % 4] |= (code as u8) << (column / 4 * 4);
            }
            tables.words[index] = u32::from_ne_bytes(word);
            for (byte, table) in tables.bytes.iter_mut().enumerate() {
                table.as_flattened_mut()[index] = word[byte] | word[2 + byte] << field_bits;
            }
        }
        tables
    }
}
