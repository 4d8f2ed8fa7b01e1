//! Reads the address of a model's page or file on the hub, as people copy it from their browser.

use percent_encoding::percent_decode_str;

use crate::name::DEFAULT_REVISION;

const SCHEMES: [&str; 2] = ["https://", "http://"];
const HOSTS: [&str; 4] = ["huggingface.co", "www.huggingface.co", "hf.co", "www.hf.co"];
/// `huggingface_hub`'s own addresses are `hf://OWNER/NAME[@REVISION][/FILE]`.
const HF_SCHEME: &str = "hf://";
/// The parameter by which a model's page shows one of its GGUF files.
const SHOWN_FILE: &str = "show_file_info=";

/// Whether the text begins as an address of the hub does, with or without a scheme.
pub(crate) fn is_address(text: &str) -> bool {
    after_host(text).is_some() || text.starts_with(HF_SCHEME)
}

/// Respells an address as `owner/name[:tag][@revision]`, which has yet to be checked.
pub(crate) fn to_name(address: &str) -> Option<String> {
    let address = address.split('#').next()?;
    let (address, query) = address.split_once('?').unwrap_or((address, ""));
    let is_web_address = !address.starts_with(HF_SCHEME);
    let path = if is_web_address { after_host(address)? } else { &address[HF_SCHEME.len()..] };
    let segments = path.trim_end_matches('/').split('/').map(decode).collect::<Option<Vec<String>>>()?;
    let segments: Vec<&str> = segments.iter().map(String::as_str).collect();
    let [owner, name, rest @ ..] = &segments[..] else { return None };
    if ["datasets", "spaces", "collections"].contains(owner) {
        return None;
    }

    let (revision, file) = match rest {
        file if !is_web_address => (None, file),
        [] => (None, rest),
        // This is the one kind of revision whose slashes are not always escaped.
        ["tree" | "blob" | "resolve", "refs", "pr", number, file @ ..] => (Some(format!("refs/pr/{number}")), file),
        ["tree" | "blob" | "resolve", revision, file @ ..] => (Some(revision.to_string()), file),
        _ => return None,
    };
    let file = match query.split('&').find_map(|parameter| parameter.strip_prefix(SHOWN_FILE)) {
        Some(shown) => decode(shown)?,
        None => file.join("/"),
    };

    // In the names that Ollama takes, `latest` stands for no tag.
    let mut respelled = format!("{owner}/{}", name.trim_end_matches(":latest").trim_end_matches(".git"));
    if selects_a_variant(&file) {
        respelled += &format!(":{file}");
    }
    if let Some(revision) = revision.filter(|revision| revision != DEFAULT_REVISION) {
        respelled += &format!("@{revision}");
    }
    Some(respelled)
}

/// The path of an address on one of the hub's hosts.
fn after_host(address: &str) -> Option<&str> {
    let address = SCHEMES.iter().find_map(|scheme| address.strip_prefix(scheme)).unwrap_or(address);
    let (host, path) = address.split_once('/')?;
    HOSTS.iter().any(|known| host.eq_ignore_ascii_case(known)).then_some(path)
}

/// The top folder, or a file that belongs to the safetensors or the card there, stands for the repository as a whole.
fn selects_a_variant(file: &str) -> bool {
    let is_of_the_whole = [".safetensors", ".json", ".jinja", ".md"].iter().any(|ending| file.ends_with(ending));
    !file.is_empty() && (file.contains('/') || !is_of_the_whole)
}

fn decode(text: &str) -> Option<String> {
    Some(percent_decode_str(text).decode_utf8().ok()?.into_owned())
}
