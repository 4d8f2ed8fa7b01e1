//! The indexer of sparse attention.

use super::attention::locate;
use super::math::{dot, normalize, rotate};
use crate::{Indexer, Span, Step};
use std::collections::HashMap;

/// Each token's key as it was projected, by its page and its offset within that.
#[derive(Default)]
pub struct IndexKeys {
    keys: HashMap<(u32, usize), Vec<f32>>,
}

impl IndexKeys {
    /// Stores the keys of a step's tokens, and returns the blocks that each of them selects.
    pub fn select_blocks(&mut self, indexer: &Indexer, step: &Step, q: &[f32], k: &[f32]) -> Vec<f32> {
        let head_dim = indexer.head_dim();
        let sparsity = indexer.sparsity;
        let mut selections = vec![0.0; step.tokens.len() * sparsity.kept_blocks];
        for span in &step.spans {
            for row in span.rows.clone() {
                let place = locate(step.block_table(span, false), span.position_of(row));
                self.keys.insert(place, k[row * head_dim..][..head_dim].to_vec());
            }
            let blocks = 0..sparsity.whole_blocks(span.end() - 1);
            let block_keys: Vec<Vec<f32>> = blocks.map(|block| self.block_key(indexer, step, span, block)).collect();

            for row in span.rows.clone().filter(|&row| span.position_of(row) >= sparsity.first_sparse_position()) {
                let position = span.position_of(row);
                let mut scores = vec![0.0; sparsity.whole_blocks(position)];
                for head in 0..indexer.heads {
                    let projected = &q[(row * indexer.heads + head) * head_dim..][..head_dim];
                    let mut query = normalize(&indexer.query_norm, projected);
                    rotate(&indexer.rope, span.rope_position_of(row), &mut query);
                    for (score, key) in scores.iter_mut().zip(&block_keys) {
                        *score += dot(&query, key).max(0.0);
                    }
                }
                let selection = &mut selections[row * sparsity.kept_blocks..][..sparsity.kept_blocks];
                Indexer::select(&scores, &mut vec![0; scores.len()], selection);
            }
        }
        selections
    }

    fn block_key(&self, indexer: &Indexer, step: &Step, span: &Span, block: usize) -> Vec<f32> {
        let block_len = indexer.sparsity.block_len;
        let first_position = block * block_len;
        let mut mean = vec![0.0; indexer.head_dim()];
        for position in first_position..first_position + block_len {
            let key = self.keys.get(&locate(step.block_table(span, false), position));
            for (mean, key) in mean.iter_mut().zip(key.into_iter().flatten()) {
                *mean += key / block_len as f32;
            }
        }
        let mut key = normalize(&indexer.key_norm, &mean);
        rotate(&indexer.rope, span.images.rope_position(first_position), &mut key);
        key
    }
}
