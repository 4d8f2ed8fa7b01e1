//! Marks the keywords, strings and comments of code with classes, which the page's style sheet colours.

use super::escape;
use std::{sync::LazyLock, time::Instant};
use two_face::re_exports::syntect::{
    easy::ScopeRegionIterator,
    parsing::{ParseState, Scope, ScopeStack, SyntaxSet},
};

/// The grammars' regular expressions backtrack, and the deadline is checked only between lines.
const MAX_LINE_BYTES: usize = 1000;

/// The class for each of TextMate's scopes. The first that matches counts.
const CLASSES: [(&str, &str); 17] = [
    ("comment", "comment"),
    ("string", "string"),
    ("constant", "constant"),
    ("support.constant", "constant"),
    ("variable.language", "constant"),
    ("keyword.operator", "operator"),
    ("keyword", "keyword"),
    ("storage", "keyword"),
    ("entity.name.tag", "keyword"),
    ("entity.name.function", "function"),
    ("variable.function", "function"),
    ("support.function", "function"),
    ("entity", "type"),
    ("support", "type"),
    ("markup.inserted", "string"),
    ("markup.deleted", "deleted"),
    ("markup.heading", "keyword"),
];

/// Names that models give to languages, for which the grammars have others.
const ALIASES: [(&str, &str); 7] = [
    ("shell", "bash"),
    ("console", "bash"),
    ("csharp", "cs"),
    ("golang", "go"),
    ("jsx", "tsx"),
    ("python3", "py"),
    ("cuda", "cpp"),
];

/// Each grammar is unpacked and compiled when it is first used.
static GRAMMARS: LazyLock<SyntaxSet> = LazyLock::new(two_face::syntax::extra_newlines);
static SCOPE_CLASSES: LazyLock<[(Scope, &str); CLASSES.len()]> =
    LazyLock::new(|| CLASSES.map(|(scope, class)| (Scope::new(scope).expect("the scopes are valid"), class)));

/// Code in an unknown language stays plain, and so does all from the first line that is past a limit.
pub fn to_html(code: &str, language: &str, deadline: Instant) -> String {
    let mut html = match language {
        "" => "<pre><code>".to_owned(),
        _ => format!("<pre><code class=\"language-{}\">", escape(language)),
    };
    let mut highlighter = Highlighter::new(language);
    for line in code.split_inclusive('\n') {
        let is_within_limits = line.len() <= MAX_LINE_BYTES && Instant::now() < deadline;
        match highlighter.as_mut().filter(|_| is_within_limits).and_then(|highlighter| highlighter.mark(line)) {
            Some(marked) => html += &marked,
            None => {
                highlighter = None;
                html += &escape(line);
            }
        }
    }
    html + "</code></pre>\n"
}

/// The state that one line of code leaves for the next.
struct Highlighter {
    parser: ParseState,
    scopes: ScopeStack,
}

impl Highlighter {
    fn new(language: &str) -> Option<Self> {
        if language.is_empty() {
            return None;
        }
        let alias = ALIASES.iter().find(|(alias, _)| alias.eq_ignore_ascii_case(language));
        let grammar = GRAMMARS.find_syntax_by_token(alias.map_or(language, |(_, name)| name))?;
        Some(Self { parser: ParseState::new(grammar), scopes: ScopeStack::new() })
    }

    /// The HTML of the next line, or `None` if the grammar fails on it.
    fn mark(&mut self, line: &str) -> Option<String> {
        let changes = self.parser.parse_line(line, &GRAMMARS).ok()?;
        let mut regions = Vec::new();
        for (text, change) in ScopeRegionIterator::new(&changes, line) {
            self.scopes.apply(change).ok()?;
            if !text.is_empty() {
                regions.push((self.class(), text));
            }
        }
        let mut html = String::new();
        for run in regions.chunk_by(|left, right| left.0 == right.0) {
            let text: String = run.iter().map(|(_, text)| escape(text)).collect();
            match run[0].0 {
                Some(class) => html += &format!("<span class=\"{class}\">{text}</span>"),
                None => html += &text,
            }
        }
        Some(html)
    }

    /// The class of the innermost scope that has one.
    fn class(&self) -> Option<&'static str> {
        let class_of = |scope: &Scope| SCOPE_CLASSES.iter().find(|(prefix, _)| prefix.is_prefix_of(*scope));
        self.scopes.as_slice().iter().rev().find_map(class_of).map(|&(_, class)| class)
    }
}
