//! Parsing calls that are a head with the tool's name, and then arguments.

use fancy_regex::Regex;

use super::{
    CallContext, FormatParser, MAX_HEAD_BYTES, Piece, Progress, json::JsonArguments, literals::LiteralArguments,
    tags::TaggedArguments,
};
use crate::{
    answer::search::Search,
    syntax::{Arguments, NamedCalls, Pattern, SPACE},
    tools::NAME_PATTERN,
};

enum NamedCallState {
    /// Before a call, or after one. The search is for the next head with the first character of its arguments, or for
    /// the end of the calls.
    Head(Search),
    Arguments(Box<dyn FormatParser>),
}

/// Parses the calls after one opener.
pub(super) struct NamedCallParser {
    format: &'static NamedCalls,
    context: CallContext,
    state: NamedCallState,
    has_calls: bool,
}

impl NamedCallParser {
    pub fn new(format: &'static NamedCalls, context: CallContext) -> Self {
        let search = Search::anchored(&head_regex(format, format.start, NAME_PATTERN));
        Self { format, context, state: NamedCallState::Head(search), has_calls: false }
    }

    /// What may stand before the next head. `None` if no call can follow.
    fn lead_in(&self) -> Option<Pattern> {
        if self.has_calls { self.format.separator } else { Some(self.format.start) }
    }

    /// The tool's name, if `text` is a head. If it is not, it is the end of the calls.
    fn name_in<'a>(&self, text: &'a str) -> Option<&'a str> {
        let head = head_regex(self.format, self.lead_in()?, &format!("(?<name>{NAME_PATTERN})"));
        let regex = Regex::new(&format!("^{head}$")).expect("lowbeam's own patterns are valid");
        Some(regex.captures(text).ok()??.name("name")?.as_str())
    }

    /// `text` is the match of the search, and `c` its last character.
    fn begin_call(&mut self, text: String, c: char, pieces: &mut Vec<Piece>) -> Progress {
        let Some(name) = self.name_in(&text) else { return Progress::ENDED };
        let Some(tool) = self.context.find_tool(name) else { return self.give_up(text) };
        pieces.push(Piece::Call(tool.name.clone()));
        self.has_calls = true;
        self.state = NamedCallState::Arguments(match &self.format.arguments {
            Arguments::Json => Box::new(JsonArguments::default()),
            Arguments::Literals(literals) => Box::new(LiteralArguments::new(literals)),
            Arguments::Tags(tags) => Box::new(TaggedArguments::new(tags, tool, self.context.is_enforced(tool))),
        });
        self.push(c, pieces)
    }

    fn end_call(&mut self) -> Progress {
        if self.format.end.is_empty() {
            return Progress::ENDED;
        }
        let mut alternatives = vec![self.format.end.regex()];
        alternatives.extend(self.lead_in().map(|separator| head_regex(self.format, separator, NAME_PATTERN)));
        self.state = NamedCallState::Head(Search::anchored(&alternatives.join("|")));
        Progress::Incomplete
    }

    /// Ends at `text`, which is neither a call nor the end of the calls.
    fn give_up(&self, text: String) -> Progress {
        if self.has_calls { Progress::Complete { leftover: text } } else { Progress::Invalid }
    }
}

impl FormatParser for NamedCallParser {
    fn push(&mut self, c: char, pieces: &mut Vec<Piece>) -> Progress {
        match &mut self.state {
            NamedCallState::Head(search) => {
                let mut found = search.push(c);
                if search.pending().len() > MAX_HEAD_BYTES {
                    found.released = search.finish();
                }
                match found.matched {
                    Some(text) => self.begin_call(text, c, pieces),
                    None if found.released.is_empty() => Progress::Incomplete,
                    None => self.give_up(found.released),
                }
            }
            NamedCallState::Arguments(arguments) => match arguments.push(c, pieces) {
                Progress::Complete { .. } => self.end_call(),
                other => other,
            },
        }
    }

    fn closing_pieces(&self) -> Option<Vec<Piece>> {
        match &self.state {
            NamedCallState::Head(search) if self.has_calls && search.pending().trim().is_empty() => Some(Vec::new()),
            _ => None,
        }
    }
}

/// Matches `lead_in`, a head, and the first character of the arguments. `name` matches the name within the head.
fn head_regex(format: &NamedCalls, lead_in: Pattern, name: &str) -> String {
    let first_character = match &format.arguments {
        Arguments::Literals(literals) if literals.are_keyword_arguments => r"\(",
        Arguments::Json | Arguments::Literals(_) => r"\{",
        Arguments::Tags(_) => "<",
    };
    format!("{}{}{SPACE}{first_character}", lead_in.regex_with_name(NAME_PATTERN), format.head.regex_with_name(name))
}
