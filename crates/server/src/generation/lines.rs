//! The limits by which editors keep a suggestion short: it ends when it leaves its block, or when it has taken too long.

use std::time::Duration;

/// These apply to one answer's text, from its first line break on. The default is no limit.
#[derive(Clone, Copy, Default)]
pub struct LineLimits {
    /// A line with fewer spaces and tabs at its start ends the answer.
    min_indent: usize,
    /// Once decoding has taken longer, a line break ends the answer.
    max_time: Option<Duration>,
    /// The indentation of a new line so far. It is `None` in the first line, and once a line has anything else.
    indent: Option<usize>,
}

impl LineLimits {
    pub fn new(min_indent: usize, max_time: Option<Duration>) -> Self {
        Self { min_indent, max_time, indent: None }
    }

    /// Takes more of the answer, which has been decoding for `elapsed`. If the answer ends within the text, this
    /// returns the byte offset of that end.
    pub(super) fn find_end(&mut self, text: &str, elapsed: Duration) -> Option<usize> {
        for (offset, byte) in text.bytes().enumerate() {
            match self.indent {
                Some(indent) if matches!(byte, b' ' | b'\t') => self.indent = Some(indent + 1),
                Some(indent) if indent < self.min_indent => return Some(offset),
                _ => self.indent = None,
            }
            if byte == b'\n' {
                if self.max_time.is_some_and(|max_time| elapsed > max_time) {
                    return Some(offset + 1);
                }
                self.indent = Some(0);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_ends_where_a_line_is_indented_less_however_it_is_split() {
        let text = "é {\n\t b\n   c\n }\n";
        let end = text.find('}').unwrap();
        for (split, _) in text[..end].char_indices() {
            let mut limits = LineLimits::new(2, None);
            assert_eq!(limits.find_end(&text[..split], Duration::MAX), None);
            assert_eq!(limits.find_end(&text[split..], Duration::MAX), Some(end - split));
        }
        assert_eq!(LineLimits::default().find_end(text, Duration::MAX), None);
    }

    #[test]
    fn a_late_answer_finishes_its_line() {
        let seconds = Duration::from_secs;
        let mut limits = LineLimits::new(0, Some(seconds(2)));
        assert_eq!(limits.find_end("a\nb", seconds(1)), None);
        assert_eq!(limits.find_end("c", seconds(3)), None);
        assert_eq!(limits.find_end("d\ne", seconds(4)), Some(2));
    }
}
