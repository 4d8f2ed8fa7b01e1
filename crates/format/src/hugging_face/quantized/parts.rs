//! Finds and checks the tensors that make up one matrix.

use super::OTHER_CHECKPOINT;
use crate::{
    Fault, ensure,
    hugging_face::safetensors::{Dtype, Entries, Entry},
};
use lowbeam_codec::{BlockValues, GlobalScale, GroupIndices, Number, printable};

/// The block that is a whole matrix, and the one that is a whole row.
pub(super) const WHOLE_MATRIX: [usize; 2] = [usize::MAX; 2];
pub(super) const WHOLE_ROW: [usize; 2] = [1, usize::MAX];

/// The tensors whose names start with one stem.
pub(super) struct Parts<'a> {
    entries: &'a Entries,
    pub stem: &'a str,
    /// The name that the matrix has in a float checkpoint.
    pub matrix_name: String,
    /// The names of those that have been asked for.
    pub taken: Vec<&'a str>,
}

/// One of them.
#[derive(Clone, Copy)]
pub(super) struct Part<'a> {
    name: &'a str,
    pub entry: &'a Entry,
}

impl<'a> Parts<'a> {
    pub fn new(entries: &'a Entries, stem: &'a str, matrix_ending: &str) -> Self {
        Self { entries, stem, matrix_name: format!("{stem}{matrix_ending}"), taken: Vec::new() }
    }

    pub fn optional(&mut self, ending: &str) -> Option<Part<'a>> {
        let (name, entry) = self.entries.get_key_value(&format!("{}{ending}", self.stem))?;
        self.taken.push(name);
        Some(Part { name, entry })
    }

    pub fn required(&mut self, ending: &str) -> Result<Part<'a>, Fault> {
        self.optional(ending).ok_or_else(|| Fault::damage(format!("{}{ending} is missing", printable(self.stem))))
    }
}

impl<'a> Part<'a> {
    /// The fault for a type or a shape that is not what the method and the config give.
    pub fn unexpected(self) -> Fault {
        let Entry { dtype, shape, .. } = self.entry;
        let shape = printable(&format!("{shape:?}"));
        let name = printable(self.name);
        Fault(format!(
            "{name} is {dtype} {shape}, which is no layout that lowbeam knows for this config; {OTHER_CHECKPOINT}"
        ))
    }

    pub fn check(self, holds: bool) -> Result<Self, Fault> {
        ensure!(holds, self.unexpected());
        Ok(self)
    }

    pub fn of_type(self, dtype: Dtype) -> Result<Self, Fault> {
        self.check(self.entry.dtype == dtype)
    }

    pub fn of_shape(self, shape: &[usize]) -> Result<Self, Fault> {
        self.check(self.entry.shape == shape)
    }

    /// The dimensions before the last, and the last. There are at least two, and none is 0, so that the file's length
    /// bounds each.
    pub fn rows_and_last(self) -> Result<(&'a [usize], usize), Fault> {
        match self.entry.shape.split_last() {
            Some((&last, outer)) if !outer.is_empty() && !self.entry.shape.contains(&0) => Ok((outer, last)),
            _ => Err(self.unexpected()),
        }
    }

    /// Likewise, for exactly two dimensions.
    pub fn sides(self) -> Result<[usize; 2], Fault> {
        match self.rows_and_last()? {
            (&[first], last) => Ok([first, last]),
            _ => Err(self.unexpected()),
        }
    }

    /// The type of its values as scales. Plain bytes are powers of two.
    pub fn number(self) -> Result<Number, Fault> {
        match self.entry.dtype {
            Dtype::F32 => Ok(Number::F32),
            Dtype::F16 => Ok(Number::F16),
            Dtype::Bf16 => Ok(Number::Bf16),
            Dtype::E4m3 => Ok(Number::E4m3),
            Dtype::E8m0 | Dtype::U8 => Ok(Number::E8m0),
            _ => Err(self.unexpected()),
        }
    }

    /// Its values as one for each block of weights of this shape. Exactly one of the `blocks` must fit its own shape,
    /// or several that cut the weights alike.
    pub fn block_values(self, weights: &[usize], blocks: &[[usize; 2]]) -> Result<BlockValues, Fault> {
        let (stack, &[rows, cols]) = weights.split_last_chunk().ok_or_else(|| self.unexpected())?;
        let clipped = blocks.iter().map(|block| [block[0].min(rows), block[1]]);
        let mut fitting =
            clipped.filter(|block| self.has_counts(stack, rows.div_ceil(block[0]), cols.div_ceil(block[1])));
        let block = fitting.next().ok_or_else(|| self.unexpected())?;
        self.check(fitting.all(|other| other[0] == block[0] && other[1].min(cols) == block[1].min(cols)))?;
        Ok(BlockValues { number: self.number()?, storage: self.entry.storage.clone(), block, is_transposed: false })
    }

    /// Whether its shape is some tool's way to write a table of so many blocks down and across each matrix.
    fn has_counts(self, stack: &[usize], down: usize, across: usize) -> bool {
        match self.entry.shape.strip_prefix(stack) {
            Some([]) => down == 1 && across == 1,
            Some(&[count]) => count == down && across == 1,
            // The second is ModelOpt's.
            Some(&[first, second] | &[first, 1, second, 1]) => first == down && second == across,
            _ => false,
        }
    }

    /// Its values as a factor for each matrix.
    pub fn global_scale(self, weights: &[usize]) -> Result<GlobalScale, Fault> {
        let values = self.block_values(weights, &[WHOLE_MATRIX])?;
        self.check(values.number != Number::E8m0)?;
        Ok(GlobalScale { values, is_divisor: false, multiplier: 1.0 })
    }

    pub fn group_indices(self, cols: usize, is_act_order: bool) -> Result<GroupIndices, Fault> {
        self.of_type(Dtype::I32)?.of_shape(&[cols])?;
        Ok(GroupIndices { storage: self.entry.storage.clone(), is_act_order })
    }
}

/// The codes of so many bits that fill these 32-bit words, if they do so exactly.
pub(super) fn codes_in_words(words: usize, bits: usize) -> Option<usize> {
    let all_bits = words.checked_mul(32)?;
    all_bits.is_multiple_of(bits).then(|| all_bits / bits)
}
