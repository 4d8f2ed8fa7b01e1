//! Finding stop strings in streamed text, so that no part of one is ever sent.

use std::mem;

/// Holds back text that may become a stop string. The work for a piece of text does not grow with the answer.
pub(super) struct StopStrings {
    searches: Vec<StopSearch>,
    /// The text that has not been sent: the longest suffix of the answer that is a prefix of a stop string.
    pending: String,
    has_stopped: bool,
}

impl StopStrings {
    /// Empty stop strings are ignored.
    pub fn new(stops: &[String]) -> Self {
        let searches = stops.iter().filter(|stop| !stop.is_empty()).map(|stop| StopSearch::new(stop)).collect();
        Self { searches, pending: String::new(), has_stopped: false }
    }

    /// Whether these bytes are exactly one of the stop strings.
    pub fn contains(&self, bytes: &[u8]) -> bool {
        self.searches.iter().any(|search| search.stop == bytes)
    }

    pub fn has_stopped(&self) -> bool {
        self.has_stopped
    }

    /// Stops as if a stop string had come.
    pub fn stop(&mut self) {
        self.has_stopped = true;
    }

    /// Takes more text, and returns what is now safe to send, which may be nothing.
    pub fn push(&mut self, text: &str) -> String {
        if self.has_stopped {
            return String::new();
        }
        let text_start = self.pending.len();
        self.pending.push_str(text);
        for (offset, byte) in text.bytes().enumerate() {
            // Of the stop strings that end at this byte, the longest is cut off.
            if let Some(stop_len) = self.searches.iter_mut().filter_map(|search| search.advance(byte)).max() {
                let stop_end = text_start + offset + 1;
                self.has_stopped = true;
                self.pending.truncate(stop_end - stop_len);
                return mem::take(&mut self.pending);
            }
        }
        let undecided_len = self.searches.iter().map(|search| search.matched_len).max().unwrap_or(0);
        self.pending.drain(..self.pending.len() - undecided_len).collect()
    }

    /// Returns the text that was held back, and starts the search afresh.
    pub fn finish(&mut self) -> String {
        for search in &mut self.searches {
            search.matched_len = 0;
        }
        mem::take(&mut self.pending)
    }
}

/// A Knuth-Morris-Pratt search for one stop string.
struct StopSearch {
    stop: Vec<u8>,
    /// The failure function: `fallback[n]` is the length of the longest proper prefix of `stop[..n]` that is also its
    /// suffix.
    fallback: Vec<usize>,
    /// The answer ends with `stop[..matched_len]`.
    matched_len: usize,
}

impl StopSearch {
    fn new(stop: &str) -> Self {
        // The failure function comes from searching the stop string for itself, from its second byte.
        let mut search = Self { stop: stop.into(), fallback: vec![0, 0], matched_len: 0 };
        for byte in stop.bytes().skip(1) {
            search.advance(byte);
            search.fallback.push(search.matched_len);
        }
        search.matched_len = 0;
        search
    }

    /// Takes the next byte. Returns the stop string's length if that completes it.
    fn advance(&mut self, byte: u8) -> Option<usize> {
        while self.matched_len > 0 && self.stop[self.matched_len] != byte {
            self.matched_len = self.fallback[self.matched_len];
        }
        if self.stop[self.matched_len] == byte {
            self.matched_len += 1;
        }
        (self.matched_len == self.stop.len()).then_some(self.matched_len)
    }
}
