//! The list of merges of a BPE model.

use hashbrown::HashMap;
use lowbeam_error::ensure;

use super::vocab::Vocab;
use crate::{Error, Result, excerpt};

/// Eight times the longest list in use.
const MAX_MERGES: usize = 1 << 22;

/// What joining two neighbouring tokens gives.
#[derive(Clone, Copy)]
pub(super) struct Merge {
    /// The merge with the lowest rank is applied first.
    pub rank: u32,
    pub merged_id: u32,
}

#[derive(Default)]
pub(super) struct Merges {
    /// The key is the ids of the left and the right token.
    by_pair: HashMap<(u32, u32), Merge>,
    /// How many merges were pushed, which is the rank of the next. A repeated pair counts again.
    count: usize,
    /// A buffer for the merged text, which saves an allocation for each merge.
    merged_text: String,
}

impl Merges {
    pub fn get(&self, left_id: u32, right_id: u32) -> Option<Merge> {
        self.by_pair.get(&(left_id, right_id)).copied()
    }

    /// Adds a merge, ranked after all so far.
    pub fn push(&mut self, vocab: &Vocab, left: &str, right: &str) -> Result<()> {
        ensure!(self.count < MAX_MERGES, "the tokenizer has over {MAX_MERGES} merges");
        self.merged_text.clear();
        self.merged_text.push_str(left);
        self.merged_text.push_str(right);
        let missing = || {
            let pair = format!("{:?} and {:?}", excerpt(left), excerpt(right));
            Error::new(format!("the tokenizer merges {pair}, but lacks a token for that"))
        };
        let left_id = vocab.id(left).ok_or_else(missing)?;
        let right_id = vocab.id(right).ok_or_else(missing)?;
        let merged_id = vocab.id(&self.merged_text).ok_or_else(missing)?;
        self.by_pair.insert((left_id, right_id), Merge { rank: self.count as u32, merged_id });
        self.count += 1;
        Ok(())
    }

    /// Adds a merge that is written `left right`.
    pub fn push_line(&mut self, vocab: &Vocab, line: &str) -> Result<()> {
        // The search skips the first byte, because the left token may itself be a space.
        let Some(separator) = (1..line.len()).find(|&offset| line.as_bytes()[offset] == b' ') else {
            return Err(Error::new(format!("the tokenizer's merge {:?} is not a pair", excerpt(line))));
        };
        self.push(vocab, &line[..separator], &line[separator + 1..])
    }
}
