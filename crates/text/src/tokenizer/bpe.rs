//! Merging one word: start from its characters, and keep joining the best pair of neighbours, leftmost first.

use std::{cmp::Reverse, collections::BinaryHeap};

use hashbrown::HashMap;

use super::vocab::{Kind, Vocab};
use crate::{Error, Result, brief};

/// Eight times the longest list in use.
const MAX_MERGES: usize = 1 << 22;
/// The id of a character outside the vocabulary.
const NONE: u32 = u32::MAX;

pub(super) struct Bpe {
    pub rule: Rule,
    /// Whether tokens spell bytes, by [`char_of`], instead of characters.
    pub byte_level: bool,
    /// Whether a word that is a token is taken whole, whatever the merges would make of it.
    pub whole_words: bool,
    /// The token for each byte of a character outside the vocabulary; empty without byte fallback.
    pub byte_ids: Vec<Option<u32>>,
    pub unknown: Option<u32>,
    /// Whether a run of unknown characters is one token.
    pub fuse_unknown: bool,
}

pub(super) enum Rule {
    Listed(Merges),
    /// SentencePiece: any pair that spells a token, the highest score first. Indexed by id.
    Scored(Vec<f32>),
}

/// `(left, right)` to `(rank, merged)`; the lowest rank goes first.
#[derive(Default)]
pub(super) struct Merges {
    pairs: HashMap<(u32, u32), (u32, u32)>,
    count: usize,
    joined: String,
}

impl Merges {
    pub fn push(&mut self, vocab: &Vocab, left: &str, right: &str) -> Result<()> {
        ensure!(self.count < MAX_MERGES, "the tokenizer has over {MAX_MERGES} merges");
        self.joined.clear();
        self.joined.extend([left, right]);
        let (Some(left_id), Some(right_id), Some(merged)) = (vocab.id(left), vocab.id(right), vocab.id(&self.joined))
        else {
            let (left, right) = (brief(left), brief(right));
            return Err(Error::new(format!("the tokenizer merges {left:?} and {right:?}, but lacks a token for that")));
        };
        self.pairs.insert((left_id, right_id), (self.count as u32, merged));
        self.count += 1;
        Ok(())
    }

    /// A merge written as `left right`. The left token may itself be a space.
    pub fn push_line(&mut self, vocab: &Vocab, line: &str) -> Result<()> {
        let space = line.bytes().skip(1).position(|byte| byte == b' ');
        let space =
            space.ok_or_else(|| Error::new(format!("the tokenizer's merge {:?} is not a pair", brief(line))))? + 1;
        self.push(vocab, &line[..space], &line[space + 1..])
    }
}

/// A stretch of the word, in a linked list whose ends point out of bounds.
/// One that was merged into its neighbour has `start == end`.
#[derive(Clone, Copy)]
struct Symbol {
    id: u32,
    start: u32,
    end: u32,
    previous: u32,
    next: u32,
}

/// Buffers kept from word to word.
#[derive(Default)]
pub(super) struct Scratch {
    spelled: String,
    symbols: Vec<Symbol>,
    /// Rank, left symbol and merged id of pairs that were neighbours when pushed.
    queue: BinaryHeap<Reverse<(u32, u32, u32)>>,
}

impl Bpe {
    pub fn encode(&self, vocab: &Vocab, word: &str, scratch: &mut Scratch, ids: &mut Vec<u32>) {
        let Scratch { spelled, symbols, queue } = scratch;
        let word = if self.byte_level {
            spelled.clear();
            spelled.extend(word.bytes().map(char_of));
            spelled
        } else {
            word
        };
        if let Some(id) = self.whole_words.then(|| vocab.plain_id(word)).flatten() {
            return ids.push(id);
        }
        symbols.clear();
        for (at, c) in word.char_indices() {
            let (index, end) = (symbols.len() as u32, at + c.len_utf8());
            let id = vocab.plain_id(&word[at..end]).unwrap_or(NONE);
            // Byte-level vocabularies may lack rare bytes, and their models were trained with those dropped.
            if id == NONE && self.unknown.is_none() && self.byte_ids.is_empty() {
                continue;
            }
            let next = index + 1;
            symbols.push(Symbol { id, start: at as u32, end: end as u32, previous: index.wrapping_sub(1), next });
        }

        let candidate = |symbols: &[Symbol], index: u32| {
            let left = symbols.get(index as usize).filter(|left| left.start < left.end)?;
            let (rank, merged) = self.merge(vocab, word, left, symbols.get(left.next as usize)?)?;
            Some(Reverse((rank, index, merged)))
        };
        queue.extend((0..symbols.len() as u32).filter_map(|index| candidate(symbols, index)));
        while let Some(best @ Reverse((_, index, merged))) = queue.pop() {
            if candidate(symbols, index) != Some(best) {
                continue;
            }
            let left = symbols[index as usize];
            let right = symbols[left.next as usize];
            symbols[index as usize] = Symbol { id: merged, end: right.end, next: right.next, ..left };
            symbols[left.next as usize].end = right.start;
            if let Some(after) = symbols.get_mut(right.next as usize) {
                after.previous = index;
            }
            queue.extend([left.previous, index].into_iter().filter_map(|index| candidate(symbols, index)));
        }

        let mut after_unknown = false;
        for symbol in symbols.iter().filter(|symbol| symbol.start < symbol.end) {
            let text = &word[symbol.start as usize..symbol.end as usize];
            let fallback = || text.bytes().map(|byte| self.byte_ids.get(usize::from(byte)).copied().flatten());
            let is_known = symbol.id != NONE || fallback().all(|id| id.is_some());
            if symbol.id != NONE {
                ids.push(symbol.id);
            } else if is_known {
                ids.extend(fallback().flatten());
            } else if !(after_unknown && self.fuse_unknown) {
                ids.extend(self.unknown);
            }
            after_unknown = !is_known;
        }
    }

    /// The rank and the result of joining two neighbours, if they join.
    fn merge(&self, vocab: &Vocab, word: &str, left: &Symbol, right: &Symbol) -> Option<(u32, u32)> {
        match &self.rule {
            Rule::Listed(merges) => {
                merges.pairs.get(&(left.id, right.id)).copied().filter(|&(_, id)| !vocab.kind(id).is_guarded())
            }
            Rule::Scored(scores) => {
                let id = vocab.id(&word[left.start as usize..right.end as usize])?;
                // The score's bits, ordered from the highest score to the lowest. Adding 0 turns -0 into +0.
                let bits = (scores[id as usize] + 0.0).to_bits();
                let rank = if bits >> 31 == 1 { bits } else { !bits ^ 1 << 31 };
                matches!(vocab.kind(id), Kind::Normal | Kind::Added).then_some((rank, id))
            }
        }
    }
}

/// How a byte-level vocabulary spells a byte: printable Latin-1 as itself, the other 68 in order from U+0100.
fn char_of(byte: u8) -> char {
    let code = match u32::from(byte) {
        low @ 0..=32 => 256 + low,
        middle @ 127..=160 => 162 + middle,
        173 => 323,
        printable => printable,
    };
    char::from_u32(code).unwrap_or_default()
}

pub(super) fn byte_of(c: char) -> Option<u8> {
    match u32::from(c) {
        printable @ (33..=126 | 161..=172 | 174..=255) => Some(printable as u8),
        low @ 256..=288 => Some((low - 256) as u8),
        middle @ 289..=322 => Some((middle - 162) as u8),
        323 => Some(173),
        _ => None,
    }
}
