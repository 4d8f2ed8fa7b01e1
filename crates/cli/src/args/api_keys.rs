//! API keys, from a flag, a file or the environment.

use crate::{error::Usage, terminal::input::read_file};
use anyhow::{Result, ensure};
use std::{env, path::Path};

pub const KEY_VARIABLE: &str = "LOWBEAM_API_KEY";

/// The keys in `file`, or else the `given` one, or else that in [`KEY_VARIABLE`]. With none, a server is open to all.
pub fn api_keys(given: Option<&str>, file: Option<&Path>) -> Result<Vec<String>> {
    let keys: Vec<String> = if let Some(file) = file {
        let text = read_file(file)?;
        text.lines().map(str::trim).filter(|line| !line.is_empty() && !is_comment(line)).map(String::from).collect()
    } else if let Some(key) = given {
        vec![key.to_owned()]
    } else if let Some(key) = env::var_os(KEY_VARIABLE) {
        vec![key.to_string_lossy().into_owned()]
    } else {
        return Ok(Vec::new());
    };
    // An empty key or file is usually a secret that failed to arrive, and must not open the server.
    let is_usable = |key: &String| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
    ensure!(
        !keys.is_empty() && keys.iter().all(is_usable),
        Usage("the API key must be one or more ASCII characters, with no spaces")
    );
    Ok(keys)
}

/// A key may begin with `#` too, but it has no spaces.
fn is_comment(line: &str) -> bool {
    line == "#" || line.starts_with("# ")
}
