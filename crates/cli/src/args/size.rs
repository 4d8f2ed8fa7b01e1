//! Sizes in bytes and in tokens, as users write them.

/// The prefixes of units, each at the index that is its power of 1,000 or of 1,024.
const PREFIXES: [&str; 5] = ["", "K", "M", "G", "T"];

/// Parses a size such as `90MB`, `4.5GiB`, `2g` or `1000`. It must come to at least one byte.
pub fn parse_size(text: &str) -> Result<u64, String> {
    match bytes_in(text) {
        Some(bytes) if bytes >= 1.0 => Ok(bytes as u64),
        _ => Err("give bytes, or a size such as 90MB or 4.5GiB".into()),
    }
}

fn bytes_in(text: &str) -> Option<f64> {
    let unit_start = text.find(|character: char| character.is_ascii_alphabetic()).unwrap_or(text.len());
    let (number, unit) = text.split_at(unit_start);
    let number: f64 = number.trim().parse().ok()?;

    let unit = unit.to_ascii_uppercase();
    let unit = unit.strip_suffix('B').unwrap_or(&unit);
    let base: f64 = if unit.ends_with('I') { 1024.0 } else { 1000.0 };
    let prefix = unit.strip_suffix('I').unwrap_or(unit);
    let power = PREFIXES.iter().position(|&known| known == prefix)?;
    Some(number * base.powi(power as i32))
}

/// Parses a number of tokens such as `4096`, `4k` or `1M`. As in the context lengths of models, `k` is 1,024.
pub fn parse_tokens(text: &str) -> Result<usize, String> {
    let text = text.trim();
    let (number, unit) = match (text.strip_suffix(['k', 'K']), text.strip_suffix(['m', 'M'])) {
        (Some(number), _) => (number, 1 << 10),
        (_, Some(number)) => (number, 1 << 20),
        _ => (text, 1),
    };
    let tokens = number.parse::<usize>().ok().and_then(|number| number.checked_mul(unit));
    tokens.ok_or_else(|| "give a whole number of tokens, such as 4096 or 4k".into())
}
