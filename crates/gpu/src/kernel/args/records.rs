//! The records of the batch metadata: the buffer of 32-bit words that holds all that varies between steps.
//!
//! They have C's layout in both languages. CUDA reads them in place. WGSL gets a function for each, such as
//! `load_span(address, first_word)`, and sees only the low word of an address, as a `u32`.

use super::declare::{Address, DeviceStruct, Language, device_enum, device_struct};

/// The words before the first row: a count for each [`CountIndex`], and one of padding.
pub const HEADER_WORDS: usize = 4;

device_enum! {
    /// One of the counts with which the batch metadata begins. A launch covers its bucket's rows, and the kernel reads
    /// from here how many of them are real.
    pub enum CountIndex {
        Tokens as "COUNT_OF_TOKENS",
        /// The rows whose logits are wanted.
        Outputs as "COUNT_OF_OUTPUTS",
        Spans as "COUNT_OF_SPANS",
    }
}

device_struct! {
    /// One token of the step.
    pub struct RowRecord as "Row" {
        /// Its id, or `SAMPLED | i` for the token that the step before sampled for its output `i`.
        token: u32,
        /// Its position in its sequence.
        position: usize,
        /// The index of its span.
        span: usize,
        /// The later tokens of its span that bidirectional attention lets it see, if no window is in the way.
        rows_ahead: usize,
        /// The index in the batch's `words` of its features, or 0 if it is no image's token.
        image_features: usize,
        /// Likewise that of its three RoPE coordinates for each RoPE table, or 0 if they follow from `position`.
        rope_positions: usize,
    }

    /// Consecutive tokens of one sequence.
    ///
    /// Its lists lie further on in the buffer, and are given as indices into the batch's `words`. Each entry of a list
    /// takes two words. Like `state`, it is an address in CUDA, and the number of a page or a slot in WGSL.
    pub struct SpanRecord as "Span" {
        first_row: usize,
        row_count: usize,
        /// The position of the first row. At 0, the recurrent state starts afresh.
        position: usize,
        /// The list of its pages for full attention.
        block_table: usize,
        /// The list of its pages for sliding-window attention.
        window_block_table: usize,
        /// The list of the slots that get a copy of the recurrent state after each row but the last, or 0 for none.
        saved_states: usize,
        /// The slot of its recurrent state.
        state: Address as "u8*",
        /// The packed LoRA adapters of its skill, if it has any.
        adapters: Address as "const uint4*",
        /// When drafting, the row of the step before whose hidden state the first row starts from.
        mtp_hidden_row: usize,
    }

    /// How to sample the token of one output.
    pub struct SampleRecord as "SampleParams" {
        temperature: f32,
        top_p: f32,
        min_p: f32,
        repetition_penalty: f32,
        presence_penalty: f32,
        frequency_penalty: f32,
        top_k: usize,
        /// A uniform random number in `[0, 1)`, times 2³².
        random: u32,
        /// The index in the batch's `words` of the penalised tokens, each followed by its count in the answer.
        penalized_start: usize,
        penalized_count: usize,
    }
}

/// A struct that is stored in the batch metadata.
pub trait Record: DeviceStruct {
    /// Its size in 32-bit words.
    fn words() -> usize {
        const { Self::TYPE.size(Language::Cuda) / 4 }
    }

    /// Writes it as entry `index` of the array with which `words` begins.
    fn store(&self, words: &mut [u32], index: usize) {
        self.write(bytemuck::cast_slice_mut(&mut words[index * Self::words()..]), Language::Cuda);
    }
}

impl Record for RowRecord {}
impl Record for SpanRecord {}
impl Record for SampleRecord {}
