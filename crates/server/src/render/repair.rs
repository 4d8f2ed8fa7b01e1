//! Mends two slips that models often make, and for which CommonMark would cut their text apart or drop some of it.

use super::{ends_in_escape, parse};
use pulldown_cmark::{CodeBlockKind, Event, Tag, TagEnd};
use std::{ops::Range, time::Instant};

/// A line of code that is indented less than its list item ends the item, and the code with it. This indents such
/// lines, up to the closing fence.
pub fn indent_code_in_lists(mut text: String, deadline: Instant) -> String {
    // A repair changes how all that follows it is parsed, so each needs a parse of its own.
    let mut mended_until = 0;
    while let Some((range, mended)) = first_broken_code(&text, mended_until, deadline) {
        mended_until = range.start;
        text.replace_range(range, &mended);
    }
    text
}

/// The range of the first such code that opens at `from` or later, and what should stand there.
fn first_broken_code(text: &str, from: usize, deadline: Instant) -> Option<(Range<usize>, String)> {
    let mut list_depth = 0;
    for (event, range) in parse(text) {
        match event {
            Event::Start(Tag::Item) => list_depth += 1,
            Event::End(TagEnd::Item) => list_depth -= 1,
            Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(_))) if list_depth > 0 && range.start >= from => {
                if Instant::now() > deadline {
                    return None;
                }
                if let Some(repair) = mend_code(text, range) {
                    return Some(repair);
                }
            }
            _ => {}
        }
    }
    None
}

/// `parsed` is what the parser took for the block, from its opening fence on.
fn mend_code(text: &str, parsed: Range<usize>) -> Option<(Range<usize>, String)> {
    let line_start = text[..parsed.start].rfind('\n').map_or(0, |offset| offset + 1);
    let (opening, rest) = text[line_start..].split_once('\n')?;
    let indent = opening.find(['`', '~'])?;
    let fence_char = opening[indent..].chars().next()?;
    let fence = &opening[indent..opening.len() - opening[indent..].trim_start_matches(fence_char).len()];
    let lines: Vec<&str> = rest.split_inclusive('\n').take_while(|line| !line.contains(fence)).collect();
    let code_start = text.len() - rest.len();
    let code_end = code_start + lines.iter().map(|line| line.len()).sum::<usize>();
    let closing = text[code_end..].lines().next()?;
    let is_closing = closing.trim().chars().all(|character| character == fence_char);
    let was_cut_short = parsed.end <= code_end + indent_of(closing);
    if !is_closing || !was_cut_short || opening[..indent].contains(['>', '\t']) {
        return None;
    }

    // If the first line lacks indentation, all lines lack as much. Otherwise only some do, as in a long string.
    let first_line = lines.iter().find(|line| !line.trim().is_empty());
    let lacking = first_line.map_or(0, |line| indent.saturating_sub(indent_of(line)));
    let mut mended = String::new();
    for line in lines {
        let added = if indent_of(line) + lacking < indent { indent } else { lacking };
        mended += &" ".repeat(added);
        mended += line;
    }
    Some((code_start..code_end + closing.len(), mended + &" ".repeat(indent) + fence))
}

fn indent_of(line: &str) -> usize {
    line.len() - line.trim_start_matches(' ').len()
}

/// A table drops the cells that its header has no column for, and any `|` begins a cell, even in code. In a row with
/// too many cells, this escapes the pipes in code, and then the last ones.
pub fn escape_surplus_pipes(text: &str) -> String {
    let mut mended = String::new();
    let mut copied = 0;
    let mut columns = 0;
    for (event, range) in parse(text) {
        match event {
            Event::Start(Tag::Table(alignments)) => columns = alignments.len(),
            Event::Start(Tag::TableRow) => {
                for offset in surplus_pipes(&text[range.clone()], columns) {
                    mended += &text[copied..range.start + offset];
                    mended.push('\\');
                    copied = range.start + offset;
                }
            }
            _ => {}
        }
    }
    mended + &text[copied..]
}

/// Their offsets in the row, in order.
fn surplus_pipes(row: &str, columns: usize) -> Vec<usize> {
    // The pipes at the two ends of a row divide nothing.
    let inner = row.len() - row.trim_start().len() + 1..row.trim_end().len().saturating_sub(1);
    let mut in_code = Vec::new();
    let mut outside_code = Vec::new();
    let mut is_in_code = false;
    for (offset, sign) in row.match_indices(['`', '|']) {
        match sign {
            "`" => is_in_code = !is_in_code,
            _ if !inner.contains(&offset) || ends_in_escape(&row[..offset]) => {}
            _ if is_in_code => in_code.push(offset),
            _ => outside_code.push(offset),
        }
    }
    let dividers = columns.saturating_sub(1);
    if in_code.len() + outside_code.len() <= dividers {
        return Vec::new();
    }
    let mut surplus = in_code;
    surplus.extend(outside_code.iter().skip(dividers));
    surplus.sort_unstable();
    surplus
}
