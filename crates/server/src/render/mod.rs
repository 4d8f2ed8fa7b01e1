//! Turns a model's Markdown into HTML for the chat page.
//!
//! pulldown-cmark parses CommonMark, with tables, task lists and strikethrough. Before that, the text is prepared:
//!
//! - `repair` mends the slips by which a model would lose part of a code block or of a table.
//! - `formulas` takes the LaTeX out, so that none of it is read as Markdown.
//!
//! The parser's events then pass through these modules:
//!
//! - `literal` puts back the signs and backslashes that were not meant as Markdown.
//! - `inert` turns HTML, images and unsafe links into text or plain links.
//! - `mathml` and `highlight` write the HTML of formulas and of code.
//!
//! `docs/chat.md` states the limits, and where the result differs from CommonMark's.

mod formulas;
mod highlight;
mod inert;
mod literal;
mod mathml;
mod repair;

use crate::error::{Error, Result};
use formulas::{Formulas, Piece};
use linkify::{LinkFinder, LinkKind};
use pulldown_cmark::{CodeBlockKind, Event, LinkType, OffsetIter, Options, Parser, Tag, TagEnd, TextMergeStream};
use std::time::{Duration, Instant};

const MAX_TEXT_BYTES: usize = 1 << 20;
/// The depth of quotes, lists, emphasis and links within each other.
const MAX_NESTING: usize = 64;
/// Parsing takes a time that is linear in the text. Code and formulas that are not done within this time stay plain.
const MAX_TIME: Duration = Duration::from_secs(5);

/// The HTML has no element, attribute or address of the text's choosing, but for the targets of web and mail links.
pub fn to_html(markdown: &str) -> Result<String> {
    if markdown.len() > MAX_TEXT_BYTES {
        return Err(Error::new(413, format!("the text is over the limit of {} MiB", MAX_TEXT_BYTES >> 20)));
    }
    let deadline = Instant::now() + MAX_TIME;
    let text = markdown.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    check_nesting(&text)?;
    let text = repair::indent_code_in_lists(text, deadline);
    let (text, mut formulas) = Formulas::take_out(&text, deadline);
    let text = repair::escape_surplus_pipes(&text);

    let mut parser = parse(&text);
    let mut events = literal::restore(&mut parser, &text);
    events.extend(inert::unused_definitions(&events, parser.reference_definitions(), &text));
    let events = inert::disarm(events);
    let events = enrich(TextMergeStream::new(events.into_iter()), &mut formulas, deadline);
    let mut html = String::new();
    pulldown_cmark::html::push_html(&mut html, events.into_iter());
    Ok(html)
}

/// The events of a text, each with its range of bytes.
fn parse(text: &str) -> OffsetIter<'_> {
    let options = Options::ENABLE_TABLES | Options::ENABLE_TASKLISTS | Options::ENABLE_STRIKETHROUGH;
    Parser::new_ext(text, options).into_offset_iter()
}

fn check_nesting(text: &str) -> Result<()> {
    let mut depth = 0;
    for (event, _) in parse(text) {
        match event {
            Event::Start(_) => depth += 1,
            Event::End(_) => depth -= 1,
            _ => {}
        }
        if depth > MAX_NESTING {
            return Err(Error::new(400, format!("the text is nested more than {MAX_NESTING} levels deep")));
        }
    }
    Ok(())
}

/// Highlights code, typesets formulas, and makes links of bare addresses. The HTML that this adds is the only HTML
/// among the events.
fn enrich<'a>(
    mut events: impl Iterator<Item = Event<'a>>,
    formulas: &mut Formulas,
    deadline: Instant,
) -> Vec<Event<'a>> {
    let mut enriched = Vec::new();
    let mut is_in_link = false;
    while let Some(event) = events.next() {
        match event {
            Event::Start(Tag::CodeBlock(kind)) => {
                let mut code = String::new();
                // The event that ends this loop is the end of the block.
                while let Some(Event::Text(text)) = events.next() {
                    code += &formulas.put_back(&text);
                }
                enriched.push(Event::Html(code_block_html(&code, &kind, deadline).into()));
            }
            Event::Code(code) => enriched.push(Event::Code(formulas.put_back(&code).into())),
            Event::Text(text) => {
                for piece in formulas.split(&text) {
                    match piece {
                        Piece::Text(text) if is_in_link => enriched.push(Event::Text(text.to_owned().into())),
                        Piece::Text(text) => push_with_links(&mut enriched, text),
                        Piece::Formula(formula) => enriched.push(Event::InlineHtml(formula.to_html(deadline).into())),
                    }
                }
            }
            // In a chat, the lines of a poem or of an address are meant as lines.
            Event::SoftBreak => enriched.push(Event::HardBreak),
            Event::Start(Tag::Link { .. }) | Event::End(TagEnd::Link) => {
                is_in_link = matches!(event, Event::Start(_));
                enriched.push(event);
            }
            _ => enriched.push(event),
        }
    }
    enriched
}

fn code_block_html(code: &str, kind: &CodeBlockKind, deadline: Instant) -> String {
    let language = match kind {
        CodeBlockKind::Fenced(info) => info.split_whitespace().next().unwrap_or_default(),
        CodeBlockKind::Indented => "",
    };
    if language == "math"
        && let Some(html) = mathml::typeset(code, true, deadline)
    {
        return html;
    }
    highlight::to_html(code, language, deadline)
}

fn push_with_links(events: &mut Vec<Event>, text: &str) {
    for span in LinkFinder::new().kinds(&[LinkKind::Url]).spans(text) {
        let text = Event::Text(span.as_str().to_owned().into());
        if span.kind().is_some() && inert::is_safe_url(span.as_str()) {
            let dest_url = span.as_str().to_owned().into();
            let link = Tag::Link { link_type: LinkType::Autolink, dest_url, title: "".into(), id: "".into() };
            events.extend([Event::Start(link), text, Event::End(TagEnd::Link)]);
        } else {
            events.push(text);
        }
    }
}

/// Makes a text fit to stand in an element, or in an attribute in quotes.
fn escape(text: &str) -> String {
    let mut html = String::new();
    pulldown_cmark_escape::escape_html(&mut html, text).expect("a string takes any text");
    html
}

/// Whether a backslash escapes the character that follows this text. So that the time stays linear in a text of nothing
/// but backslashes, only the last few count.
fn ends_in_escape(text: &str) -> bool {
    text.bytes().rev().take(63).take_while(|&byte| byte == b'\\').count() % 2 == 1
}
