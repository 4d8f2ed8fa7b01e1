//! Downloads one file's bytes. They go to `blobs/HASH.incomplete`, are checked, and only then are renamed to
//! `blobs/HASH`. A download that was interrupted resumes from what that file holds. A very large file comes in
//! ranges, one after another.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    path::Path,
};

use crate::{
    Error, Progress, Result,
    cache::RepoCache,
    client::{Client, Failure, RemoteFile},
    disk::{create_parent, disk_error},
    hash::Verifier,
};

const CHUNK_BYTES: usize = 256 << 10;
/// A wrong hash may come from a damaged leftover, so the file gets one more download, from its start.
const MAX_DOWNLOADS: usize = 2;

/// Puts the file's blob into the cache, unless it is there.
pub(crate) fn download(
    client: &Client,
    remote: &RemoteFile,
    cache: &RepoCache,
    on_progress: &mut dyn FnMut(Progress),
) -> Result<()> {
    let blob_path = cache.blob_path(&remote.hash);
    let is_cached = || fs::metadata(&blob_path).is_ok_and(|metadata| metadata.len() == remote.bytes);
    if is_cached() {
        return Ok(());
    }
    let mut report = |done| on_progress(Progress { file: remote.name, done, total: remote.bytes });
    report(0);
    let _lock = cache.lock_blob(&remote.hash)?;
    // Whoever held the lock before may have downloaded it.
    if is_cached() {
        report(remote.bytes);
        return Ok(());
    }
    let partial_path = blob_path.with_extension("incomplete");
    create_parent(&partial_path)?;
    for _ in 0..MAX_DOWNLOADS {
        let mut partial = PartialBlob::open(&partial_path, remote).map_err(disk_error(&partial_path))?;
        partial.complete(client, &mut report).map_err(|error| error.about(remote.name))?;
        partial.file.sync_all().map_err(disk_error(&partial_path))?;
        drop(partial.file);
        if partial.verifier.matches() {
            return fs::rename(&partial_path, &blob_path).map_err(disk_error(&blob_path));
        }
        fs::remove_file(&partial_path).map_err(disk_error(&partial_path))?;
    }
    let name = remote.name;
    Err(Error::new(format!(
        "{name} did not match its hash in {MAX_DOWNLOADS} downloads; check any proxy, or try later"
    )))
}

/// A download under way. Its first `done_bytes` are both in the file and in the verifier.
struct PartialBlob<'a> {
    remote: &'a RemoteFile<'a>,
    path: &'a Path,
    file: File,
    verifier: Verifier<'a>,
    done_bytes: u64,
}

impl<'a> PartialBlob<'a> {
    /// Takes over what an earlier download left at `path`, unless that is longer than the whole file.
    fn open(path: &'a Path, remote: &'a RemoteFile) -> io::Result<Self> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        let leftover_bytes = file.metadata()?.len();
        let done_bytes = if leftover_bytes <= remote.bytes { leftover_bytes } else { 0 };
        file.set_len(done_bytes)?;
        let mut verifier = Verifier::new(&remote.hash, remote.bytes);
        // This also moves the file's position to where the next byte belongs.
        verifier.update_from((&file).take(done_bytes))?;
        Ok(Self { remote, path, file, verifier, done_bytes })
    }

    /// Downloads the rest of the file, with retries. `report` gets the bytes done so far.
    fn complete(&mut self, client: &Client, report: &mut dyn FnMut(u64)) -> Result<()> {
        let mut retries = client.retries();
        report(self.done_bytes);
        while self.done_bytes < self.remote.bytes {
            let done_before = self.done_bytes;
            let outcome = self.request_more(client, report);
            if self.done_bytes > done_before {
                retries.reset();
            }
            if let Err(failure) = outcome {
                retries.pause_or_give_up(failure)?;
            }
        }
        Ok(())
    }

    /// Makes one request, for the rest of the file or for its next range.
    fn request_more(&mut self, client: &Client, report: &mut dyn FnMut(u64)) -> Result<(), Failure> {
        let (sent, body) = client.open_from(self.remote, self.done_bytes)?;
        let mut body = body.into_reader();
        // A server that ignores `Range` sends again what we have.
        let mut repeated = body.by_ref().take(self.done_bytes - sent.start);
        io::copy(&mut repeated, &mut io::sink()).map_err(Failure::broken_off)?;

        let mut rest = body.take(sent.end - self.done_bytes);
        let mut buffer = vec![0; CHUNK_BYTES];
        while self.done_bytes < sent.end {
            let count = rest.read(&mut buffer).map_err(Failure::broken_off)?;
            if count == 0 {
                return Err(Failure::broken_off(format!("{} of {} bytes came", self.done_bytes, self.remote.bytes)));
            }
            self.file.write_all(&buffer[..count]).map_err(disk_error(self.path))?;
            self.verifier.update(&buffer[..count]);
            self.done_bytes += count as u64;
            report(self.done_bytes);
        }
        Ok(())
    }
}
