//! Decoding an answer token by token.

use crate::Tokenizer;

/// Turns tokens' bytes into valid UTF-8, holding back half characters.
pub(crate) struct Decoder {
    /// Whether a space that comes next is the one that the encoder puts before any text.
    at_start: bool,
    /// The first bytes of a character.
    partial: Vec<u8>,
}

impl Decoder {
    /// With `strip`, a leading space is taken off if it is the encoder's.
    pub fn new(tokenizer: &Tokenizer, strip: bool) -> Self {
        Self { at_start: strip && tokenizer.has_space_prefix(), partial: Vec::new() }
    }

    pub fn push(&mut self, bytes: &[u8]) -> String {
        let skip = usize::from(self.at_start && bytes.starts_with(b" "));
        self.at_start &= bytes.is_empty();
        self.partial.extend(&bytes[skip..]);
        let last = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_complete = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
        self.release(self.partial.len() - if may_complete { last.len() } else { 0 })
    }

    /// Half a character becomes U+FFFD.
    pub fn finish(&mut self) -> String {
        self.release(self.partial.len())
    }

    fn release(&mut self, count: usize) -> String {
        String::from_utf8_lossy(self.partial.drain(..count).as_slice()).into_owned()
    }
}

/// Holds back text that may become a stop string. The work for a piece does not grow with the answer.
pub(crate) struct Stops {
    stops: Vec<Stop>,
    /// The longest end of the text that starts a stop string.
    held: String,
    pub stopped: bool,
}

impl Stops {
    /// Empty stop strings are ignored.
    pub fn new(stops: &[String]) -> Self {
        let stops = stops.iter().filter(|stop| !stop.is_empty()).map(|stop| Stop::new(stop)).collect();
        Self { stops, held: String::new(), stopped: false }
    }

    pub fn contains(&self, bytes: &[u8]) -> bool {
        self.stops.iter().any(|stop| stop.text == bytes)
    }

    /// What is safe to send now, maybe nothing.
    pub fn push(&mut self, text: &str) -> String {
        if self.stopped {
            return String::new();
        }
        let before = self.held.len();
        self.held.push_str(text);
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

    /// Whatever was held.
    pub fn finish(&mut self) -> String {
        self.stops.iter_mut().for_each(|stop| stop.matched = 0);
        std::mem::take(&mut self.held)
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
