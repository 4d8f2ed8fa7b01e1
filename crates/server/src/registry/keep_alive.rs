//! How long a model stays loaded after its last request, as Ollama's clients and `--keep-alive` write it.

use serde_json::Value;
use std::{str::FromStr, time::Duration};

/// A longer time counts as for ever, which keeps all sums of times in range.
const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);
const EXPECTED: &str = "give seconds, a time such as 90s, 5m or 1h30m, or -1 for no limit";

/// How long an idle model stays loaded, unless its memory is needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeepAlive {
    For(Duration),
    Forever,
}

impl KeepAlive {
    /// The same as Ollama's.
    pub const DEFAULT: Self = Self::For(Duration::from_secs(5 * 60));
    pub const NONE: Self = Self::For(Duration::ZERO);

    /// Reads a number of seconds, or a text.
    pub(crate) fn from_json(value: &Value) -> Result<Self, &'static str> {
        match value {
            Value::String(text) => text.parse(),
            Value::Number(seconds) => seconds.to_string().parse(),
            _ => Err(EXPECTED),
        }
    }
}

impl FromStr for KeepAlive {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let magnitude = text.strip_prefix('-').unwrap_or(text);
        let seconds = match magnitude.parse::<f64>() {
            Ok(seconds) if seconds >= 0.0 => seconds,
            _ => humantime::parse_duration(magnitude).map_err(|_| EXPECTED)?.as_secs_f64(),
        };
        let is_negative = magnitude != text && seconds > 0.0;
        if is_negative || seconds > LONGEST.as_secs_f64() {
            return Ok(Self::Forever);
        }
        Ok(Self::For(Duration::from_secs_f64(seconds)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn ollamas_spellings_are_read() {
        let read = |value: Value| KeepAlive::from_json(&value);
        for (value, millis) in [
            (json!(0), 0),
            (json!("0"), 0),
            (json!("0s"), 0),
            (json!(1.5), 1500),
            (json!("300"), 300_000),
            (json!("250ms"), 250),
            (json!("5m"), 300_000),
            (json!("1.5h"), 5_400_000),
            (json!("1h30m0s"), 5_400_000),
        ] {
            assert_eq!(read(value), Ok(KeepAlive::For(Duration::from_millis(millis))));
        }
        for value in [json!(-1), json!("-1"), json!("-1m"), json!(1e300), json!("2562047h")] {
            assert_eq!(read(value), Ok(KeepAlive::Forever));
        }
        for value in [json!(""), json!("soon"), json!("nan"), json!("--1"), json!(true)] {
            assert_eq!(read(value), Err(EXPECTED));
        }
    }
}
