//! Small operations on the files of the cache, with errors that name the path.

use std::{
    fs::{self, File},
    io::{self, BufReader, Read, Write},
    path::Path,
};

use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// The most that is read of a file listing or a shard index.
pub(crate) const MAX_JSON_BYTES: u64 = 64 << 20;
/// How many levels of folders are searched.
const MAX_DEPTH: usize = 8;

/// A function for `map_err` that names the path and the remedy.
pub(crate) fn disk_error(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| {
        Error::new(format!("{}: {error}; check its permissions and the free space, or set HF_HOME", path.display()))
    }
}

/// The names in a folder. One that cannot be read has none.
pub(crate) fn entry_names(folder: &Path) -> Vec<String> {
    let Ok(entries) = fs::read_dir(folder) else { return Vec::new() };
    entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect()
}

/// The files in a folder and its sub-folders, as relative paths that are joined by `/` as on the hub.
pub(crate) fn files_under(folder: &Path) -> Vec<String> {
    files_to_depth(folder, MAX_DEPTH)
}

fn files_to_depth(folder: &Path, depth: usize) -> Vec<String> {
    let mut files = Vec::new();
    for name in entry_names(folder) {
        let path = folder.join(&name);
        if !path.is_dir() {
            files.push(name);
        } else if depth > 0 {
            files.extend(files_to_depth(&path, depth - 1).iter().map(|file| format!("{name}/{file}")));
        }
    }
    files
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let file = File::open(path).map_err(disk_error(path))?;
    serde_json::from_reader(BufReader::new(file.take(MAX_JSON_BYTES))).map_err(|error| {
        Error::new(format!("{} is damaged or over {} MiB: {error}", path.display(), MAX_JSON_BYTES >> 20))
    })
}

pub(crate) fn create_parent(path: &Path) -> Result<()> {
    match path.parent() {
        Some(parent) => fs::create_dir_all(parent).map_err(disk_error(parent)),
        None => Ok(()),
    }
}

/// Replaces a small file in one step, unless it already holds `text`.
pub(crate) fn write_atomically(path: &Path, text: &str) -> Result<()> {
    if fs::read_to_string(path).is_ok_and(|old| old == text) {
        return Ok(());
    }
    create_parent(path)?;
    let write = || -> io::Result<()> {
        let folder = path.parent().unwrap_or(path);
        // `create_new` follows the umask, so a shared cache stays readable. A plain temporary file would be private.
        let mut file = tempfile::Builder::new().make_in(folder, |temporary| File::create_new(temporary))?;
        file.write_all(text.as_bytes())?;
        file.persist(path).map_err(|failure| failure.error)?;
        Ok(())
    };
    write().map_err(disk_error(path))
}
