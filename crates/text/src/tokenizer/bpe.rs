//! Byte-pair encoding of one word: start from its characters, and keep merging the pair of neighbours with the lowest
//! rank, the leftmost among equals. With a linked list and a heap, a word of n characters takes O(n log n).

use std::{cmp::Reverse, collections::BinaryHeap};

use super::{
    byte_level::byte_to_char,
    merges::{Merge, Merges},
    vocab::{TokenKind, Vocab},
};

/// The id of a character outside the vocabulary. It is in no merge. An `Option` would add a word to every [`Symbol`]
/// and a test to the innermost loop.
const OUT_OF_VOCAB: u32 = u32::MAX;

/// A BPE model. The options have the names that they have in `tokenizer.json`.
pub(super) struct Bpe {
    pub ranking: Ranking,
    /// Whether tokens spell bytes in the byte-level alphabet, instead of characters.
    pub byte_level: bool,
    /// Whether a word that is a token is taken whole, whatever the merges would make of it.
    pub ignore_merges: bool,
    /// The token of each byte, for characters outside the vocabulary. It is empty without byte fallback.
    pub byte_fallback: Vec<Option<u32>>,
    /// The token for a character that byte fallback cannot spell either.
    pub unk_id: Option<u32>,
    /// Whether a run of such characters is one token.
    pub fuse_unk: bool,
}

/// Which pairs merge, and in what order.
pub(super) enum Ranking {
    Merges(Merges),
    /// As in SentencePiece and tiktoken: any pair that spells a token, the highest score first. The scores are indexed
    /// by id.
    Scores(Vec<f32>),
}

/// A stretch of the word that is one token so far, in a doubly linked list.
#[derive(Clone, Copy)]
struct Symbol {
    id: u32,
    /// Its bytes in the word. The range is empty once the symbol has been merged into its left neighbour.
    start: u32,
    end: u32,
    /// The indices of its neighbours. At the ends of the list they are out of bounds.
    previous: u32,
    next: u32,
}

impl Symbol {
    fn is_live(&self) -> bool {
        self.start < self.end
    }
}

/// A merge of two symbols that were neighbours when it was queued. The order of the fields is the order of priority.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    rank: u32,
    left_index: u32,
    merged_id: u32,
}

/// Buffers that are reused from word to word.
#[derive(Default)]
pub(super) struct Scratch {
    /// The word in the byte-level alphabet.
    byte_chars: String,
    symbols: Vec<Symbol>,
    queue: BinaryHeap<Reverse<Candidate>>,
}

impl Bpe {
    /// Appends the tokens of `word` to `ids`. None of them is a control token or a marker.
    pub fn encode(&self, vocab: &Vocab, word: &str, scratch: &mut Scratch, ids: &mut Vec<u32>) {
        let Scratch { byte_chars, symbols, queue } = scratch;
        let word = if self.byte_level {
            byte_chars.clear();
            byte_chars.extend(word.bytes().map(byte_to_char));
            byte_chars
        } else {
            word
        };
        if self.ignore_merges
            && let Some(id) = vocab.plain_id(word)
        {
            ids.push(id);
            return;
        }
        self.split_into_characters(vocab, word, symbols);
        self.merge_all(vocab, word, symbols, queue);
        self.append_ids(word, symbols, ids);
    }

    /// Fills `symbols` with one for each character.
    fn split_into_characters(&self, vocab: &Vocab, word: &str, symbols: &mut Vec<Symbol>) {
        symbols.clear();
        for (start, c) in word.char_indices() {
            let end = start + c.len_utf8();
            let id = vocab.plain_id(&word[start..end]).unwrap_or(OUT_OF_VOCAB);
            // Byte-level vocabularies may lack rare bytes, and their models were trained with those dropped.
            if id == OUT_OF_VOCAB && self.unk_id.is_none() && self.byte_fallback.is_empty() {
                continue;
            }
            let index = symbols.len() as u32;
            let previous = index.wrapping_sub(1);
            symbols.push(Symbol { id, start: start as u32, end: end as u32, previous, next: index + 1 });
        }
    }

    /// Applies merges until none is left. The queue is empty before and after.
    fn merge_all(&self, vocab: &Vocab, word: &str, symbols: &mut [Symbol], queue: &mut BinaryHeap<Reverse<Candidate>>) {
        let candidate_at = |symbols: &[Symbol], left_index: u32| {
            let left = symbols.get(left_index as usize).filter(|left| left.is_live())?;
            let right = symbols.get(left.next as usize)?;
            let Merge { rank, merged_id } = self.find_merge(vocab, word, left, right)?;
            Some(Candidate { rank, left_index, merged_id })
        };
        queue.extend((0..symbols.len() as u32).filter_map(|index| candidate_at(symbols, index)).map(Reverse));
        while let Some(Reverse(best)) = queue.pop() {
            // The candidate is stale if either of its symbols has been merged since it was queued.
            if candidate_at(symbols, best.left_index) != Some(best) {
                continue;
            }
            let left = symbols[best.left_index as usize];
            let right = symbols[left.next as usize];
            symbols[best.left_index as usize] = Symbol { id: best.merged_id, end: right.end, next: right.next, ..left };
            symbols[left.next as usize].end = right.start;
            if let Some(following) = symbols.get_mut(right.next as usize) {
                following.previous = best.left_index;
            }
            // The merged symbol forms a new pair on each side.
            for index in [left.previous, best.left_index] {
                if let Some(candidate) = candidate_at(symbols, index) {
                    queue.push(Reverse(candidate));
                }
            }
        }
    }

    /// The merge of two neighbours, if they have one.
    fn find_merge(&self, vocab: &Vocab, word: &str, left: &Symbol, right: &Symbol) -> Option<Merge> {
        match &self.ranking {
            Ranking::Merges(merges) => {
                merges.get(left.id, right.id).filter(|merge| !vocab.kind(merge.merged_id).is_protected())
            }
            Ranking::Scores(scores) => {
                let merged_id = vocab.id(&word[left.start as usize..right.end as usize])?;
                let rank = rank_of_score(scores[merged_id as usize]);
                let is_mergeable = matches!(vocab.kind(merged_id), TokenKind::Normal | TokenKind::Added);
                is_mergeable.then_some(Merge { rank, merged_id })
            }
        }
    }

    /// Appends each symbol's id, or for a character outside the vocabulary its bytes' ids or the unknown token.
    fn append_ids(&self, word: &str, symbols: &[Symbol], ids: &mut Vec<u32>) {
        let mut follows_unk = false;
        for symbol in symbols.iter().filter(|symbol| symbol.is_live()) {
            if symbol.id != OUT_OF_VOCAB {
                ids.push(symbol.id);
                follows_unk = false;
                continue;
            }
            let bytes = word[symbol.start as usize..symbol.end as usize].bytes();
            let byte_ids = bytes.map(|byte| self.byte_fallback.get(usize::from(byte)).copied().flatten());
            if byte_ids.clone().all(|id| id.is_some()) {
                ids.extend(byte_ids.flatten());
                follows_unk = false;
            } else if !(follows_unk && self.fuse_unk) {
                ids.extend(self.unk_id);
                follows_unk = true;
            }
        }
    }
}

/// Maps a score to an integer, such that a higher score has a lower rank.
fn rank_of_score(score: f32) -> u32 {
    const SIGN_BIT: u32 = 1 << 31;
    // Adding 0 turns -0 into +0, so that the two tie.
    let bits = (score + 0.0).to_bits();
    // A float's bits grow with its magnitude. That is the order wanted for negative scores, and its reverse for others.
    if bits & SIGN_BIT != 0 { bits } else { !bits ^ SIGN_BIT }
}
