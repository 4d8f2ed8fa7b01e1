//! A queue of sequences in their order of arrival.

use crate::sequence::{Sequence, SequenceId};
use std::ops::{Index, IndexMut};

/// Sequences, oldest first. Ids ascend with arrival, so a sequence is found by binary search. Indexing by the id of a
/// sequence that is not in the queue panics.
#[derive(Default)]
pub(crate) struct Queue {
    sequences: Vec<Sequence>,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.sequences.len()
    }

    pub fn iter(&self) -> std::slice::Iter<'_, Sequence> {
        self.sequences.iter()
    }

    pub fn iter_mut(&mut self) -> std::slice::IterMut<'_, Sequence> {
        self.sequences.iter_mut()
    }

    pub fn as_mut_slice(&mut self) -> &mut [Sequence] {
        &mut self.sequences
    }

    /// A sequence's index in [`as_mut_slice`](Self::as_mut_slice). It holds until a sequence enters or leaves.
    pub fn index_of(&self, id: SequenceId) -> Option<usize> {
        self.sequences.binary_search_by_key(&id, |sequence| sequence.id).ok()
    }

    pub fn get_mut(&mut self, id: SequenceId) -> Option<&mut Sequence> {
        let index = self.index_of(id)?;
        Some(&mut self.sequences[index])
    }

    pub fn insert(&mut self, sequence: Sequence) {
        let index = self.count_older_than(sequence.id);
        self.sequences.insert(index, sequence);
    }

    pub fn remove(&mut self, id: SequenceId) -> Option<Sequence> {
        let index = self.index_of(id)?;
        Some(self.sequences.remove(index))
    }

    pub fn youngest(&self) -> Option<&Sequence> {
        self.sequences.last()
    }

    /// The youngest of the sequences that arrived before `id`, which need not be in the queue.
    pub fn next_older(&self, id: SequenceId) -> Option<&Sequence> {
        self.sequences[..self.count_older_than(id)].last()
    }

    /// The sequence with the weakest claim to a sequence slot and to memory.
    pub fn last_in_rank(&self) -> Option<&Sequence> {
        self.iter().max_by_key(|sequence| sequence.rank())
    }

    fn count_older_than(&self, id: SequenceId) -> usize {
        self.sequences.partition_point(|sequence| sequence.id < id)
    }
}

impl Index<SequenceId> for Queue {
    type Output = Sequence;

    fn index(&self, id: SequenceId) -> &Sequence {
        &self.sequences[self.index_of(id).expect("the sequence is in this queue")]
    }
}

impl IndexMut<SequenceId> for Queue {
    fn index_mut(&mut self, id: SequenceId) -> &mut Sequence {
        self.get_mut(id).expect("the sequence is in this queue")
    }
}
