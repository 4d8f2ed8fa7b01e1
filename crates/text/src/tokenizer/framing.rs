//! An encoder's input: one text or a pair, between the tokens that frame it, and cut to a length if need be.

use super::{PairFrame, PostProcessor, Tokenizer};
use crate::{Error, Result};

/// The tokens of one input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EncoderInput {
    pub ids: Vec<u32>,
    /// The tokens from this index on have the token type 1, and those before it 0.
    pub second_type_start: usize,
    /// The number of tokens that it would have if it had not been cut.
    pub whole_len: usize,
}

impl Tokenizer {
    /// Frames a text, and cuts its end off to fit `max_len`. As in transformers, control tokens in it are recognised.
    pub fn encode_single(&self, text: &str, max_len: usize) -> Result<EncoderInput> {
        let PostProcessor { prefix, suffix, .. } = &self.post_processor;
        let text = self.encode(text, |_| true)?;
        let frame_len = prefix.len() + suffix.len();
        let kept = text.len().min(room_for_text(max_len, frame_len)?);
        let ids = [prefix, &text[..kept], suffix].concat();
        Ok(EncoderInput { second_type_start: ids.len(), ids, whole_len: frame_len + text.len() })
    }

    /// Frames the tokens of two texts. To fit `max_len`, it cuts the longer first, as transformers does.
    pub fn frame_pair(&self, first: &[u32], second: &[u32], max_len: usize) -> Result<EncoderInput> {
        let PostProcessor { prefix, suffix, pair } = &self.post_processor;
        let Some(PairFrame { separator, has_second_type }) = pair else {
            return Err(Error::new("the tokenizer has no form for a pair of texts; use the model's own tokenizer"));
        };
        let frame_len = prefix.len() + separator.len() + suffix.len();
        let room = room_for_text(max_len, frame_len)?;
        let first_share = if first.len() > second.len() { room.div_ceil(2) } else { room / 2 };
        let first_kept = first.len().min(first_share.max(room.saturating_sub(second.len())));
        let second_kept = second.len().min(room - first_kept);

        let ids = [prefix, &first[..first_kept], separator, &second[..second_kept], suffix].concat();
        let second_type_start = if *has_second_type { ids.len() - second_kept - suffix.len() } else { ids.len() };
        Ok(EncoderInput { ids, second_type_start, whole_len: frame_len + first.len() + second.len() })
    }
}

fn room_for_text(max_len: usize, frame_len: usize) -> Result<usize> {
    let room = max_len.checked_sub(frame_len).filter(|&room| room > 0);
    room.ok_or_else(|| Error::new(format!("a context of {max_len} tokens leaves no room for a text; raise it")))
}
