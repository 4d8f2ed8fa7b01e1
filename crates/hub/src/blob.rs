//! One file's bytes: downloaded to `HASH.incomplete`, checked, and only then renamed to `HASH`.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom, Write},
    path::Path,
};

use sha2::digest::DynDigest;

use crate::{
    Error, Progress, Result,
    cache::{Repo, make_parent},
    client::{Client, Failure, Remote},
    disk_error,
    name::is_hex,
};

const CHUNK_BYTES: usize = 256 << 10;
/// A wrong hash may come from a damaged leftover, so the file gets one more download, from its start.
const MAX_DOWNLOADS: usize = 2;

pub(crate) fn is_hash(text: &str) -> bool {
    is_hex(text, 40) || is_hex(text, 64)
}

/// If `file` is a blob of the cache or a snapshot's link to one, checks it against the hash that names it.
/// `None`: it is neither, so there is nothing to check it against.
pub fn verify_cached(file: &Path) -> Result<Option<()>> {
    // One link only: the blob may itself be a link into a store that names files differently.
    let blob = fs::read_link(file).map_or_else(|_| file.to_owned(), |target| file.with_file_name(target));
    let Some(hash) = blob.file_name().and_then(|name| name.to_str()).filter(|name| is_hash(name)) else {
        return Ok(None);
    };
    let Some(folder) = blob.parent().and_then(|folder| folder.canonicalize().ok()).filter(|f| f.ends_with("blobs"))
    else {
        return Ok(None);
    };
    let check = || {
        let mut content = File::open(&blob)?;
        let bytes = content.metadata()?.len();
        Ok(matches(hash_prefix(hash, bytes, &mut content, bytes)?, hash))
    };
    if check().map_err(disk_error(file))? {
        return Ok(Some(()));
    }
    let (file, blob) = (file.display(), folder.join(hash));
    Err(Error(format!("{file} does not match its hash; delete {} and pull the model again", blob.display())))
}

/// Puts the file into the cache, unless it is there.
pub(crate) fn download(client: &Client, remote: &Remote, repo: &Repo, report: &mut dyn FnMut(Progress)) -> Result<()> {
    let blob = repo.blob(&remote.hash);
    let is_there = || fs::metadata(&blob).is_ok_and(|found| found.len() == remote.bytes);
    if is_there() {
        return Ok(());
    }
    let mut report = |done| report(Progress { file: remote.file, done, total: remote.bytes });
    report(0);
    let _lock = repo.lock(&remote.hash)?;
    if is_there() {
        report(remote.bytes);
        return Ok(());
    }
    let path = blob.with_extension("incomplete");
    make_parent(&path)?;
    for _ in 0..MAX_DOWNLOADS {
        let mut partial = Partial::open(&path, remote).map_err(disk_error(&path))?;
        let mut furthest = partial.done;
        let filled = client.retry(|advanced| {
            let result = partial.fill(client, &mut report);
            *advanced = partial.done > furthest;
            furthest = furthest.max(partial.done);
            result
        });
        filled.map_err(|error| Error(format!("{}: {error}", remote.file)))?;
        partial.file.sync_all().map_err(disk_error(&path))?;
        drop(partial.file);
        if matches(partial.hasher, &remote.hash) {
            return fs::rename(&path, &blob).map_err(disk_error(&blob));
        }
        fs::remove_file(&path).map_err(disk_error(&path))?;
    }
    let file = remote.file;
    Err(Error(format!("{file} did not match its hash in {MAX_DOWNLOADS} downloads; check any proxy, or try later")))
}

/// The first `done` bytes of a file, on disk and in the hasher.
struct Partial<'a> {
    remote: &'a Remote<'a>,
    path: &'a Path,
    file: File,
    hasher: Box<dyn DynDigest>,
    done: u64,
}

impl<'a> Partial<'a> {
    fn open(path: &'a Path, remote: &'a Remote) -> io::Result<Self> {
        let mut file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        let done = Some(file.metadata()?.len()).filter(|&bytes| bytes <= remote.bytes).unwrap_or(0);
        file.set_len(done)?;
        let hasher = hash_prefix(&remote.hash, remote.bytes, &mut file, done)?;
        Ok(Self { remote, path, file, hasher, done })
    }

    /// One request for the rest of the file.
    fn fill(&mut self, client: &Client, report: &mut dyn FnMut(u64)) -> Result<(), Failure> {
        let total = self.remote.bytes;
        report(self.done);
        if self.done == total {
            return Ok(());
        }
        let (start, body) = client.open(&self.remote.url, self.done)?;
        let mut body = body.into_reader();
        let broken = |why: &dyn std::fmt::Display| Failure::Passing(format!("the download broke off: {why}"));
        // A server that ignores `Range` sends again what we have.
        io::copy(&mut body.by_ref().take(self.done - start), &mut io::sink()).map_err(|error| broken(&error))?;
        let mut body = body.take(total - self.done);
        let mut chunk = vec![0; CHUNK_BYTES];
        while self.done < total {
            let bytes = match body.read(&mut chunk) {
                Ok(0) => return Err(broken(&format_args!("{} of {total} bytes came", self.done))),
                Ok(count) => &chunk[..count],
                Err(error) => return Err(broken(&error)),
            };
            self.file.write_all(bytes).map_err(disk_error(self.path))?;
            self.hasher.update(bytes);
            self.done += bytes.len() as u64;
            report(self.done);
        }
        Ok(())
    }
}

/// A hasher of the kind that made `hash`, for a file of `total` bytes, that has seen its first `bytes`.
fn hash_prefix(hash: &str, total: u64, file: &mut File, bytes: u64) -> io::Result<Box<dyn DynDigest>> {
    let mut hasher: Box<dyn DynDigest> = Box::new(sha2::Sha256::default());
    if hash.len() == 40 {
        hasher = Box::new(sha1::Sha1::default());
        hasher.update(format!("blob {total}\0").as_bytes());
    }
    file.seek(SeekFrom::Start(0))?;
    let (mut prefix, mut chunk) = (file.take(bytes), vec![0; CHUNK_BYTES]);
    loop {
        match prefix.read(&mut chunk)? {
            0 => return Ok(hasher),
            count => hasher.update(&chunk[..count]),
        }
    }
}

fn matches(hasher: Box<dyn DynDigest>, hash: &str) -> bool {
    hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect::<String>() == hash
}
