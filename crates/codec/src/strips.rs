//! The parts of a payload that have the same number of bytes for every row.

/// Something for each of the three strips that a payload starts with: a length, or the bytes themselves.
///
/// The main strip of every row comes first, then the scales of every row, and then the tails. A strip that a codec
/// lacks has no bytes. Any tables follow the strips.
#[derive(Clone, Copy, Default)]
pub(crate) struct Strips<T> {
    /// The row's floats, its codes, or its blocks with their scales. In vbit it is only the row's width.
    pub main: T,
    /// The scales, where they are not in the blocks.
    pub scales: T,
    /// The rungs of q4tp and q2tp. The encoder also treats vbit's codes as a tail, though its length varies by row.
    pub tail: T,
}

impl Strips<usize> {
    pub fn total(self) -> usize {
        self.main + self.scales + self.tail
    }
}

impl std::iter::Sum for Strips<usize> {
    fn sum<I: Iterator<Item = Self>>(rows: I) -> Self {
        rows.fold(Self::default(), |sum, row| Self {
            main: sum.main + row.main,
            scales: sum.scales + row.scales,
            tail: sum.tail + row.tail,
        })
    }
}

impl<'a> Strips<&'a mut [u8]> {
    /// Splits so many bytes off the front of each strip.
    pub fn split_off(&mut self, lens: Strips<usize>) -> Self {
        let front =
            |strip: &mut &'a mut [u8], len: usize| strip.split_off_mut(..len).expect("the strips were sized for this");
        Self {
            main: front(&mut self.main, lens.main),
            scales: front(&mut self.scales, lens.scales),
            tail: front(&mut self.tail, lens.tail),
        }
    }
}
