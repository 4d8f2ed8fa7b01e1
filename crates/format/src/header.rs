//! Where a file's header lies, so that a model can be checked before its weights are downloaded.

use crate::{Format, cmf, gguf, reader::Reader, sniff};
use std::ops::Range;

/// Takes the start of a file, and returns the other ranges of bytes that [`Checkpoint::open_headers`] reads. They may
/// overlap the start, or lie past the file's end. It returns `None` if it needs a longer start to tell. A damaged
/// header needs nothing more, since opening it will say what is wrong.
///
/// [`Checkpoint::open_headers`]: crate::Checkpoint::open_headers
pub fn locate_header(start: &[u8]) -> Option<Vec<Range<u64>>> {
    match sniff::format(start) {
        Ok(Format::Gguf) => gguf::has_whole_header(start).then(Vec::new),
        Ok(Format::Cmf) => cmf::header_ranges(start),
        Ok(Format::HuggingFace) => {
            let json_len = Reader::new(start).u64().ok()?;
            let header = 0..size_of::<u64>() as u64 + json_len;
            Some(vec![header])
        }
        Err(_) => Some(Vec::new()),
    }
}
