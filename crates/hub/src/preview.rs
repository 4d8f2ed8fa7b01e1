//! Has a model judged or described by its headers, before its weights are downloaded.
//!
//! A *preview* is a temporary folder that looks like the model's snapshot. Its small files are whole. Each file of
//! weights has its full length, but is sparse: only its header has been fetched, by range requests, and the rest reads
//! as zeros. So the readers that will load the model can open it, and this crate need not know any format.

use std::{
    fs::{self, File},
    io::{self, Seek, SeekFrom, Write},
    ops::Range,
    panic::resume_unwind,
    path::{MAIN_SEPARATOR, Path, PathBuf},
    thread,
};

use tempfile::TempDir;

use crate::{
    Error, Result,
    choose::ModelFiles,
    client::{Client, RemoteFile},
    disk::create_parent,
};

/// What is fetched first of each file. It holds the whole header of most safetensors files.
const FIRST_BYTES: u64 = 256 << 10;
/// How much longer each further start is, while a header goes on past it.
const GROWTH: u64 = 4;
/// The most that is fetched of one file. It is more than the limits of any format's header.
const MAX_HEADER_BYTES: u64 = 320 << 20;
/// The files whose headers are fetched at once.
const PARALLEL_FILES: usize = 8;

/// What a caller that knows the formats provides.
#[derive(Clone, Copy)]
pub struct HeaderCheck {
    pub locate: LocateHeader,
    /// Says why the model at a path cannot run. The path is that of a preview.
    pub judge: fn(&Path) -> Result<(), String>,
}

/// Takes the start of a file, and returns the ranges of bytes that its header has beyond that. It returns `None` if it
/// needs a longer start to tell.
pub type LocateHeader = fn(&[u8]) -> Option<Vec<Range<u64>>>;

/// A model's small files and the headers of its weights. Dropping it removes them.
pub struct Preview {
    folder: TempDir,
    path: PathBuf,
}

impl Preview {
    /// The model's folder, or its first file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Takes the temporary folder out of a path or a message, so that files have the names that they have on the hub.
    pub fn without_folder(&self, text: &str) -> String {
        let folder = self.folder.path().display();
        text.replace(&format!("{folder}{MAIN_SEPARATOR}"), "").replace(&format!("{folder}: "), "")
    }
}

pub(crate) fn temporary_folder() -> io::Result<TempDir> {
    tempfile::Builder::new().prefix("lowbeam-preview-").tempdir()
}

/// Bytes of a file, and their offset in it.
struct Piece {
    offset: u64,
    bytes: Vec<u8>,
}

/// A model on the hub whose small files are in the cache already.
pub(crate) struct PartlyFetched<'a> {
    pub client: &'a Client<'a>,
    pub repo: &'a str,
    pub commit: &'a str,
    pub files: &'a ModelFiles,
    pub snapshot: PathBuf,
}

impl PartlyFetched<'_> {
    /// Fails if the model cannot run. One that is in the cache already is not judged again. Where no preview can be
    /// made, the model passes: loading it will judge it.
    pub fn check(&self, header_check: HeaderCheck) -> Result<()> {
        if self.files.files.iter().all(|file| self.snapshot.join(file).exists()) {
            return Ok(());
        }
        let Some(preview) = self.preview(header_check.locate)? else { return Ok(()) };
        (header_check.judge)(preview.path()).map_err(|cause| {
            let message = format!("{} (no weights were downloaded)", preview.without_folder(&cause));
            Error { is_refusal: true, ..Error::new(message) }
        })
    }

    /// Returns `None` where no preview can be made, as on a full disk or from a server that ignores `Range`.
    pub fn preview(&self, locate: LocateHeader) -> Result<Option<Preview>> {
        let Ok(folder) = temporary_folder() else { return Ok(None) };
        let preview = folder.path();
        for files in self.files.files.chunks(PARALLEL_FILES) {
            let are_added: Result<Vec<bool>> = thread::scope(|scope| {
                let add = |file| scope.spawn(move || self.add_file(file, preview, locate));
                let threads: Vec<_> = files.iter().map(String::as_str).map(add).collect();
                threads.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic))).collect()
            });
            if are_added?.contains(&false) {
                return Ok(None);
            }
        }
        Ok(Some(Preview { path: self.files.path_in(preview), folder }))
    }

    /// Puts one file into the preview, and returns whether that could be done.
    fn add_file(&self, file: &str, preview: &Path, locate: LocateHeader) -> Result<bool> {
        let path = preview.join(file);
        if create_parent(&path).is_err() {
            return Ok(false);
        }
        if !ModelFiles::holds_weights(file) {
            return Ok(fs::copy(self.snapshot.join(file), path).is_ok());
        }
        let remote = self.client.describe(self.repo, self.commit, file)?;
        let pieces = fetch_header(self.client, &remote, locate).map_err(|error| error.about(file))?;
        Ok(pieces.is_some_and(|pieces| write_sparse(&path, remote.bytes, &pieces).is_ok()))
    }
}

/// Returns `None` if the header is over the limit, or if the server will not send it alone.
fn fetch_header(client: &Client, remote: &RemoteFile, locate: LocateHeader) -> Result<Option<Vec<Piece>>> {
    let mut start = Vec::new();
    let further_ranges = loop {
        let fetched_bytes = start.len() as u64;
        if fetched_bytes == MAX_HEADER_BYTES {
            return Ok(None);
        }
        let end = (GROWTH * fetched_bytes).clamp(FIRST_BYTES, MAX_HEADER_BYTES).min(remote.bytes);
        let Some(more) = client.read_range(remote, fetched_bytes..end)? else { return Ok(None) };
        start.extend(more);
        if end == remote.bytes {
            break Vec::new();
        }
        if let Some(ranges) = locate(&start) {
            break ranges;
        }
    };

    let start_bytes = start.len() as u64;
    let mut total_bytes = start_bytes;
    let mut pieces = vec![Piece { offset: 0, bytes: start }];
    for range in further_ranges {
        let range = range.start.max(start_bytes)..range.end.min(remote.bytes);
        total_bytes = total_bytes.saturating_add(range.end.saturating_sub(range.start));
        if total_bytes > MAX_HEADER_BYTES {
            return Ok(None);
        }
        if !range.is_empty() {
            let Some(bytes) = client.read_range(remote, range.clone())? else { return Ok(None) };
            pieces.push(Piece { offset: range.start, bytes });
        }
    }
    Ok(Some(pieces))
}

fn write_sparse(path: &Path, file_bytes: u64, pieces: &[Piece]) -> io::Result<()> {
    let mut file = File::create_new(path)?;
    file.set_len(file_bytes)?;
    for piece in pieces {
        file.seek(SeekFrom::Start(piece.offset))?;
        file.write_all(&piece.bytes)?;
    }
    Ok(())
}
