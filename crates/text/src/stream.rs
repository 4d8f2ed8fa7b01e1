//! Decoding an answer token by token.

use std::sync::Arc;

use crate::Tokenizer;

/// Turns tokens into pieces of valid UTF-8, holding back half characters and what may become a stop string.
/// The work for a token does not grow with the answer.
pub struct TextStream {
    tokenizer: Arc<Tokenizer>,
    /// Whether a space that comes next is the one that the encoder puts before any text.
    at_start: bool,
    /// The first bytes of a character.
    partial: Vec<u8>,
    /// The longest end of the text that starts a stop string.
    held: String,
    stops: Vec<Stop>,
    stopped: bool,
}

impl TextStream {
    /// The answer continues `prompt_ids`, so a leading space is kept unless they hold no text. Empty stop strings
    /// are ignored.
    pub fn new(tokenizer: Arc<Tokenizer>, prompt_ids: &[u32], stops: &[String]) -> Self {
        let at_start = tokenizer.has_space_prefix() && prompt_ids.iter().all(|&id| tokenizer.is_control(id));
        let stops = stops.iter().filter(|stop| !stop.is_empty()).map(|stop| Stop::new(stop)).collect();
        Self { tokenizer, at_start, partial: Vec::new(), held: String::new(), stops, stopped: false }
    }

    /// What is safe to send now, maybe nothing. A control token has no text, but stops if it is a stop string.
    pub fn push(&mut self, id: u32) -> String {
        let bytes = self.tokenizer.bytes(id);
        if self.tokenizer.is_control(id) {
            if !self.stops.iter().any(|stop| stop.text == bytes) {
                return String::new();
            }
            let rest = self.finish();
            self.stopped = true;
            return rest;
        }
        let skip = usize::from(self.at_start && bytes.starts_with(b" "));
        self.at_start &= bytes.is_empty();
        self.partial.extend(&bytes[skip..]);
        let last = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_complete = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
        self.release(self.partial.len() - if may_complete { last.len() } else { 0 })
    }

    /// Whether a stop string came. Neither it nor anything after it is sent.
    pub fn stopped(&self) -> bool {
        self.stopped
    }

    /// Whatever was held. Half a character becomes U+FFFD.
    pub fn finish(&mut self) -> String {
        let text = self.release(self.partial.len());
        self.stops.iter_mut().for_each(|stop| stop.matched = 0);
        text + &std::mem::take(&mut self.held)
    }

    /// Runs the first `count` bytes of `partial` past the stop strings.
    fn release(&mut self, count: usize) -> String {
        let text = String::from_utf8_lossy(&self.partial[..count]).into_owned();
        self.partial.drain(..count);
        if self.stopped {
            return String::new();
        }
        let before = self.held.len();
        self.held.push_str(&text);
        for (at, byte) in text.bytes().enumerate() {
            if let Some(length) = self.stops.iter_mut().filter_map(|stop| stop.step(byte)).max() {
                self.stopped = true;
                self.held.truncate(before + at + 1 - length);
                return std::mem::take(&mut self.held);
            }
        }
        let keep = self.stops.iter().map(|stop| stop.matched).max().unwrap_or(0);
        self.held.drain(..self.held.len() - keep).collect()
    }
}

/// A Knuth-Morris-Pratt search for one stop string.
struct Stop {
    text: Vec<u8>,
    /// For each length of a prefix, the length of its longest proper prefix that is also its suffix.
    borders: Vec<usize>,
    /// How many of its bytes the answer ends with.
    matched: usize,
}

impl Stop {
    fn new(text: &str) -> Self {
        let mut stop = Self { text: text.into(), borders: vec![0, 0], matched: 0 };
        for byte in text.bytes().skip(1) {
            stop.step(byte);
            stop.borders.push(stop.matched);
        }
        Self { matched: 0, ..stop }
    }

    /// Its length, if this byte completes it.
    fn step(&mut self, byte: u8) -> Option<usize> {
        while self.matched > 0 && self.text[self.matched] != byte {
            self.matched = self.borders[self.matched];
        }
        self.matched += usize::from(self.text[self.matched] == byte);
        (self.matched == self.text.len()).then_some(self.matched)
    }
}
