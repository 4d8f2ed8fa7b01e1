//! SentencePiece's Unigram model, which cuts a word into the tokens whose log probabilities have the greatest sum.

use lowbeam_error::ensure;

use super::{
    METASPACE,
    charsmap::CharsMap,
    pre_tokenizer::{Pattern, PrependScheme, SplitBehavior, Stage},
    vocab::Vocab,
};
use crate::Result;

/// An unknown character scores so much less than the rarest token.
const UNKNOWN_PENALTY: f64 = 10.0;
/// Each character costs a look-up for each length of token, so this bounds the time. Real tokens have up to 48 bytes.
const MAX_PIECE_BYTES: usize = 256;

pub(super) struct Unigram {
    /// Each token's log probability, by its id.
    scores: Vec<f64>,
    unk_id: u32,
    unk_score: f64,
    longest_token_bytes: usize,
}

/// The best way to spell a word up to some byte: its score, and its last token with the byte at which that starts.
#[derive(Clone, Copy)]
struct Path {
    score: f64,
    id: u32,
    start: usize,
}

impl Unigram {
    pub fn new(vocab: &Vocab, scores: Vec<f64>, unk_id: Option<u32>) -> Result<Self> {
        let unk_id = unk_id.unwrap_or(u32::MAX);
        ensure!((unk_id as usize) < scores.len(), "the Unigram tokenizer has no unknown token; download it again");
        let longest_token_bytes = (0..scores.len() as u32).map(|id| vocab.text(id).len()).max().unwrap_or(0);
        ensure!(longest_token_bytes <= MAX_PIECE_BYTES, "a Unigram token is over {MAX_PIECE_BYTES} bytes long");
        let unk_score = scores.iter().copied().fold(f64::INFINITY, f64::min) - UNKNOWN_PENALTY;
        Ok(Self { scores, unk_id, unk_score, longest_token_bytes })
    }

    /// Appends the word's tokens to `ids`, by Viterbi's algorithm. A run of unknown characters is one token.
    pub fn encode(&self, vocab: &Vocab, word: &str, ids: &mut Vec<u32>) {
        let mut best: Vec<Option<Path>> = vec![None; word.len() + 1];
        for (start, _) in word.char_indices() {
            let score_so_far = best[start].map_or(0.0, |path| path.score);
            for (offset, character) in word[start..].char_indices() {
                let end = start + offset + character.len_utf8();
                let token = vocab.plain_id(&word[start..end]).and_then(|id| Some((id, *self.scores.get(id as usize)?)));
                let unknown = (offset == 0).then_some((self.unk_id, self.unk_score));
                if let Some((id, score)) = token.or(unknown)
                    && best[end].is_none_or(|path| score_so_far + score > path.score)
                {
                    best[end] = Some(Path { score: score_so_far + score, id, start });
                }
                if end - start >= self.longest_token_bytes {
                    break;
                }
            }
        }

        let first_id = ids.len();
        let mut end = word.len();
        while let Some(Path { id, start, .. }) = best[end] {
            let continues_unknown = id == self.unk_id && ids[first_id..].last() == Some(&id);
            if !continues_unknown {
                ids.push(id);
            }
            end = start;
        }
        ids[first_id..].reverse();
    }
}

/// What XLM-R's tokenizer does to a text: each word between white space gets a metaspace before it.
pub(super) fn xlm_roberta_stages(charsmap: Option<CharsMap>) -> Result<Vec<Stage>> {
    let mut stages = Vec::from_iter(charsmap.map(Stage::CharsMap));
    stages.push(Stage::split_at_white_space()?);
    stages.push(Stage::AddPrefixSpace { space: METASPACE, scheme: PrependScheme::Always });
    stages.push(Stage::Split(Pattern::Literal(METASPACE.into()), SplitBehavior::MergedWithNext));
    Ok(stages)
}
