//! What a calibrated conversion has done so far, in a folder beside its output, from which it resumes.
//!
//! The folder is made at the first save, and is locked while a conversion uses it. Its `label` says which conversion
//! that is. Each other file is one [`Item`], which holds that conversion's key again and ends in a hash. So a file that
//! is damaged, or is from another conversion, is never used: that work is only done again.

use crate::{Error, Result};
use lowbeam_format::{PartialFile, hash64};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use sha2::{Digest, Sha256};
use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, Write},
    path::{Path, PathBuf},
};

const FOLDER_EXTENSION: &str = "lowbeam-resume";
const FILE_EXTENSION: &str = "saved";
const LOCK_NAME: &str = "lock";

/// The digest of all that a conversion's bytes depend on.
pub type Key = [u8; 32];

pub fn key_of(description: &str) -> Key {
    Sha256::digest(description).into()
}

#[derive(Clone, Copy)]
pub enum Item {
    /// The text that the model wrote.
    Text,
    Sensitivities,
    /// The encoded matrices of a block. The embedding counts as the first.
    Block(usize),
    /// The activations after some block.
    Position,
}

impl Item {
    fn name(self) -> String {
        match self {
            Self::Text => "text".into(),
            Self::Sensitivities => "sensitivities".into(),
            Self::Block(index) => format!("block-{index}"),
            Self::Position => "position".into(),
        }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Label {
    pub key: Key,
    /// The size that the conversion is to meet.
    pub size: Option<u64>,
    /// The name of its half-written model, which a killed process leaves behind.
    pub partial_name: String,
}

pub struct SavedWork {
    output: PathBuf,
    folder: PathBuf,
    /// This is held once the folder is there.
    lock: Option<File>,
    /// The label that the folder has.
    found: Option<Label>,
    /// The label of this conversion.
    pub label: Label,
    /// Whether an item that was needed could not be used.
    pub was_damaged: bool,
}

impl SavedWork {
    /// Takes over any folder that is there for this output.
    pub fn open(output: &Path) -> Result<Self> {
        let mut work = Self {
            output: output.into(),
            folder: output.with_added_extension(FOLDER_EXTENSION),
            lock: None,
            found: None,
            label: Label::default(),
            was_damaged: false,
        };
        if work.folder.symlink_metadata().is_ok() {
            work.lock_folder()?;
        }
        Ok(work)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The label of the conversion whose work is in the folder.
    pub fn found(&self) -> Option<&Label> {
        self.found.as_ref()
    }

    /// Whether the folder has the work of this conversion.
    pub fn is_ours(&self) -> bool {
        self.found.as_ref().is_some_and(|found| found.key == self.label.key)
    }

    /// Records where the model is being written, and removes the one that a killed conversion has left.
    pub fn set_partial_file(&mut self, path: &Path) -> Result<()> {
        if let Some(Label { partial_name, .. }) = &self.found
            && PartialFile::is_temporary_name(partial_name)
        {
            let _ = fs::remove_file(self.output.with_file_name(partial_name));
        }
        self.label.partial_name = path.file_name().unwrap_or_default().to_string_lossy().into();
        if self.is_ours() { self.write_label() } else { Ok(()) }
    }

    /// Gives `None` if this conversion has not saved the item, or if it is damaged.
    pub fn load<T: DeserializeOwned>(&mut self, item: Item) -> Option<T> {
        if !self.is_ours() {
            return None;
        }
        let path = self.path_of(&item.name());
        let saved = read::<(Key, T)>(&path).filter(|(key, _)| *key == self.label.key);
        self.was_damaged |= saved.is_none() && path.exists();
        saved.map(|(_, value)| value)
    }

    /// The first save replaces the work of any other conversion.
    pub fn save(&mut self, item: Item, value: &impl Serialize) -> Result<()> {
        if self.lock.is_none() {
            self.lock_folder()?;
        }
        if !self.is_ours() {
            self.remove_files(is_saved_name);
            self.write_label()?;
        }
        self.write(&item.name(), &(self.label.key, value))
    }

    /// Removes the folder, unless someone has put other files there.
    pub fn remove(&mut self) {
        if self.lock.is_some() {
            self.remove_files(is_saved_name);
            let _ = fs::remove_file(self.folder.join(LOCK_NAME));
            self.lock = None;
            self.found = None;
            let _ = fs::remove_dir(&self.folder);
        }
    }

    fn lock_folder(&mut self) -> Result<()> {
        let lock = self.open_lock().map_err(|error| self.unwritable(&error))?;
        // Where the file system has no locks, the items' keys still keep two conversions from mixing.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            let output = self.output.display();
            let message = format!("another conversion is writing {output}; wait for it, or choose another name");
            return Err(Error::Output(lowbeam_error::Error::new(message)));
        }
        self.lock = Some(lock);
        self.found = read(&self.path_of("label"));
        self.remove_files(PartialFile::is_temporary_name);
        Ok(())
    }

    /// Makes the folder unless it is there, and opens its lock.
    fn open_lock(&self) -> io::Result<File> {
        // A link is not followed, since files in the folder get removed.
        if !self.folder.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()) {
            let builder = &mut DirBuilder::new();
            // The activations tell much of the calibration text, which may be private.
            #[cfg(unix)]
            std::os::unix::fs::DirBuilderExt::mode(builder, 0o700);
            builder.create(&self.folder)?;
        }
        File::options().create(true).write(true).truncate(false).open(self.folder.join(LOCK_NAME))
    }

    fn write_label(&mut self) -> Result<()> {
        self.write("label", &self.label)?;
        self.found = Some(self.label.clone());
        Ok(())
    }

    fn write(&self, name: &str, value: &impl Serialize) -> Result<()> {
        let bytes = bincode::serialize(value).expect("items are plain data");
        let written = PartialFile::create(&self.path_of(name)).and_then(|mut file| {
            file.write_all(&bytes)?;
            file.write_all(&hash64(&bytes).to_le_bytes())?;
            file.finish()
        });
        written.map_err(|error| self.unwritable(&error))
    }

    fn path_of(&self, name: &str) -> PathBuf {
        self.folder.join(name).with_extension(FILE_EXTENSION)
    }

    fn remove_files(&self, is_chosen: fn(&str) -> bool) {
        for path in paths_in(&self.folder) {
            if is_chosen(&path.file_name().unwrap_or_default().to_string_lossy()) {
                let _ = fs::remove_file(path);
            }
        }
    }

    fn unwritable(&self, error: &io::Error) -> Error {
        let folder = self.folder.display();
        let message =
            format!("{folder} cannot be written ({}); make room there, or choose another place", error.kind());
        Error::Output(lowbeam_error::Error::new(message))
    }
}

/// A note for each folder of saved work that lies beside an output, except for `in_use`.
pub fn note_other_folders(output: &Path, in_use: Option<&SavedWork>) -> Vec<String> {
    let mut notes = Vec::new();
    for folder in paths_in(&output.with_file_name(".")) {
        let is_in_use = in_use.is_some_and(|work| work.folder.file_name() == folder.file_name());
        if folder.extension().is_some_and(|extension| extension == FOLDER_EXTENSION) && !is_in_use {
            let bytes: u64 = paths_in(&folder).filter_map(|path| path.metadata().ok()).map(|file| file.len()).sum();
            notes.push(format!(
                "{} holds {} MB of an unfinished conversion: run its command again, or delete the folder",
                output.with_file_name(folder.file_name().unwrap_or_default()).display(),
                bytes.div_ceil(1_000_000)
            ));
        }
    }
    notes
}

fn is_saved_name(name: &str) -> bool {
    Path::new(name).extension().is_some_and(|extension| extension == FILE_EXTENSION)
}

/// The entries of a folder, of which there are none if it cannot be read.
fn paths_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Gives `None` if the file is missing or damaged.
fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let bytes = fs::read(path).ok()?;
    let (content, hash) = bytes.split_last_chunk()?;
    (hash64(content) == u64::from_le_bytes(*hash)).then(|| bincode::deserialize(content).ok())?
}
