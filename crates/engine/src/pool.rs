//! Reference-counted numbers: pages, or state slots.

use crate::{Error, Result};

/// Hands out freed numbers before new ones, since a host back end takes memory for each number that it meets.
pub(crate) struct Pool {
    what: &'static str,
    limit: usize,
    counts: Vec<u32>,
    free: Vec<u32>,
}

impl Pool {
    pub fn new(what: &'static str, limit: usize) -> Self {
        Self { what, limit, counts: Vec::new(), free: Vec::new() }
    }

    pub fn take(&mut self) -> Result<u32> {
        let number = match self.free.pop() {
            Some(number) => number,
            None if self.counts.len() < self.limit => {
                self.counts.push(0);
                self.counts.len() as u32 - 1
            }
            None => return Err(Error::CacheFull(self.what)),
        };
        self.retain(number);
        Ok(number)
    }

    pub fn retain(&mut self, number: u32) {
        self.counts[number as usize] += 1;
    }

    pub fn release(&mut self, number: u32) {
        self.counts[number as usize] -= 1;
        if self.counts[number as usize] == 0 {
            self.free.push(number);
        }
    }

    pub fn used(&self) -> usize {
        self.counts.len() - self.free.len()
    }
}
