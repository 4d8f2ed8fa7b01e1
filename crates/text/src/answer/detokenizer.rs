//! Incremental detokenisation: from the bytes of one token at a time to valid UTF-8.

/// Holds back the first bytes of a character until the tokens that complete it have come.
pub(super) struct Detokenizer {
    /// Whether a space that comes next is dropped. It is cleared by the first byte.
    strips_space: bool,
    /// The bytes that have not been given out: at most an incomplete character.
    pending: Vec<u8>,
}

impl Detokenizer {
    /// `strips_space` drops a leading space, which SentencePiece puts before any text.
    pub fn new(strips_space: bool) -> Self {
        Self { strips_space, pending: Vec::new() }
    }

    /// The text that a token's bytes complete. Bytes that can be part of no character become U+FFFD.
    pub fn push(&mut self, mut bytes: &[u8]) -> String {
        if self.strips_space && !bytes.is_empty() {
            self.strips_space = false;
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.pending.extend(bytes);
        self.take_text(self.pending.len() - incomplete_suffix_len(&self.pending))
    }

    /// Ends the text. An incomplete character becomes U+FFFD.
    pub fn finish(&mut self) -> String {
        self.take_text(self.pending.len())
    }

    fn take_text(&mut self, byte_count: usize) -> String {
        String::from_utf8_lossy(self.pending.drain(..byte_count).as_slice()).into_owned()
    }
}

/// How many bytes at the end are the start of a character that more bytes could complete.
fn incomplete_suffix_len(bytes: &[u8]) -> usize {
    let Some(last_chunk) = bytes.utf8_chunks().last() else { return 0 };
    let suffix = last_chunk.invalid();
    // An error has no length if the input only ended too early.
    let may_complete = str::from_utf8(suffix).is_err_and(|error| error.error_len().is_none());
    if may_complete { suffix.len() } else { 0 }
}
