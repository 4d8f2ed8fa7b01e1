//! Leaves a text no way to run a script, load an address or hide a part of itself.

use pulldown_cmark::{Event, LinkType, RefDefs, Tag, TagEnd};
use std::collections::HashSet;

const LINK_SCHEMES: [&str; 3] = ["http://", "https://", "mailto:"];

pub fn is_safe_url(url: &str) -> bool {
    LINK_SCHEMES.iter().any(|scheme| url.get(..scheme.len()).is_some_and(|start| start.eq_ignore_ascii_case(scheme)))
}

/// HTML becomes text, an image becomes a link, and a link to anything but the web or mail is spelt out.
pub fn disarm(events: Vec<Event>) -> Vec<Event> {
    let mut disarmed = Vec::new();
    // For each link or image that is open, this has the event that will end it.
    let mut link_ends = Vec::new();
    let mut is_in_table = false;
    let mut events = events.into_iter().peekable();
    while let Some(event) = events.next() {
        match event {
            Event::Start(Tag::HtmlBlock) => disarmed.push(Event::Html("<p class=\"verbatim\">".into())),
            Event::End(TagEnd::HtmlBlock) => disarmed.push(Event::Html("</p>\n".into())),
            // A table's cell has no other way to break a line.
            Event::InlineHtml(tag) if is_in_table && ["<br>", "<br/>", "<br />"].contains(&&*tag) => {
                disarmed.push(Event::HardBreak);
            }
            Event::Html(html) | Event::InlineHtml(html) => disarmed.push(Event::Text(html)),
            Event::Start(
                Tag::Link { link_type, dest_url, title, id } | Tag::Image { link_type, dest_url, title, id },
            ) => {
                let is_safe = link_type == LinkType::Email || is_safe_url(&dest_url);
                if is_safe && link_ends.is_empty() {
                    let has_no_text = matches!(events.peek(), Some(Event::End(TagEnd::Link | TagEnd::Image)));
                    let stand_in = has_no_text.then(|| Event::Text(dest_url.clone()));
                    disarmed.push(Event::Start(Tag::Link { link_type, dest_url, title, id }));
                    disarmed.extend(stand_in);
                    link_ends.push(Event::End(TagEnd::Link));
                } else {
                    let (opening, closing) = spell_link(link_type, &dest_url, &title);
                    disarmed.push(Event::Text(opening.into()));
                    link_ends.push(Event::Text(closing.into()));
                }
            }
            Event::End(TagEnd::Link | TagEnd::Image) => disarmed.extend(link_ends.pop()),
            Event::Start(Tag::Table(_)) | Event::End(TagEnd::Table) => {
                is_in_table = matches!(event, Event::Start(_));
                disarmed.push(event);
            }
            _ => disarmed.push(event),
        }
    }
    disarmed
}

/// What stands before and after the text of a link in Markdown.
fn spell_link(link_type: LinkType, url: &str, title: &str) -> (&'static str, String) {
    match (link_type, title) {
        (LinkType::Autolink | LinkType::Email, _) => ("<", ">".to_owned()),
        (_, "") => ("[", format!("]({url})")),
        _ => ("[", format!("]({url} \"{title}\")")),
    }
}

/// A paragraph for each line such as `[1]: https://example.com` that no link refers to. CommonMark shows nothing of
/// them, but models list their sources so.
pub fn unused_definitions<'a>(events: &[Event], definitions: &RefDefs, source: &'a str) -> Vec<Event<'a>> {
    let mut used_urls = HashSet::new();
    for event in events {
        if let Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) = event {
            used_urls.insert(&**dest_url);
        }
    }
    let unused = definitions.iter().filter(|(_, definition)| !used_urls.contains(&*definition.dest));
    let mut spans: Vec<_> = unused.map(|(_, definition)| definition.span.clone()).collect();
    spans.sort_by_key(|span| span.start);
    let paragraph =
        |text: &'a str| [Event::Start(Tag::Paragraph), Event::Text(text.into()), Event::End(TagEnd::Paragraph)];
    spans.into_iter().flat_map(|span| paragraph(&source[span])).collect()
}
